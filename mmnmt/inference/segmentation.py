"""Tokenizes sentences for translation, and splits those that are longer than what models are trained on."""

import re
from collections.abc import Sequence

from mmnmt.corpus.languages import get_base_language
from mmnmt.text.segmentation import split_segments
from mmnmt.vocab.vocabulary import Vocabulary

MAX_SENTENCE_TOKENS = 128
# Where to split a sentence that exceeds MAX_SENTENCE_TOKENS, in order of preference. The last is any index that is not
# inside an ASCII word, such as a number or the stand-in for a protected span.
SEPARATOR_PATTERNS = tuple(map(re.compile, (r"[.!?;:]\s|[。！？；：]", r"[,،]\s|[，、]", r"\s", r"[^0-9A-Za-z]")))


def encode_sentences(line: str, vocabulary: Vocabulary, language: str | None) -> list[list[int]]:
    """Return the token ids of each segment of the plain `line`, whose `language` may be unknown."""
    sentences = [line[start:end] for start, end in split_segments(line, language and get_base_language(language))]
    return [ids for parts in encode_with_splitting(sentences, vocabulary, language) for ids in parts]


def encode_with_splitting(
    sentences: Sequence[str], vocabulary: Vocabulary, language: str | None
) -> list[list[list[int]]]:
    """Return the token ids of each of `sentences`, in parts of 1 to `MAX_SENTENCE_TOKENS`.

    Only the whitespace at a split point is dropped.
    """
    sentences, results = [sentence.strip() for sentence in sentences], []
    for sentence, ids in zip(sentences, vocabulary.encode(sentences, language), strict=True):
        if len(ids) <= MAX_SENTENCE_TOKENS:
            results.append([ids] if ids else [])
        else:
            index = _find_split_index(sentence)
            first, second = encode_with_splitting([sentence[:index], sentence[index:]], vocabulary, language)
            results.append(first + second)
    return results


def _find_split_index(text: str) -> int:
    """Return the end of the most preferred separator that is nearest to the middle of `text`."""
    middle, margin = len(text) // 2, len(text) // 8
    for pattern in SEPARATOR_PATTERNS:
        if indices := [match.end() for match in pattern.finditer(text, margin, len(text) - margin - 1)]:
            return min(indices, key=lambda index: abs(index - middle))
    return middle
