import pytest

from mmnmt.inference.segmentation import MAX_SENTENCE_TOKENS, encode_sentences
from tests.support.models import generate_words, get_vocabulary


def split_line(line, language=None):
    return get_vocabulary().decode(encode_sentences(line, get_vocabulary(), language))


def test_encode_sentences_applies_rules_of_base_language():
    assert split_line("Es gibt Obst bzw. Gemüse. Gut.", "deu_Latn") == ["Es gibt Obst bzw. Gemüse.", "Gut."]


@pytest.mark.parametrize(
    "line",
    [" ".join(generate_words("ru") * 34), "雪" * 999, "a" + " " * 999 + "b", "x\0y\u2028z. Q\n\n▁ 😀! " * 99],
    ids=len,
)
def test_encode_sentences_limits_length_without_losing_text(line):
    assert max(map(len, encode_sentences(line, get_vocabulary(), None))) <= MAX_SENTENCE_TOKENS
    assert "".join("".join(split_line(line)).split()) == "".join(line.split())


def test_encode_sentences_splits_long_sentence_at_clause():
    first, second = "1 2 " * 10 + "3,", "4 5 " * 25 + "6"
    assert split_line(f"{first} {second}") == [first, second]
