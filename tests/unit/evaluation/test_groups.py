from collections import Counter

import pytest

from mmnmt.evaluation.groups import assign_groups, assign_resource_levels, count_pairs_by_language, sort_groups


def build_pair_counts(central, **pair_counts):
    return {direction: count for code, count in pair_counts.items() for direction in [(central, code), (code, central)]}


def test_resource_levels_of_102_languages_match_paper():
    levels = assign_resource_levels(build_pair_counts("en", **{f"x{count}": count for count in range(1, 103)}))
    assert Counter(levels.values()) == {"high": 25, "mid": 52, "low": 25}
    assert [levels[f"x{count}"] for count in (25, 26, 77, 78)] == ["low", "mid", "mid", "high"]


@pytest.mark.parametrize("english", ["en", "eng", "eng_Latn"])
def test_groups_recognize_any_english_code(english):
    pair_counts = build_pair_counts(english, deu=900, fra=500, mlt=10)
    assert assign_groups(pair_counts, [("deu", english), (english, "mlt"), ("deu", "fra")]) == {
        ("deu", english): ["supervised", "high", "into_english", "high_into_english"],
        (english, "mlt"): ["supervised", "low", "from_english", "low_from_english"],
        ("deu", "fra"): ["zero_shot"],
    }


@pytest.mark.parametrize(
    ("pair_counts", "direction", "expected"),
    [
        (build_pair_counts("en", de=5), ("de", "en"), ["supervised", "into_english"]),
        ({("de", "en"): 5}, ("en", "de"), ["zero_shot"]),
        (build_pair_counts("de", fr=5), ("de", "fr"), ["supervised"]),
        (build_pair_counts("en", de=5, fr=5, cs=5), ("en", "cs"), ["supervised", "from_english"]),
        (build_pair_counts("fr", de=9, br=1), ("br", "fr"), ["supervised", "low", "into_fr", "low_into_fr"]),
        ({("de", "fr"): 9, ("es", "pt"): 1, ("de", "cs"): 4}, ("de", "cs"), ["supervised", "mid"]),
    ],
)
def test_groups_without_english_or_resource_levels(pair_counts, direction, expected):
    assert assign_groups(pair_counts, [direction]) == {direction: expected}


def test_languages_with_equal_counts_share_resource_level():
    levels = assign_resource_levels(build_pair_counts("en", de=9, fr=9, cs=1, mt=1))
    assert levels == {"de": "high", "fr": "high", "cs": "low", "mt": "low"}


def test_pair_trained_in_both_directions_counts_once():
    assert count_pairs_by_language({("en", "de"): 7, ("de", "en"): 7, ("fr", "en"): 2}) == {"en": 9, "de": 7, "fr": 2}


def test_groups_sort_in_display_order():
    order = ["supervised", "high", "low", "into_english", "mid_into_english", "from_english", "zero_shot"]
    assert sort_groups(sorted(order)) == order
