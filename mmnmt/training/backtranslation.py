"""Online back-translation: the model generates new sources for real targets."""

from dataclasses import replace

import numpy as np

from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.generation.length import compute_max_lengths, truncate_repetition
from mmnmt.generation.search import Searcher


def backtranslate_examples(
    searcher: Searcher, examples: Examples, languages: np.ndarray, from_source: np.ndarray
) -> Examples:
    """Replace each source by a greedy translation into its entry of `languages`; an entry of -1 keeps the source.

    The target is translated (Zhang et al. 2020) or, where `from_source` is set, the real source. That has the same
    meaning, and the model translates far better from the language that all others were trained with.
    """
    rows = np.flatnonzero(languages >= 0)
    if not len(rows):
        return examples
    inputs = (examples.targets + examples.sources)[rows + len(examples) * from_source[rows]]
    max_lengths = compute_max_lengths(np.maximum(inputs.lengths, examples.targets.lengths[rows]))
    outputs = searcher.generate(inputs, languages[rows], max_lengths, images=examples.images and examples.images[rows])
    if len(unfinished := np.flatnonzero(outputs.lengths == max_lengths)):
        truncated = [truncate_repetition(tokens) for tokens in outputs[unfinished].tolist()]
        outputs = outputs.replace_sentences(unfinished, RaggedTokens.from_sequences(truncated))
    return replace(examples, sources=examples.sources.replace_sentences(rows, outputs))
