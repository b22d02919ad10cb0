import numpy as np
import pytest

from mmnmt.corpus.languages import (
    can_identify_language,
    find_language,
    get_base_language,
    is_identified_as,
    normalize_language_code,
    parse_direction_pattern,
    split_direction,
)
from mmnmt.data.mixture import compute_sampling_probabilities
from mmnmt.errors import UserError

AVAILABLE = ["deu", "en", "pt_BR", "pt_PT", "cmn_Hans", "cmn_Hant", "sr", "sr@latin", "arb_Arab", "arz", "he", "toy1"]


@pytest.mark.parametrize(
    ("code", "equivalents"),
    [
        ("deu", "de deu DE deu_Latn ger de-DE"),
        ("en", "eng eng_Latn en-US"),
        ("pt_BR", "pt-BR pt_br por_BR"),
        ("cmn_Hant", "zh_TW zho_Hant zh-hant"),
        ("cmn_Hans", "zh-CN zho_Hans"),
        ("sr@latin", "sr-Latn srp_Latn SR@Latin"),
        ("sr", "srp srp_Cyrl"),
        ("arb_Arab", "ar ara"),
        ("he", "iw heb_Hebr"),
        ("toy1", "TOY1"),
    ],
)
def test_find_language_matches_equivalent_codes(code, equivalents):
    assert {find_language(requested, AVAILABLE) for requested in equivalents.split()} == {code}


@pytest.mark.parametrize(("requested", "choices"), [("pt", "pt_BR, pt_PT"), ("zh", "cmn_Hans, cmn_Hant")])
def test_find_language_lists_choices_of_ambiguous_code(requested, choices):
    with pytest.raises(UserError, match=f"ambiguous; choose from: {choices}$"):
        find_language(requested, AVAILABLE)


@pytest.mark.parametrize(
    ("requested", "available"),
    [
        ("pt-BR", "pt"),
        ("pt-BR", "pt_PT"),
        ("zho_Hans", "zh_TW"),
        ("zh_TW", "zh"),
        ("sr@latin", "sr"),
        ("de-CH", "de"),
        ("ca@valencia", "ca"),
        ("yue", "zh"),
        ("twi", "aka"),
        ("nn", "nb"),
        ("", "de"),
        ("Klingon!", "de"),
    ],
)
def test_find_language_rejects_other_variety(requested, available):
    assert normalize_language_code(requested) != normalize_language_code(available)
    with pytest.raises(UserError, match=f"unknown language .*choose from: .*{available}"):
        find_language(requested, [available, "en"])


def test_split_direction_with_hyphenated_codes():
    assert split_direction("pt-BR-en", AVAILABLE) == ("pt_BR", "en")
    assert split_direction("de-zh-Hant", AVAILABLE) == ("deu", "cmn_Hant")
    with pytest.raises(UserError, match="unknown language 'xx'"):
        split_direction("pt-BR-xx", AVAILABLE)
    with pytest.raises(UserError, match="SOURCE-TARGET"):
        split_direction("de", AVAILABLE)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("*-*", ("*", "*")), (" *-pt-BR", ("*", "pt_BR")), ("de-* ", ("deu", "*")), ("pt-BR-eng", ("pt_BR", "en"))],
)
def test_parse_direction_pattern_with_wildcards(pattern, expected):
    assert parse_direction_pattern(pattern, AVAILABLE) == expected


def test_get_base_language_prefers_two_letter_code():
    codes = ["cmn_Hans", "zho", "zh_TW", "yue", "jpn", "kor_Hang", "hrv", "toy1"]
    assert list(map(get_base_language, codes)) == ["zh", "zh", "zh", "zh", "ja", "ko", "hr", None]


def test_sampling_probabilities_follow_temperature():
    sizes = np.array([1_000_000, 10_000, 100, 0])
    assert compute_sampling_probabilities(sizes, 5) == pytest.approx([0.642, 0.256, 0.102, 0], abs=1e-3)
    assert compute_sampling_probabilities(sizes, 0.001).tolist() == [1, 0, 0, 0]
    with pytest.raises(UserError, match="above 0"):
        compute_sampling_probabilities(sizes, 0)


GERMAN = "Wir haben gestern den ganzen Tag im Garten gearbeitet."


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        (GERMAN, "de deu DE deu_Latn de-AT"),
        ("我们昨天在花园里工作了一整天。", "zh cmn_Hans zho_Hans zh_CN"),
        ("Jeg vet ikke hva de gjorde i hagen i går, men det så ikke særlig bra ut.", "nb nob no nb_NO"),
        ("ما دیروز تمام روز را در باغ کار کردیم.", "fa pes fas"),
    ],
)
def test_lid_accepts_equivalent_codes(line, codes):
    for code in codes.split():
        assert can_identify_language(code)
        assert is_identified_as(line, code), code
    assert not is_identified_as(line, "nl")


@pytest.mark.parametrize("code", ["tlh_Latn", "arq", "toki_Latn", "de-toy-language"])
def test_lid_does_not_substitute_related_language(code):
    assert not can_identify_language(code)
    assert not is_identified_as(GERMAN, code)


@pytest.mark.parametrize("line", ["", "  ", "...", "12:30"])
def test_lid_rejects_line_without_letters(line):
    assert not any(is_identified_as(line, code) for code in ["ace", "af", "en", "de"])
