"""Training objectives, and the span masking and noise that turn monolingual sentences into training examples."""

from dataclasses import replace
from enum import IntEnum

import numpy as np

from mmnmt.data.examples import Examples, RaggedTokens, compute_range_offsets, concatenate_ranges
from mmnmt.data.mixture import parse_weights
from mmnmt.errors import UserError
from mmnmt.vocab.vocabulary import UNK

MASK = UNK  # no text is ever encoded as <unk>, so its embedding is free
# A token in a MASS span is masked, or replaced by a random token, with these probabilities. Otherwise it is kept.
SPAN_MASK_PROBABILITY, SPAN_REPLACE_PROBABILITY = 0.8, 0.1
# A span is moved to the start, or to the end, with this probability each, so that the decoder learns both boundaries.
BOUNDARY_SPAN_PROBABILITY = 0.2
NOISE_DROP_PROBABILITY, NOISE_MASK_PROBABILITY = 0.1, 0.1  # for each token, under the denoising objective
MAX_SHUFFLE_DISTANCE = 3  # in tokens


class Objective(IntEnum):
    """The member names are the values of --objectives. All but `pairs` are for monolingual text."""

    pairs = 0
    mass = 1  # predict a masked span (Song et al. 2019)
    denoising = 2  # reconstruct the sentence from a noisy copy (Lample et al. 2018)
    captions = 3  # generate the sentence from its image
    backtranslation = 4  # reconstruct the sentence from the model's own translation of it


def parse_objectives(spec: str) -> np.ndarray:
    """Return each objective's fraction, of shape [len(Objective)], from a `spec` such as `pairs=3,mass`.

    The default weight of a listed objective is 1.
    """
    weights = np.zeros(len(Objective))
    for name, weight in parse_weights(spec, default=1.0):
        if name not in Objective.__members__:
            raise UserError(f"--objectives has no objective {name!r}; choose from: {', '.join(Objective.__members__)}")
        weights[Objective[name]] = weight
    return weights / weights.sum()


def apply_objectives(examples: Examples, objectives: np.ndarray, rng: np.random.Generator) -> Examples:
    """Return `examples` with the source, and the span to predict, that each one's objective requires.

    `objectives` has shape [len(examples)]. Back-translation examples are unchanged, because they need the model.
    """
    sources, targets, spans = examples.sources, examples.targets, None
    if len(rows := np.flatnonzero(objectives == Objective.mass)):
        spans = np.stack([np.zeros_like(targets.lengths), targets.lengths + 1], 1)
        masked, spans[rows] = mask_spans(targets[rows], rng)
        sources = sources.replace_sentences(rows, masked)
    if len(rows := np.flatnonzero(objectives == Objective.denoising)):
        sources = sources.replace_sentences(rows, add_noise(targets[rows], rng))
    if len(rows := np.flatnonzero(objectives == Objective.captions)):
        sources = sources.replace_sentences(rows, RaggedTokens.create_empty(len(rows)))
    return replace(examples, sources=sources, spans=spans)


def mask_spans(sentences: RaggedTokens, rng: np.random.Generator) -> tuple[RaggedTokens, np.ndarray]:
    """Mask a contiguous half of each sentence, as in MASS.

    Returns the masked sentences, and the (start, length) to predict, of shape [len(sentences), 2]. The length includes
    EOS if the span reaches the end of the sentence.
    """
    lengths = -(-sentences.lengths // 2)
    max_starts, span_samples = sentences.lengths - lengths, rng.random(len(sentences))
    at_boundary = [span_samples < BOUNDARY_SPAN_PROBABILITY, span_samples > 1 - BOUNDARY_SPAN_PROBABILITY]
    starts = np.select(at_boundary, [0, max_starts], rng.integers(max_starts + 1))
    span_indices = concatenate_ranges(sentences.starts + starts, lengths)
    ids, token_samples = sentences.ids.copy(), rng.random(len(span_indices))
    replaced = span_indices[token_samples > 1 - SPAN_REPLACE_PROBABILITY]
    ids[span_indices[token_samples < SPAN_MASK_PROBABILITY]] = MASK
    ids[replaced] = rng.choice(sentences.ids, len(replaced))
    return RaggedTokens(ids, sentences.lengths), np.stack([starts, lengths + (starts == max_starts)], 1)


def add_noise(sentences: RaggedTokens, rng: np.random.Generator) -> RaggedTokens:
    """Return `sentences` with their tokens locally shuffled, and then some masked and some dropped."""
    rows = np.repeat(np.arange(len(sentences)), sentences.lengths)
    order = np.lexsort(
        (compute_range_offsets(sentences.lengths) + rng.random(len(rows)) * (MAX_SHUFFLE_DISTANCE + 1), rows)
    )
    token_samples = rng.random(len(rows))
    ids = np.where(token_samples < NOISE_MASK_PROBABILITY, MASK, sentences.ids[order])
    kept = token_samples < 1 - NOISE_DROP_PROBABILITY
    return RaggedTokens(ids[kept], np.bincount(rows[kept], minlength=len(sentences)))
