"""The interface of a decoding backend, and the handling of hypotheses that reach the maximum length."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mmnmt.generation.length import compute_max_lengths, truncate_repetition

logger = logging.getLogger(__name__)

# A hypothesis that reaches `max_length` without EOS or a repeated suffix is decoded again with this multiple of it.
RETRY_LENGTH_MULTIPLIER = 4


class Backend(Protocol):
    def generate(
        self,
        sources: Sequence[Sequence[int]],
        language: str,
        beam_size: int,
        max_lengths: np.ndarray,
        images: Sequence[np.ndarray] = (),
    ) -> list[list[int]]:
        """Return the best hypothesis for each of `sources`: 1 to `max_lengths` [sources] token ids, without EOS.

        `sources` has no tag or EOS. `images` is empty, or has [regions, image_feature_dim] for each source.
        """


def translate_token_ids(
    backend: Backend, sources: Sequence[Sequence[int]], language: str, beam_size: int, images: Sequence[np.ndarray] = ()
) -> list[list[int]]:
    """Translate `sources` with `backend`.

    A hypothesis that reaches the maximum length either repeats itself or is in a script that takes many tokens. The
    first kind is truncated, and the second is decoded again with a higher limit.
    """
    outputs: list[list[int]] = [[] for _ in sources]
    unfinished = list(range(len(sources)))
    for multiplier in (1, RETRY_LENGTH_MULTIPLIER):
        if not unfinished:
            break
        batch, batch_images = (
            [sources[index] for index in unfinished],
            images and [images[index] for index in unfinished],
        )
        max_lengths = compute_max_lengths(np.array(list(map(len, batch))), multiplier)
        hypotheses = backend.generate(batch, language, beam_size, max_lengths, batch_images)
        results, unfinished = zip(unfinished, hypotheses, max_lengths.tolist(), strict=True), []
        for index, hypothesis, max_length in results:
            outputs[index] = truncate_repetition(hypothesis) if len(hypothesis) == max_length else hypothesis
            if len(outputs[index]) == max_length:
                unfinished.append(index)
    if unfinished:
        logger.warning(
            "%d translation(s) into %s reached the maximum length and are truncated", len(unfinished), language
        )
    return outputs
