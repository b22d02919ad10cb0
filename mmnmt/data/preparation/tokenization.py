"""Count the words that train the vocabulary, tokenize the chunks, and count the pieces for the shortlists."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from mmnmt.data.dataset import get_token_dtype
from mmnmt.data.mixture import compute_sampling_probabilities
from mmnmt.data.preparation.chunks import Chunk
from mmnmt.data.preparation.options import Options
from mmnmt.data.preparation.workers import WorkerPool
from mmnmt.vocab.shortlists import count_copies
from mmnmt.vocab.vocabulary import EOS, Vocabulary

MAX_CACHE_BYTES = 100_000_000
CACHE_ENTRY_OVERHEAD_BYTES = 130  # a dict slot and two bytes objects


def sample_word_counts(
    chunks: Sequence[Chunk], sentence_counts: dict[str, int], options: Options, workers: WorkerPool
) -> dict[str, float]:
    """Return word counts for the languages of `sentence_counts`, weighted by `options.vocab_temperature`.

    A language with more sentences than its quota is subsampled uniformly; one with fewer has its counts scaled up.
    """
    sizes = np.array(list(sentence_counts.values()))
    quotas = compute_sampling_probabilities(sizes, options.vocab_temperature) * min(
        options.vocab_sentences, sizes.sum()
    )
    weights = dict(zip(sentence_counts, (quotas / sizes).tolist(), strict=True))
    # A corpus within `vocab_sentences` is only reweighted, so that every word is counted.
    use_all = sizes.sum() <= options.vocab_sentences
    rates = {language: 1.0 if use_all else min(1.0, weight) for language, weight in weights.items()}
    scale = 1 / min(weights[language] / rates[language] for language in weights)  # the trainer takes integer counts
    word_counts: dict[str, float] = {}
    for chunk, sides in zip(chunks, workers.map(partial(_count_chunk_words, rates), chunks, "sampling"), strict=True):
        for language, counts in zip(chunk.languages, sides, strict=True):
            for word, count in counts.items():
                word_counts[word] = word_counts.get(word, 0.0) + count * scale * weights[language] / rates[language]
    return word_counts


def _count_chunk_words(sampling_rates: dict[str, float], chunk: Chunk) -> list[Counter[str]]:
    keep_mask, hashes = chunk.load_keep_mask(), chunk.load_array("hashes")
    # Derived from the hash of each pair, so that the sample does not depend on how the corpus is split into files.
    uniform_samples = ((hashes[0] + np.uint64(3) * hashes[-1]) & np.uint64(2**32 - 1)) / 2**32
    sides = (
        chunk.load_lines(side, keep_mask & (uniform_samples < sampling_rates.get(code, 0)))
        for side, code in enumerate(chunk.languages)
    )
    return [Counter(b" ".join(lines).decode().split(" ") if lines else ()) for lines in sides]


class _WordCache(dict[bytes, bytes]):
    """Maps a word to its packed token ids. Most words recur, and a lookup is far faster than tokenizing."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.vocabulary, self.vocab_size = vocabulary, vocab_size
        self.dtype, self.byte_count = get_token_dtype(len(vocabulary)), 0

    def __missing__(self, word: bytes) -> bytes:
        if self.byte_count > MAX_CACHE_BYTES:
            self.clear()
            self.byte_count = 0
        self[word] = ids = np.array(self.vocabulary.encode_word(word.decode(), self.vocab_size), self.dtype).tobytes()
        self.byte_count += len(word) + len(ids) + CACHE_ENTRY_OVERHEAD_BYTES
        return ids

    def encode_lines(self, lines: Sequence[bytes]) -> np.ndarray:
        """Return the token ids of `lines` as one flat array, with EOS after each line."""
        lookup_word, eos = self.__getitem__, np.array(EOS, self.dtype).tobytes()
        encoded = [b"".join(map(lookup_word, line.split(b" "))) if line else b"" for line in lines]
        return np.frombuffer(eos.join([*encoded, b""]), self.dtype)


load_cached_vocabulary = lru_cache(maxsize=1)(Vocabulary.load)
_get_word_cache = lru_cache(maxsize=2)(_WordCache)  # the sides of a pair differ in vocabulary size only after `extend`


def tokenize_chunks(
    chunks: Sequence[Chunk], vocabulary: Vocabulary, temporary_directory: Path, workers: WorkerPool
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Replace the text of each chunk by token ids. The workers load `vocabulary` from `temporary_directory`.

    Returns the training data's piece counts [vocab_size] by language, and its copy counts [2, vocab_size].
    """
    vocabulary.save(temporary_directory)
    piece_counts = {language: np.zeros(len(vocabulary), np.int64) for language in vocabulary.languages}
    copy_counts = np.zeros((2, len(vocabulary)), np.int64)
    for chunk, counts in zip(
        chunks, workers.map(partial(_tokenize_chunk, temporary_directory), chunks, "tokenizing"), strict=True
    ):
        if counts is not None:
            for language, side_counts in zip(chunk.languages, counts[:-2], strict=True):
                piece_counts[language] += side_counts
            copy_counts += counts[-2:]
    return piece_counts, copy_counts


def _tokenize_chunk(vocabulary_directory: Path, chunk: Chunk) -> np.ndarray | None:
    """For training data, return the piece counts and then the copy counts, with shape [side_count + 2, vocab_size]."""
    vocabulary, keep_mask = load_cached_vocabulary(vocabulary_directory), chunk.load_keep_mask()
    caches = [_get_word_cache(vocabulary, vocabulary.get_vocab_size(language)) for language in chunk.languages]
    sides = [cache.encode_lines(chunk.load_lines(side, keep_mask)) for side, cache in enumerate(caches)]
    for side, ids in enumerate(sides):
        chunk.save_array(f"ids{side}", ids)
        chunk.get_path(f"text{side}").unlink()
    if chunk.split != "train":
        return None
    vocab_size = len(vocabulary)
    piece_counts = [np.bincount(ids[ids != EOS], minlength=vocab_size) for ids in sides]
    copy_counts = count_copies(sides[0], sides[1], vocab_size) if len(sides) == 2 else np.zeros((2, vocab_size))
    return np.vstack([*piece_counts, copy_counts]).astype(np.int32)
