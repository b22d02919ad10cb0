"""Random text, images and models, and checkpoints in the format that training writes."""

import random
from functools import cache

import numpy as np
import torch

from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.generation.search import Searcher
from mmnmt.nn.config import ModelConfig
from mmnmt.nn.transformer import Transformer
from mmnmt.vocab.training import train_model
from mmnmt.vocab.vocabulary import EOS, Vocabulary

LANGUAGES = ("de", "en", "ru", "fr")
DIRECTIONS = [("de", "en"), ("en", "de"), ("en", "ru"), ("fr", "en")]  # fr is never a target, ru never a source
ALPHABETS = {"de": "aeinrstäß", "en": "aehinostw", "ru": "авеиконрт", "fr": "aeéilnrsu"}


@cache
def generate_words(language):
    rng = random.Random(language)
    return ["".join(rng.choices(ALPHABETS[language], k=rng.randint(2, 6))) for _ in range(60)]


def generate_sentences(language, count, max_words=8):
    rng = random.Random(count)
    return [" ".join(rng.choices(generate_words(language), k=rng.randint(1, max_words))) for _ in range(count)]


@cache
def get_vocabulary():
    word_counts = {word: 20.0 for language in LANGUAGES for word in generate_words(language)}
    without_shortlists = Vocabulary(train_model(word_counts, LANGUAGES, 520, False, "unigram", 1.0), {})
    shortlists = {
        code: np.union1d(without_shortlists.common_ids, np.concatenate(without_shortlists.encode(generate_words(code))))
        for code in LANGUAGES
    }
    return Vocabulary(without_shortlists.model, shortlists)


def build_random_transformer(seed=0, **overrides):
    """Return a frozen model in eval mode. `overrides` use the keys of `ModelConfig.to_stored`."""
    default_sizes = {"width": 32, "encoder_layers": 2, "decoder_layers": 1, "feed_forward_width": 48, "heads": 4}
    sizes = {"vocabulary_size": len(get_vocabulary()), "languages": len(LANGUAGES), "attention_width": 32}
    config = ModelConfig.from_stored(sizes | default_sizes | overrides)
    torch.manual_seed(seed)
    transformer = Transformer(config, get_vocabulary()).eval().requires_grad_(False)
    for name, weight in transformer.named_parameters():
        if "norm" in name or "projection" in name:
            weight += torch.randn_like(weight) * (0.3 if "norm" in name else 1.0)
        elif "embedding" not in name:
            weight *= 3  # otherwise the tied embedding makes the decoder repeat its input for any source
    return transformer


def generate_images(count, feature_dim=6):
    """Return `count` arrays of shape [1 to 11 regions, `feature_dim`], with None at every fourth index."""
    rng = np.random.default_rng(count)
    return [rng.normal(size=(1 + 5 * row % 11, feature_dim)) if row % 4 else None for row in range(count)]


def build_constant_transformer(*ids, **overrides):
    """Return a model whose logits rank `ids` highest, in the given order, at every step and for any input."""
    transformer = build_random_transformer(language_norm=False, **overrides)
    transformer.decoder_norm.weight[:] = 0
    transformer.decoder_norm.bias[:] = torch.eye(32)[0]
    transformer.embedding.weight[:, 0] = 0
    transformer.embedding.weight[EOS, 0] = -9
    transformer.embedding.weight[list(ids), 0] = 9 + torch.arange(len(ids), 0, -1.0)
    return transformer


def save_checkpoint(path, transformer, update=1, format_version=1):
    directions = [{"source": source, "target": target, "pairs": 9} for source, target in DIRECTIONS]
    task_state = {
        "vocabulary": get_vocabulary().to_files(),
        "config": transformer.config.to_stored(),
        "directions": directions,
    }
    checkpoint = {
        "model": {f"transformer.{name}": weight for name, weight in transformer.state_dict().items()},
        "task_state": {"format": format_version, **task_state},
        "optimizer_history": [{"num_updates": update}],
    }
    path.parent.mkdir(exist_ok=True)
    torch.save(checkpoint, path.with_suffix(".new"))
    return path.with_suffix(".new").replace(path)


def build_examples():
    """Return four segments of three target languages, with sentence lengths from zero to several tile sizes."""
    codes = ["de"] * 5 + ["ru"] + ["en"] * 4 + ["de"] * 2
    sources = [*generate_sentences("fr", 10), "", " ".join(generate_sentences("en", 9))]
    targets = [
        get_vocabulary().encode([generate_sentences(code, 12)[row] * (row != 3)], code)[0]
        for row, code in enumerate(codes)
    ]
    languages = np.array([LANGUAGES.index(code) for code in codes])
    return Examples(
        RaggedTokens.from_sequences(get_vocabulary().encode(sources)), RaggedTokens.from_sequences(targets), languages
    )


def build_terminating_transformer(sources, **overrides):
    """Return a random model whose EOS logit is raised until half of the outputs for `sources` end before 12 tokens."""
    model, count = build_random_transformer(**overrides), len(sources)
    embedding, searcher = model.embedding.weight, Searcher(model)
    embedding *= 0.2 / embedding.std()
    embedding[:, 0], model.decoder_norm.bias[0] = 0, 20
    while np.mean(searcher.generate(sources, np.zeros(count, int), np.full(count, 12)).lengths < 12) < 0.5:
        embedding[EOS, 0] += 0.01
    return model
