"""Sentence pairs as flat arrays: the output of the sampler and the input of the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np


def compute_range_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(length)` for each of `lengths`: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for each entry of `starts` and `lengths`.

    Both arguments have shape [ranges]. The result has shape [lengths.sum()].
    """
    return np.repeat(starts, lengths) + compute_range_offsets(lengths)


@dataclass(frozen=True)
class RaggedTokens:
    """The concatenated token ids of several sentences, without padding. Index it with indices or a boolean mask."""

    ids: np.ndarray  # [lengths.sum()]
    lengths: np.ndarray  # [sentences]

    @classmethod
    def from_sequences(cls, sentences: Sequence[Sequence[int] | np.ndarray]) -> "RaggedTokens":
        lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
        return cls(np.fromiter(chain.from_iterable(sentences), np.int64, lengths.sum()), lengths)

    @classmethod
    def create_empty(cls, count: int) -> "RaggedTokens":
        """Return `count` sentences of length 0."""
        return cls(np.empty(0, np.int64), np.zeros(count, np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, indices: np.ndarray) -> "RaggedTokens":
        return RaggedTokens(
            self.ids[concatenate_ranges(self.starts[indices], self.lengths[indices])], self.lengths[indices]
        )

    def __add__(self, other: "RaggedTokens") -> "RaggedTokens":
        return RaggedTokens(np.concatenate([self.ids, other.ids]), np.concatenate([self.lengths, other.lengths]))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def prepend_token(self, token_id: int | np.ndarray) -> "RaggedTokens":
        """Return a copy with `token_id`, a scalar or an array [sentences], before each sentence."""
        return RaggedTokens(np.insert(self.ids, self.starts, token_id), self.lengths + 1)

    def append_token(self, token_id: int) -> "RaggedTokens":
        """Return a copy with `token_id` after each sentence."""
        return RaggedTokens(np.insert(self.ids, np.cumsum(self.lengths), token_id), self.lengths + 1)

    def slice_sentences(self, starts: np.ndarray, lengths: np.ndarray) -> "RaggedTokens":
        """Return `sentence[start : start + length]` for each sentence. Both arguments have shape [sentences]."""
        return RaggedTokens(self.ids[concatenate_ranges(self.starts + starts, lengths)], lengths)

    def replace_sentences(self, rows: np.ndarray, replacements: "RaggedTokens") -> "RaggedTokens":
        """Return a copy with `replacements` in place of the sentences at the indices `rows`."""
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(rows))
        return (self + replacements)[order]

    def tolist(self) -> list[list[int]]:
        ids = self.ids.tolist()
        return [ids[start:end] for start, end in pairwise([0, *np.cumsum(self.lengths).tolist()])]


@dataclass(frozen=True)
class RegionFeatures:
    """Each sentence's image, as a range of region feature vectors. Sentences with the same image may share a range."""

    vectors: np.ndarray  # [regions, feature_dim]
    starts: np.ndarray  # [sentences]
    lengths: np.ndarray  # [sentences]; 0 for a sentence without an image

    @classmethod
    def from_arrays(cls, images: Sequence[np.ndarray | None], feature_dim: int) -> "RegionFeatures":
        """Concatenate `images`, which has an array [regions, feature_dim] or None for each sentence."""
        lengths = np.array([0 if image is None else len(image) for image in images], np.int64)
        arrays = [image for image in images if image is not None]
        vectors = np.concatenate([np.empty((0, feature_dim), np.float16), *arrays])
        return cls(vectors, np.cumsum(lengths) - lengths, lengths)

    def __getitem__(self, indices: np.ndarray) -> "RegionFeatures":
        return RegionFeatures(self.vectors, self.starts[indices], self.lengths[indices])

    def drop_images(self, mask: np.ndarray) -> "RegionFeatures":
        """Return a copy without the images of the sentences for which `mask` [sentences] is true."""
        return RegionFeatures(self.vectors, self.starts, np.where(mask, 0, self.lengths))

    def gather_vectors(self) -> np.ndarray:
        """Return the vectors [lengths.sum(), feature_dim] of each sentence's image, in sentence order."""
        return self.vectors[concatenate_ranges(self.starts, self.lengths)]


@dataclass(frozen=True)
class Examples:
    """Sentence pairs without language tag or EOS. The model is fastest if equal target languages are adjacent."""

    sources: RaggedTokens
    targets: RaggedTokens
    languages: np.ndarray  # [pairs]: the target language, as an index into the vocabulary's languages
    images: RegionFeatures | None = None
    spans: np.ndarray | None = None  # [pairs, 2]: start and length of the predicted tokens; None for all, with EOS

    def __len__(self) -> int:
        return len(self.languages)

    def __getitem__(self, indices: np.ndarray) -> "Examples":
        images = self.images and self.images[indices]
        spans = None if self.spans is None else self.spans[indices]
        return Examples(self.sources[indices], self.targets[indices], self.languages[indices], images, spans)

    @property
    def target_token_count(self) -> int:
        return len(self.targets.ids) + len(self) if self.spans is None else int(self.spans[:, 1].sum())
