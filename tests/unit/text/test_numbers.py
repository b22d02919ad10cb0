import re

import pytest

from mmnmt.text.normalization import normalize_text
from mmnmt.text.numbers import MAX_NUMBER_COUNT, select_numbers_to_protect
from mmnmt.text.pipeline import translate_lines


@pytest.mark.parametrize(
    ("source", "translation"),
    [
        ("It costs 1,250.50 now.", "Es kostet 1.250,50."),
        ("He has 12345 cats.", "Il a 12\u202f345 chats."),
        ("He has 12,345 cats.", "Er hat 12345 Katzen."),
        ("in 1984", "في ١٩٨٤"),
        ("3 million people", "300万人"),
        ("at 3 pm", "um 15:00 Uhr"),
        ("um 15:30 Uhr", "at 3:30 pm"),
        ("in 2001", "ในปี 2544"),
        ("2 cats in the 19th century", "deux chats au XIXe siècle"),
        ("2001年12月1日", "1 December 2001"),
        ("on 2001-12-01", "am 1. Dezember 2001"),
        ("Tom&#39;s cat", "Toms Katze"),
    ],
)
def test_converted_numbers_are_accepted(source, translation):
    assert select_numbers_to_protect(source, translation) == {}


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        ("from 0 to 99", "von 0 bis 999", {"0": "0", "99": "99"}),
        ("months 1-12", "Monate 1-2", {"1-12": "1-12"}),
        ("Press F5.", "Drücken Sie.", {"F5": "F5"}),
        ("25 and 25", "25", {"25": "25"}),
        ("1,250.50 in 1984", "1.250,50 im Jahr", {"1,250.50": "1.250,50", "1984": "1984"}),
        ("3 pm in 1984", "15 Uhr 198", {"1984": "1984"}),
    ],
)
def test_lost_numbers_are_selected_with_the_translated_form_of_the_others(source, translation, expected):
    assert select_numbers_to_protect(source, translation) == expected


def test_segment_over_the_number_limit_is_not_checked():
    assert select_numbers_to_protect("a 99 " * MAX_NUMBER_COUNT, "a") == {"99": "99"}
    assert select_numbers_to_protect("a 99 " * (MAX_NUMBER_COUNT + 1), "a") == {}


def corrupt_years(text):
    return re.sub(r"\d{4}", "199", text).replace("born", "geboren")


@pytest.mark.parametrize(
    ("text", "model", "protect", "expected", "expected_call_count"),
    [
        ("Tom, born 1984.", corrupt_years, True, "Tom, geboren 1984.", 2),
        ("Tom, born 1984.", corrupt_years, False, "Tom, geboren 199.", 1),
        ("Tom, born 84.", corrupt_years, True, "Tom, geboren 84.", 1),
        ("%s, born <b>1984</b> &#38; 2001.", corrupt_years, True, "%s, geboren <b>1984</b> &#38; 2001.", 2),
        ("Tom, born 1984.", lambda _: "Tom, geboren.", True, "Tom, geboren 1984.", 3),
    ],
)
def test_lost_number_is_restored(text, model, protect, expected, expected_call_count):
    calls = []

    def translate_sentences(sentences):
        calls.append(sentences)
        return [model(sentence.text) for sentence in sentences]

    assert translate_lines([(text, None)], translate_sentences, normalize_text, protect) == [expected]
    assert len(calls) == expected_call_count
