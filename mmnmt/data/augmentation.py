"""Data augmentation of sentence pairs: upper case, title case, and random numbers and identifiers to copy.

A *term* is a number, or an identifier: a word with a digit, an underscore, or a capital after its first character.
"""

import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mmnmt.corpus.languages import normalize_language_code
from mmnmt.data.examples import Examples, RaggedTokens, concatenate_ranges
from mmnmt.data.permutation import hash_uint64
from mmnmt.vocab.vocabulary import SPACE_MARK, Vocabulary

MAX_CACHED_WORDS = 2**17
MAX_CASED_LENGTH = 512  # in tokens; a pair keeps its case if either side would become longer
MAX_INSERTED_TERMS = 3  # per pair
MAX_INSERTED_DIGITS = 6
MAX_IDENTIFIER_PARTS = 5
INSERTED_NUMBER_PROBABILITY = 0.6  # an inserted term is otherwise an identifier
DOTTED_I_LANGUAGES = ("tr", "az")  # their capital of i is U+0130
# `str.upper` maps Georgian to the Mtavruli letters, which ordinary text does not use.
MTAVRULI_TO_MKHEDRULI = {0x1C90 + offset: 0x10D0 + offset for offset in range(48)}
HASH_BASE = 0x100000001B3


@dataclass(frozen=True)
class AugmentationConfig:
    """The probability of each augmentation for a sentence pair. Upper case and title case exclude each other."""

    uppercase_probability: float = 0.0
    titlecase_probability: float = 0.0
    copy_probability: float = 0.0


class _Side(NamedTuple):
    """The sources or the targets of some pairs."""

    sentences: RaggedTokens
    languages: np.ndarray  # [sentences]

    def select_rows(self, rows: np.ndarray) -> "_Side":
        return _Side(self.sentences[rows], self.languages[rows])


class _Terms(NamedTuple):
    """Occurrences of terms in some sentences, in order. Each field has shape [occurrences]."""

    rows: np.ndarray
    starts: np.ndarray  # into the sentences' concatenated ids
    token_counts: np.ndarray
    digit_counts: np.ndarray  # 0 for an identifier
    keys: np.ndarray  # a hash of the row and the text, independent of the tokenization

    def select_occurrences(self, mask: np.ndarray) -> "_Terms":
        return _Terms(*(column[mask] for column in self))


