import random
import re
from collections import Counter
from xml.etree import ElementTree

import pytest

from mmnmt import UserError
from mmnmt.text.glossary import Glossary
from mmnmt.text.normalization import normalize_text
from mmnmt.text.pipeline import translate_lines
from mmnmt.text.spans import find_spans
from tests.support.text import generate_strings

WORDS = {"red": "rouge", "car": "voiture", "the": "la", "has": "a", "books": "livres", "and": "et", "open": "ouvrez"}


def translate_words(text):
    """Translate word by word, with French order for the adjective."""
    return re.sub(r"\w+", lambda word: WORDS.get(word[0].lower(), word[0]), text.replace("red car", "car red"))


def shuffle_words(text):
    """Drop, repeat and reorder words, and invent markup."""
    rng = random.Random(text)
    words = [*text.split(), "<b>", "</i>", "%s", "\ufffd", "12", "X7", "&", "<"]
    return " ".join(rng.choices(words, k=rng.randrange(2 * len(words))))


MODELS = [translate_words, shuffle_words, lambda text: "", lambda text: "Nein.", lambda text: f"{text} {text}"]


def translate(text, model=translate_words, **options):
    def translate_sentences(sentences):
        return [model(sentence.text.encode().decode()) for sentence in sentences]  # fails on a surrogate

    (output,) = translate_lines([(text, None)], translate_sentences, normalize_text, **options)
    return output


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tom has %s books.", "Tom a %s livres."),
        ("Open https://example.org/the/car and {0}7.", "ouvrez https://example.org/the/car et {0}7."),
        ("Open the <b>red</b> <i>car</i>.", "ouvrez la <i>voiture</i> <b>rouge</b>."),
        (
            "<p>Open <a href='car'>the <b>red</b> car</a> and %s</p>",
            "<p>ouvrez <a href='car'>la voiture <b>rouge</b></a> et %s</p>",
        ),
        ("Open <b>the car. Tom has</b> books.", "ouvrez <b>la voiture. Tom a</b> livres."),
        ("<a id='x'></a>Open <code>the car</code>", "<a id='x'></a>ouvrez <code>the car</code>"),
        ("Tom&#39;s car &amp; <b>&lt;books&gt;</b>", "Tom&#39;s voiture &amp; <b>&lt;livres&gt;</b>"),
        ("    the car\tthe books\n\n- open  ", "    la voiture\tla livres\n\n- ouvrez  "),
        ('"Open it.  Open the car."', '"ouvrez it.  ouvrez la voiture."'),
        ("\ufeffthe cafe\u0301 www.e\u0301.fr", "la café www.e\u0301.fr"),
    ],
)
def test_translate_lines_keeps_spans_and_whitespace_in_position(text, expected):
    assert translate(text) == expected


@pytest.mark.parametrize("text", ["2048", "---", "😀", " {0}: %s ", "<b>12</b>&nbsp;", "https://a.org"])
def test_segments_without_letters_are_copied(text):
    assert translate(text, lambda _: "Invented.") == text
    assert "Invented." in translate(text, lambda _: "Invented.", protect=False)


def test_emoji_after_full_stop_is_copied():
    assert translate("It works. 😀", lambda _: "Es geht.") == "Es geht. 😀"


@pytest.mark.parametrize(
    ("literal_output", "expected"),
    [
        ("{n} für %s", "{n} für %s"),
        ("{n} für %d", "Send %s to {n}"),
        ("{n} {n} für %s", "Send %s to {n}"),
        ("{n} für %s <b>", "Send %s to {n}"),
        ("X7 {n} für %s", "Send %s to {n}"),
    ],
)
def test_placeholders_get_stand_ins_only_if_the_model_does_not_copy_them(literal_output, expected):
    assert translate("Send %s to {n}", lambda text: literal_output if "%s" in text else text) == expected


def test_numbers_are_tried_if_identifiers_are_not_copied():
    assert translate("Go to %s.", lambda text: " ".join([*re.findall(r"\b\d+", text), "dort."])) == "%s dort."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%s has many books.", "%s Tom hat Bücher."),
        ("Tom has %s books.", "Tom hat %s Bücher."),
        ("Tom has %s.", "Tom hat Bücher %s."),
    ],
)
def test_dropped_span_is_inserted_near_its_source_position(text, expected):
    assert translate(text, lambda _: "Tom hat Bücher.") == expected


@pytest.mark.parametrize(("text", "expected"), [("%s of %d", "%s of %d"), ("%1$s of {b}", "{b} of %1$s")])
def test_only_numbered_and_named_placeholders_are_reordered(text, expected):
    assert translate(text, lambda text: " ".join(reversed(text.split()))) == expected


def test_content_that_the_model_drops_is_translated_separately():
    def drop_red(text):
        return translate_words(text.replace("the red ", "the "))

    assert translate("Open the <b>red</b> door", drop_red) == "ouvrez la <b>rouge</b> door"


def test_replacement_character_is_kept_only_if_source_has_one():
    assert [translate(text, lambda _: "a\ufffdb") for text in ("x", "x\ufffd")] == ["ab", "a\ufffdb"]


@pytest.mark.parametrize("model", MODELS)
def test_any_string_keeps_its_spans_with_any_model(model):
    for text in generate_strings(400, "pipeline"):
        output = translate(text, model)
        for span, count in Counter(span.text for span in find_spans(text)).items():
            assert output.count(span) >= count, (text, output)
        assert "\ufffd" not in output or "\ufffd" in text
        translate(text, model, protect=False, glossary=Glossary({"tom": "Thomas"}))


def generate_markup(rng, depth=0):
    parts = []
    for _ in range(rng.randrange(6)):
        name = rng.choice(["b", "i", "span", "emph", "p"])
        if depth < 3 and rng.random() < 0.3:
            parts.append(f"<{name} id='{rng.random()}'>{generate_markup(rng, depth + 1)}</{name}>")
        else:
            parts.append(
                rng.choice(["the red car", "Open it. ", " ", "3", " %s ", "{0}", "<img/>", "😀", "&amp;", "\n"])
            )
    return "".join(parts)


def describe_tree(text):
    root = ElementTree.fromstring(f"<root>{text}</root>")
    edges = Counter((parent.get("id"), child.tag, child.get("id")) for parent in root.iter() for child in parent)
    return {edge for edge in edges if edge[2]}, [text.count(span) for span in ("%s", "{0}", "<img/>", "😀")]


@pytest.mark.parametrize("model", MODELS)
def test_markup_stays_well_formed_with_each_span_once(model):
    rng = random.Random(0)
    for text in (f"<div>{generate_markup(rng)}</div>" for _ in range(300)):
        assert describe_tree(translate(text, model)) == describe_tree(text), text


def test_deep_nesting_needs_no_recursion():
    assert translate("the " + "<b>" * 2000 + "car" + "</b>" * 2000) == "la " + "<b>" * 2000 + "voiture" + "</b>" * 2000


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the red car and the car", "la bolide et la auto"),
        ("Car and CAR", "Auto et AUTO"),
        ("the carpet has IT, not it", "la carpet a EDV, not it"),
        ("car", "auto"),
        ("<a href='car'>the car</a>", "<a href='car'>la auto</a>"),
        ("これは車です", "これはautoです"),
    ],
)
def test_glossary_replaces_longest_whole_terms(text, expected):
    assert (
        translate(text, glossary=Glossary({"car": "auto", "red car": "bolide", "IT": "EDV", "車": "auto"})) == expected
    )


def test_glossary_rejects_empty_term():
    with pytest.raises(UserError, match="non-empty"):
        Glossary({" ": "x"})
