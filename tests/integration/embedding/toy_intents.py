"""Three toy intents in two toy languages, and tiny encoders with random weights."""

import random

import torch

from tests.support.models import generate_words

INTENTS = ("alarm", "music", "weather")
KEYWORDS = {"alarm": (0, 1), "music": (2, 3), "weather": (4, 5)}  # indices into a language's lexicon
DISTRACTORS = range(6, 30)


def get_lexicon(language):
    return list(dict.fromkeys(word for word in generate_words(language) if len(word) > 3))


def generate_sentences(language, count, seed):
    """Return `count` sentences and their labels. Equal seeds give translations of the same sentences."""
    rng, lexicon, texts, labels = random.Random(seed), get_lexicon(language), [], []
    for _ in range(count):
        labels.append(rng.choice(INTENTS))
        indices = [rng.choice(KEYWORDS[labels[-1]]), *rng.sample(DISTRACTORS, rng.randint(1, 3))]
        rng.shuffle(indices)
        texts.append(" ".join(lexicon[index] for index in indices))
    return texts, labels


def write_sentence_transformer(directory, kind="bert", pooling="mean", dense=False, outlier=False):
    """Write a poorly aligned encoder: each Russian word embedding is the English one plus a large shared offset."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    pieces = list(dict.fromkeys(["<s>", "<pad>", "</s>", "<unk>", *generate_words("en"), *generate_words("ru")]))
    tokenizer = Tokenizer(models.WordLevel({piece: id_ for id_, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    dimensions = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    torch.manual_seed(0)
    model = AutoModel.from_config(
        AutoConfig.for_model(kind, vocab_size=len(pieces), pad_token_id=1, max_position_embeddings=40, **dimensions)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():  # so that every norm, bias and layer affects the output
            weight += torch.randn_like(weight) * (0.5 if "word" in name else 0.1)
        word_embeddings, offset = model.get_input_embeddings().weight, torch.randn(32)
        for english, russian in zip(get_lexicon("en"), get_lexicon("ru"), strict=False):
            word_embeddings[pieces.index(russian)] = (
                word_embeddings[pieces.index(english)] + 0.7 * offset + 0.1 * torch.randn(32)
            )
        if outlier:  # one large activation, which makes int8 quantize the others to zero
            model.embeddings.LayerNorm.bias[0] = 1e3
            for projection in ("query", "key", "value"):
                getattr(model.encoder.layer[0].attention.self, projection).weight[:, 0] = 0
            model.encoder.layer[0].attention.output.dense.bias[0] = -1e3
    raw_directory = directory.with_name(directory.name + "-raw")
    model.save_pretrained(raw_directory)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>").save_pretrained(
        raw_directory
    )
    modules = [
        Transformer(str(raw_directory), max_seq_length=24),
        Pooling(32, pooling),
        *[Dense(32, 16), Normalize()] * dense,
    ]
    SentenceTransformer(modules=modules, device="cpu").save(str(directory), create_model_card=False)
    return directory