class _PieceTables:
    """Properties of each piece's text without its leading space, as arrays [vocab_size]."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        texts = vocabulary.decode([id_] for id_ in range(len(vocabulary)))  # U+FFFD for a byte of a longer character

        def tabulate(function: Callable[[str], int], dtype: type = bool) -> np.ndarray:
            return np.fromiter(map(function, texts), dtype, len(texts))

        self.has_space = np.array([piece.startswith(SPACE_MARK) for piece in vocabulary.pieces])
        self.lengths = tabulate(len, np.int64)
        self.hashes = tabulate(_hash_text, np.uint64)
        self.hashes[vocabulary.byte_ids[0x80:]] += np.arange(0x80, dtype=np.uint64)
        self.is_number = tabulate(lambda text: not text.strip(string.digits))
        # Caseless letters delimit a word, because Chinese and Japanese put no space around a term.
        self.is_word = tabulate(lambda text: all(map(_is_word_character, text)))
        self.has_digit = tabulate(lambda text: any(character in "0123456789_" for character in text))
        self.has_capital = tabulate(lambda text: text != text.lower())
        self.has_inner_capital = tabulate(lambda text: text[1:] != text[1:].lower())
        # 1 for lowercase letters, -1 for letters without case.
        has_lowercase = tabulate(lambda text: text != text.upper().translate(MTAVRULI_TO_MKHEDRULI))
        is_caseless = tabulate(lambda text: text.isalpha() or text == "\ufffd") & ~self.has_capital
        self.case_votes = np.where(has_lowercase, 1, -is_caseless.astype(np.int64))
        self.syllables = sorted(
            {
                text
                for text, has_space in zip(texts, self.has_space, strict=True)
                if not has_space and len(text) <= 3 and text.isascii() and text.isalpha() and text.islower()
            }
        )


class Augmenter:
    """Augments sentence pairs that `vocabulary` tokenized. Threads may share an instance.

    The result depends only on the arguments of `augment_examples`, never on the state of a cache.
    """

    def __init__(self, vocabulary: Vocabulary, config: AugmentationConfig) -> None:
        self.vocabulary, self.config = vocabulary, config
        self._tables = _PieceTables(vocabulary)
        languages = vocabulary.languages
        self._in_shortlist = np.zeros((len(languages), len(vocabulary)), bool)
        for index, language in enumerate(languages):
            self._in_shortlist[index, vocabulary.get_shortlist(language)] = True
        self._vocab_sizes = list(map(vocabulary.get_vocab_size, languages))
        self._has_dotted_i = [
            normalize_language_code(language).partition("-")[0] in DOTTED_I_LANGUAGES for language in languages
        ]
        # The vocabulary caches fewer segmenters than a micro-batch may have languages.
        self._resegment_id = cache(lambda language, id_: vocabulary.get_segmenter(languages[language])[id_])
        self._encode_cased_word = lru_cache(MAX_CACHED_WORDS)(self._encode_cased_word_uncached)
        self._identifier_parts = [string.digits, string.ascii_uppercase, self._tables.syllables]

    def augment_examples(
        self, examples: Examples, source_languages: np.ndarray, is_eligible: np.ndarray, rng: np.random.Generator
    ) -> Examples:
        """Return `examples` with some of those for which `is_eligible` is true augmented, in the same order.

        `source_languages` and `is_eligible` have shape [len(examples)]. An eligible example must predict its whole
        target. Augmented text has more tokens, so random eligible examples are dropped to keep the target token count.
        """
        config = self.config
        sides = [_Side(examples.sources, source_languages), _Side(examples.targets, examples.languages)]
        copy_samples, case_samples = np.where(is_eligible, rng.random((2, len(examples))), 1)
        if len(rows := np.flatnonzero(copy_samples < config.copy_probability)):
            sides = _replace_rows(sides, rows, self._randomize_terms([side.select_rows(rows) for side in sides], rng))
        if len(rows := np.flatnonzero(case_samples < config.uppercase_probability + config.titlecase_probability)):
            is_upper = case_samples[rows] < config.uppercase_probability
            sides = _replace_rows(sides, rows, self._change_case([side.select_rows(rows) for side in sides], is_upper))
        sources, targets = (side.sentences for side in sides)
        growth, spans = targets.lengths - examples.targets.lengths, examples.spans
        if spans is not None:
            spans = spans + np.outer(growth, [0, 1])
        augmented = replace(examples, sources=sources, targets=targets, spans=spans)
        return _drop_excess_tokens(augmented, int(growth.sum()), is_eligible, rng)

    def _change_case(self, sides: list[_Side], is_upper: np.ndarray) -> list[RaggedTokens]:
        """Return both sides in upper case where `is_upper` [pairs] is true, and in title case elsewhere."""
        old_sources = sides[0].sentences
        cased = [self._encode_cased_sentences(side, is_upper) for side in sides]
        # Unless the source shows the change, the model would learn to change the case of its output at random.
        is_unchanged = np.array([old == new for old, new in zip(old_sources.tolist(), cased[0].tolist(), strict=True)])
        votes = np.bincount(_get_token_rows(old_sources), self._tables.case_votes[old_sources.ids], len(old_sources))
        is_too_long = np.maximum(cased[0].lengths, cased[1].lengths) > MAX_CASED_LENGTH
        kept = np.flatnonzero(is_unchanged | (votes <= 0) | is_too_long)
        return [new.replace_sentences(kept, side.sentences[kept]) for side, new in zip(sides, cased, strict=True)]

    def _encode_cased_sentences(self, side: _Side, is_upper: np.ndarray) -> RaggedTokens:
        # Whole words are tokenized again: a table of pieces would give other tokens than `translate` feeds the model.
        sentences = []
        texts = self.vocabulary.decode(side.sentences.tolist())
        for text, language, upper in zip(texts, side.languages.tolist(), is_upper.tolist(), strict=True):
            ids: list[int] = []
            for word in text.split(" ") if text else ():
                ids += self._encode_cased_word(word, language, upper)
            sentences.append(ids)
        return self._restrict_to_shortlists(RaggedTokens.from_sequences(sentences), side.languages)

    def _encode_cased_word_uncached(self, word: str, language: int, is_upper: bool) -> list[int]:
        head, tail = (word, "") if is_upper else (word[:1], word[1:])
        if self._has_dotted_i[language]:
            head = head.replace("i", "\u0130")
        head = head.upper().translate(MTAVRULI_TO_MKHEDRULI) if is_upper else head.title()
        return self.vocabulary.encode_word(head + tail, self._vocab_sizes[language])

    def _randomize_terms(self, sides: list[_Side], rng: np.random.Generator) -> list[RaggedTokens]:
        """Replace the terms that both sides of a pair have by random ones. Insert some into the pairs without any."""
        terms = [self._find_terms(side.sentences) for side in sides]
        keys, first_indices, _ = np.intersect1d(terms[0].keys, terms[1].keys, return_indices=True)
        # A number keeps its digit count, so that dates, times and digit groups stay well formed.
        texts = self._generate_terms(terms[0].digit_counts[first_indices], rng)
        row_count = len(sides[0].sentences)
        insertion_counts = rng.integers(1, MAX_INSERTED_TERMS + 1, row_count)
        insertion_counts[terms[0].rows[first_indices]] = 0
        rows = np.repeat(np.arange(row_count), insertion_counts)
        is_number = rng.random(len(rows)) < INSERTED_NUMBER_PROBABILITY
        texts += self._generate_terms(rng.integers(1, MAX_INSERTED_DIGITS + 1, len(rows)) * is_number, rng)
        relative_positions = rng.random(len(rows))
        relative_positions = relative_positions[np.lexsort((relative_positions, rows))]
        encoded = self.vocabulary.encode(texts)
        encode_without_space = cache(self.vocabulary.tokenize_piece)

        def encode_term(index: int, has_space: bool) -> list[int]:
            return encoded[index] if has_space else encode_without_space(texts[index])

        results = []
        for (sentences, languages), found in zip(sides, terms, strict=True):
            shared = found.select_occurrences(np.isin(found.keys, keys))
            has_space = self._tables.has_space[sentences.ids[shared.starts]]
            replacements = [
                *map(encode_term, np.searchsorted(keys, shared.keys).tolist(), has_space.tolist()),
                *encoded[len(keys) :],
            ]
            edited = _splice_tokens(
                sentences,
                np.append(shared.rows, rows),
                np.append(shared.starts, self._find_word_boundaries(sentences, rows, relative_positions)),
                np.append(shared.token_counts, np.zeros_like(rows)),
                RaggedTokens.from_sequences(replacements),
            )
            results.append(self._restrict_to_shortlists(edited, languages))
        return results

    def _find_terms(self, sentences: RaggedTokens) -> _Terms:
        """Return the terms of `sentences`, except 0 and 1, which the words around them agree with."""
        tables, ids, rows = self._tables, sentences.ids, _get_token_rows(sentences)
        is_word = tables.is_word[ids]
        is_start = tables.has_space[ids] | ~is_word | ~np.roll(is_word, 1) | (np.diff(rows, prepend=-1) != 0)
        starts = np.flatnonzero(is_start)  # of words, and of single tokens that belong to no word
        token_counts, lengths = np.diff(starts, append=len(ids)), tables.lengths[ids]
        offsets = np.cumsum(lengths) - lengths
        offsets -= np.repeat(offsets[starts], token_counts)  # in characters, within the word
        hashes = np.add.reduceat(tables.hashes[ids] * np.uint64(HASH_BASE) ** offsets.astype(np.uint64), starts)
        has_inner_capital = np.where(offsets > 0, tables.has_capital[ids], tables.has_inner_capital[ids])
        is_term = is_word[starts] & np.logical_or.reduceat(tables.has_digit[ids] | has_inner_capital, starts)
        is_term &= (hashes != _hash_text("0")) & (hashes != _hash_text("1"))
        digit_counts = np.add.reduceat(lengths, starts) * np.logical_and.reduceat(tables.is_number[ids], starts)
        keys = hashes + hash_uint64(rows[starts].astype(np.uint64))
        return _Terms(rows[starts], starts, token_counts, digit_counts, keys).select_occurrences(is_term)

    def _find_word_boundaries(
        self, sentences: RaggedTokens, rows: np.ndarray, relative_positions: np.ndarray
    ) -> np.ndarray:
        """Return the index into `sentences.ids` of the word boundary at each relative position in [0, 1) of its row."""
        ends = sentences.starts + sentences.lengths
        word_starts = np.append(np.flatnonzero(self._tables.has_space[sentences.ids]), len(sentences.ids))
        first, last = np.searchsorted(word_starts, [sentences.starts[rows], ends[rows]])
        indices = first + (relative_positions * (last - first + 1)).astype(np.int64)
        return np.minimum(word_starts[indices], ends[rows])

    def _generate_terms(self, digit_counts: np.ndarray, rng: np.random.Generator) -> list[str]:
        """Return a random number with each of `digit_counts` digits, or a random identifier where the count is 0.

        An identifier is a capital followed by digits, capitals and lowercase pieces, such as `B12` or `KXion7`.
        """
        is_number = digit_counts > 0
        counts = np.where(is_number, digit_counts, rng.integers(2, MAX_IDENTIFIER_PARTS + 1, len(digit_counts)))
        kinds = rng.choice(len(self._identifier_parts), counts.sum(), p=[0.45, 0.35, 0.2])
        bounds = np.append(0, np.cumsum(counts))
        kinds[bounds[:-1]] = 1
        kinds[bounds[:-1][~is_number] + 1] %= 2  # a capital and a lowercase piece alone could be an ordinary word
        kinds[np.repeat(is_number, counts)] = 0
        indices = rng.integers(np.array(list(map(len, self._identifier_parts)))[kinds])
        parts = [
            self._identifier_parts[kind][index] for kind, index in zip(kinds.tolist(), indices.tolist(), strict=True)
        ]
        return ["".join(parts[start:end]) for start, end in pairwise(bounds.tolist())]

    def _restrict_to_shortlists(self, sentences: RaggedTokens, languages: np.ndarray) -> RaggedTokens:
        """Return `sentences` with each token outside the shortlist of its entry of `languages` resegmented."""
        rows = _get_token_rows(sentences)
        indices = np.flatnonzero(~self._in_shortlist[languages[rows], sentences.ids])
        rows = rows[indices]
        segmentations = list(map(self._resegment_id, languages[rows].tolist(), sentences.ids[indices].tolist()))
        return _splice_tokens(sentences, rows, indices, np.ones_like(rows), RaggedTokens.from_sequences(segmentations))


def _is_word_character(character: str) -> bool:
    return character in "0123456789_\ufffd" or character.lower() != character.upper()


def _hash_text(text: str) -> int:
    """Return a polynomial hash: that of `a + b` is `_hash_text(a) + _hash_text(b) * HASH_BASE ** len(a)`."""
    value = 0
    for character in reversed(text):
        value = (value * HASH_BASE + ord(character)) % 2**64
    return value


def _get_token_rows(sentences: RaggedTokens) -> np.ndarray:
    """Return the index of the sentence of each of `sentences.ids`."""
    return np.repeat(np.arange(len(sentences)), sentences.lengths)


def _replace_rows(sides: list[_Side], rows: np.ndarray, replacements: list[RaggedTokens]) -> list[_Side]:
    return [
        side._replace(sentences=side.sentences.replace_sentences(rows, sentences))
        for side, sentences in zip(sides, replacements, strict=True)
    ]


def _splice_tokens(
    sentences: RaggedTokens, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray, replacements: RaggedTokens
) -> RaggedTokens:
    """Return `sentences` with `replacements` in place of the disjoint ranges `ids[start : start + length]` of `rows`.

    All arguments but `sentences` have one entry for each edit. Insertions at the same index of a row keep their order.
    """
    if not len(rows):
        return sentences
    order = np.argsort(rows, kind="stable")  # the end of a sentence has the same index as the start of the next
    indices = np.repeat(starts[order], replacements.lengths[order])
    is_kept = np.ones(len(sentences.ids), bool)
    is_kept[concatenate_ranges(starts, lengths)] = False
    ids = np.insert(sentences.ids, indices, replacements[order].ids)[np.insert(is_kept, indices, True)]
    growth = np.bincount(rows, replacements.lengths - lengths, len(sentences)).astype(np.int64)
    return RaggedTokens(ids, sentences.lengths + growth)


def _drop_excess_tokens(
    examples: Examples, excess_count: int, is_eligible: np.ndarray, rng: np.random.Generator
) -> Examples:
    """Drop random eligible examples whose target token count is nearest to `excess_count`. At least one is kept."""
    rows = rng.permutation(np.flatnonzero(is_eligible))[1:]
    counts = examples.targets.lengths[rows] + 1
    dropped = rows[np.cumsum(counts) - counts / 2 < excess_count]
    return examples[np.delete(np.arange(len(examples)), dropped)] if len(dropped) else examples
