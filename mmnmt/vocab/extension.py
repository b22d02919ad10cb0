"""Append pieces to a SentencePiece model by continuing byte-pair encoding from its current segmentation.

Pieces from a separately trained model would not work: the old merges apply first, and most never lead to them.
"""

import heapq
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice, pairwise

from mmnmt.vocab.training import TRAINER_SEPARATORS, Piece, parse_model
from mmnmt.vocab.vocabulary import SPACE_MARK, Vocabulary, format_tag

MAX_PIECE_LENGTH = 16  # in characters, as in SentencePiece
MAX_WORDS = 200_000


def extend_model(
    model: bytes,
    word_counts: Mapping[str, float],
    languages: Sequence[str],
    max_new_pieces: int,
    min_count: float,
    character_coverage: float,
) -> bytes:
    """Return the serialized `model` with the tags of `languages` and up to `max_new_pieces` pieces appended.

    The new pieces are the missing characters within `character_coverage` of `word_counts`, followed by the merges
    that occur at least `min_count` times.
    """
    proto = parse_model(model, "the model")
    frequent_words = {
        word: count
        for word, count in Counter(word_counts).most_common(MAX_WORDS)
        if not TRAINER_SEPARATORS.search(word)
    }
    min_score, total_count = min(piece.score for piece in proto.pieces), sum(word_counts.values())

    def append_pieces(piece_counts: Sequence[tuple[str, float]]) -> None:
        for text, count in piece_counts:
            # A BPE score is a merge rank; a unigram score is a log-probability.
            is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
            proto.pieces.append(
                Piece(piece=text, score=min_score - len(proto.pieces) if is_bpe else math.log(count / total_count))
            )
        proto.trainer_spec.vocab_size = len(proto.pieces)

    proto.pieces.extend(Piece(piece=format_tag(code), type=Piece.CONTROL) for code in languages)
    characters = _find_missing_characters(frequent_words, {piece.piece for piece in proto.pieces}, character_coverage)[
        :max_new_pieces
    ]
    append_pieces(characters)
    learner = _MergeLearner(Vocabulary(proto.SerializeToString(), {}), frequent_words)
    append_pieces(list(islice(learner.learn_merges(min_count), max_new_pieces - len(characters))))
    return proto.SerializeToString()


def _find_missing_characters(
    word_counts: Mapping[str, float], pieces: set[str], coverage: float
) -> list[tuple[str, float]]:
    counts: dict[str, float] = defaultdict(float)
    for word, count in word_counts.items():
        for character in word:
            counts[character] += count
    uncovered_count, missing = coverage * sum(counts.values()), []
    for character, count in sorted(counts.items(), key=lambda item: -item[1]):
        if uncovered_count > 0 and character not in pieces:
            missing.append((character, count))
        uncovered_count -= count
    return missing


class _MergeLearner:
    """Incremental BPE training. A word is a string with one character per token id, which makes search fast."""

    def __init__(self, vocabulary: Vocabulary, word_counts: Mapping[str, float]) -> None:
        self.pieces = list(vocabulary.pieces)
        self.symbols = {piece: chr(id_) for id_, piece in enumerate(self.pieces)}
        mergeable_by_id = list(map(_is_mergeable, self.pieces))
        span_counts: dict[str, float] = defaultdict(float)
        for ids, count in zip(vocabulary.encode(word_counts), word_counts.values(), strict=True):
            for is_mergeable, span in groupby(ids, mergeable_by_id.__getitem__):
                if is_mergeable:
                    span_counts["".join(map(chr, span))] += count
        self.words, self.weights = list(span_counts), list(span_counts.values())
        self.pair_counts: dict[str, float] = defaultdict(float)
        self.word_indices: dict[str, set[int]] = defaultdict(set)  # the words that contain each pair
        for index, word in enumerate(self.words):
            for first, second in pairwise(word):
                self.pair_counts[first + second] += self.weights[index]
                self.word_indices[first + second].add(index)

    def learn_merges(self, min_count: float) -> Iterator[tuple[str, float]]:
        """Merge the most frequent pair until its count is below `min_count`. Yield each new piece with its count."""
        heap = sorted((-count, pair) for pair, count in self.pair_counts.items())
        while heap and -heap[0][0] >= min_count:
            priority, pair = heapq.heappop(heap)
            piece, count = self.pieces[ord(pair[0])] + self.pieces[ord(pair[1])], self.pair_counts[pair]
            if count < -priority:  # a stale entry: other merges consumed some occurrences
                heapq.heappush(heap, (-count, pair))
            elif len(piece) <= MAX_PIECE_LENGTH:
                if piece not in self.symbols:
                    self.symbols[piece] = chr(len(self.pieces))
                    self.pieces.append(piece)
                    yield piece, count
                for new_pair in self._merge_pair(pair, self.symbols[piece]):
                    heapq.heappush(heap, (-self.pair_counts[new_pair], new_pair))

    def _merge_pair(self, pair: str, symbol: str) -> set[str]:
        """Replace `pair` by `symbol` in all words, and return the pairs whose count increased."""
        new_pairs = set()
        for index in sorted(self.word_indices.pop(pair, ())):
            word, weight = self.words[index], self.weights[index]
            while pair in word:
                before, _, after = word.partition(pair)
                left, right = before[-1:], after[:1]
                for old_pair, new_pair in ((left + pair[0], left + symbol), (pair[1] + right, symbol + right)):
                    if len(new_pair) == 2:
                        self.pair_counts[old_pair] -= weight
                        self.pair_counts[new_pair] += weight
                        self.word_indices[new_pair].add(index)
                        new_pairs.add(new_pair)
                word = before + symbol + after
            self.words[index] = word
        self.pair_counts[pair] = 0
        return new_pairs


def _is_mergeable(piece: str) -> bool:
    """Return whether `piece` has only letters and marks. Digits stay separate, so numbers use trained pieces."""
    return all(unicodedata.category(character)[0] in "LM" for character in piece.removeprefix(SPACE_MARK))
