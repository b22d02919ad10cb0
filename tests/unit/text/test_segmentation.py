import pytest

from mmnmt.text.segmentation import join_segments, join_sentences, split_segments
from mmnmt.text.spans import find_spans
from tests.support.text import generate_strings


def split_text(text, language=None):
    return [text[start:end] for start, end in split_segments(text, language, find_spans(text))]


@pytest.mark.parametrize(
    ("text", "language", "expected"),
    [
        (" \t ", None, []),
        *[
            (f"Take vitamin C{s}. It helps.", "en", [f"Take vitamin C{s}.", "It helps."])
            for s in "\xa0\u202f\u2009\u3000"
        ],
        *[("Tom is 42. I have a dog.", code, ["Tom is 42.", "I have a dog."]) for code in (None, "en")],
        ("I am 42. I have a dog.", None, ["I am 42.", "I have a dog."]),
        *[
            (f"{a}I came. I saw. Did I win? I left.{b}", None, ["I came.", "I saw.", "Did I win?", "I left."])
            for a, b in ('""', "()", "“”")
        ],
        ('"Yes." "No."', None, ['"Yes."', '"No."']),
        ("Mr. Lee paid $3.50. Why?  See a.org/b?c=1", None, ["Mr. Lee paid $3.50.", "Why?", "See a.org/b?c=1"]),
        ("Er ist 42. Sie nicht.", "de", ["Er ist 42.", "Sie nicht."]),
        ("Am 3. Oktober kam er. Gut.", None, ["Am 3. Oktober kam er.", "Gut."]),
        ("晴れです。雨です！", "ru", ["晴れです。", "雨です！"]),
        ("<p>It works.</p><p> Yes </p>", None, ["It works.", "Yes"]),
        ("<b>It works.</b> <i>Yes</i>", None, ["<b>It works.</b>", "<i>Yes</i>"]),
        ("<name>Tom</name><city>Rome</city>", None, ["<name>Tom", "Rome</city>"]),
        ("🎉 It works. 😀 Yes.😀", None, ["It works.", "Yes."]),
        ("  a\tb\r\n\nc", None, ["a", "b", "c"]),
    ],
)
def test_split_segments_splits_at_sentence_boundaries(text, language, expected):
    assert split_text(text, language) == expected


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Open https://example.org/search?Q=tea now.", None),
        ("It uses ASP.NET and Yahoo!Mail.", None),
        *[(text, code) for text in ("M. Roy est ici.", "Voici M. Roy.") for code in (None, "fr")],
        *[("Heute ist ihr 100. Geburtstag.", code) for code in (None, "de")],
        ("Es gibt Obst bzw. Gemüse.", "de"),
        ("Это т. е. пример.", "ru"),
        ('"Why?" he asked.', "en"),
        ('Der "?" Knopf hilft.', "de"),
        ("သူ၏ အိမ်၊ ကား။", "my"),
        ("1. Open the file.", "en"),
        ('<a title="One. Two">Go</a>', "en"),
    ],
)
def test_split_segments_keeps_one_sentence_whole(text, language):
    assert split_text(text, language) == [text]


@pytest.mark.parametrize("language", [None, "de", "ru", "ja", "el"])
def test_segments_and_separators_rebuild_any_string(language, capfd):
    for text in generate_strings(1000, language or ""):
        spans = find_spans(text)
        segments = split_segments(text, language, spans)
        offsets = [offset for segment in segments for offset in segment]
        assert offsets == sorted(offsets) and all(start < end for start, end in segments)
        assert not any(span.start < offset < span.end for span in spans for offset in offsets)
        assert join_segments(text, segments, [text[start:end] for start, end in segments]) == text
    assert capfd.readouterr().err == ""  # where a panic in sentencex would be printed


@pytest.mark.parametrize(
    ("text", "translations", "expected"),
    [("Sun. Rain.", ["晴れ。", "雨。"], "晴れ。雨。"), ("晴れ。雨。", ["Sun.", "Rain."], "Sun. Rain.")],
)
def test_join_segments_spaces_sentences_by_target_script(text, translations, expected):
    assert join_segments(text, split_segments(text), translations) == expected


@pytest.mark.parametrize(
    ("sentences", "expected"),
    [
        ([], ""),
        (["A.", "", " B. "], "A. B."),
        (["晴れ。", "雨。"], "晴れ。雨。"),
        (["a\r\nb\u2028c\td\x85\n"], "a b c d"),
    ],
)
def test_join_sentences_returns_single_line(sentences, expected):
    assert join_sentences(sentences) == expected
