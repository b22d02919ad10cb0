import pytest

from mmnmt.text.casing import is_all_caps, truecase_text, uppercase_text

PIECES = ["the", "The", "Tom", "PDF", "ılık"]


def encode_words(words):
    return [[PIECES.index(word)] if word in PIECES else [9] * len(word) for word in words]


@pytest.mark.parametrize(
    ("text", "expected"), [("SAVE IT!", True), ("SUM(A1; B1)", False), ("SAVE it NOW", False), ("PDF と XML", False)]
)
def test_is_all_caps_requires_two_words(text, expected):
    assert is_all_caps(text) == expected


def test_truecase_text_selects_known_forms_and_keeps_identifiers():
    assert truecase_text("GIVE TOM THE PDF X7, MAX_SIZE.", "en", encode_words) == "Give Tom the PDF X7, MAX_SIZE."


def test_turkish_keeps_dotted_and_dotless_i():
    assert truecase_text("BİR ILIK", "tr", encode_words) == "Bir ılık"
    assert uppercase_text("Bir ılık", "tr") == "BİR ILIK"
