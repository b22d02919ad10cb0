import base64
import re

import lxml.etree
import lxml.html
import pytest

from mmnmt.evaluation.evaluate import evaluate_model
from mmnmt.evaluation.figures import plot_zero_shot
from mmnmt.evaluation.report import SampleText
from mmnmt.evaluation.tables import format_scores
from mmnmt.reporting.figures import use_report_style
from tests.unit.evaluation.fake_translator import SENTENCES, FakeTranslator, write_test_set

MARKUP = '<img src="x"> </dd> & {{ 1 + 1 }} $x$'
JAPANESE = [
    "昨日は一日中庭で働きました。",
    "兄は自転車を買いたがっています。",
    "子供たちはもう寝ています。",
    "鍵がどこか知りません。",
]


def parse_report(directory):
    return lxml.html.fromstring((directory / "report.html").read_bytes())


def extract_svg_text(data_uri):
    svg = lxml.etree.fromstring(base64.b64decode(data_uri.removeprefix("data:image/svg+xml;base64,")))
    return [text.text for text in svg.iter("{*}text")]


def extract_figure_text(page):
    return {image.getparent().get("id"): extract_svg_text(image.get("src")) for image in page.iter("img")}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Evaluate a bilingual model that generates markup, and a multilingual one with a pivot, baseline and history."""
    directory = tmp_path_factory.mktemp("report")
    tests = [write_test_set(directory / "tests", SENTENCES)]
    evaluate_model(FakeTranslator(lambda *_: MARKUP, {"de": 900}), tests, directory / "bilingual")
    translator = FakeTranslator(pair_counts={"de": 900, "fr": 100, "tlh": 10})
    translator.model.history = [
        {"update": 1, "tokens": 1000, "loss": 5.0, "groups": {"high": {"loss": 4.0}}},
        {"update": 2, "tokens": 2000, "loss": 4.0, "chrf": 20.0, "groups": {"high": {"loss": 3.0, "chrf": 30.0}}},
    ]
    evaluate_model(
        translator, tests, directory / "multilingual", pivot="en", baseline_directory=directory / "bilingual"
    )
    return directory


def test_report_contains_every_figure(directory):
    figures = extract_figure_text(parse_report(directory / "multilingual"))
    assert list(figures) == ["quality", "gain", "zero-shot", "mixture", "curves"]
    assert {"Into English", "From English", "de", "fr", "tlh"} <= set(figures["quality"])
    assert "de" in figures["gain"] and "fr" not in figures["gain"]
    assert figures["zero-shot"].count("100.0") == 6 and "chrF, direct minus pivot" in figures["zero-shot"]
    assert {"de", "fr", "tlh"} <= set(figures["mixture"])
    assert "Validation chrF" in figures["curves"] and "Validation BLEU" not in figures["curves"]


def test_report_omits_unmeasured_sections(directory):
    page = parse_report(directory / "bilingual")
    assert list(extract_figure_text(page)) == ["quality"]
    assert not re.search(r"\b(pivot|baseline|gain)", " ".join(page.xpath("//header//text() | //section//text()")))
    assert "en-tlh" in page.find(".//footer").text_content()


def test_direction_table_lists_every_direction(directory):
    rows = parse_report(directory / "multilingual").xpath("//section[@id='directions']//tbody/tr")
    assert len(rows) == 12
    assert {row[0].text.split("-")[1] for row in rows if "not measured" in row.text_content()} == {"tlh"}


def test_report_escapes_translations(directory):
    assert set(parse_report(directory / "bilingual").xpath("//dd[@class='model']/text()")) == {MARKUP}


def test_report_is_self_contained(directory):
    links = [link for _, _, link, _ in parse_report(directory / "multilingual").iterlinks()]
    assert links and all(link.startswith(("data:", "#")) for link in links)


def test_large_heat_map_has_color_bar_instead_of_cell_values():
    entry = {"groups": ["zero_shot"], "chrf": 12.3, "off_target": None}
    directions = [entry | {"source": f"x{a}", "target": f"x{b}"} for a in range(20) for b in range(a)]
    with use_report_style():
        labels = extract_svg_text(plot_zero_shot(directions).data_uri)
    assert "x19" in labels and "12.3" not in labels and "20" in labels


@pytest.mark.parametrize(
    ("line", "expected"), [("Tom ذهب إلى المدرسة.", "rtl"), ("שלום", "rtl"), ("سلام means peace.", "ltr"), ("", "ltr")]
)
def test_writing_direction_follows_majority_of_letters(line, expected):
    assert SampleText("model", line, "ar").writing_direction == expected


def test_japanese_bleu_without_mecab_is_reported_as_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr("mmnmt.evaluation.metrics.find_spec", lambda name: None)
    monkeypatch.setitem(SENTENCES, "ja", JAPANESE)
    tests = [write_test_set(tmp_path / "tests", ["en", "de", "ja"])]
    translator = FakeTranslator(pair_counts={"de": 900, "ja": 100})
    evaluate_model(translator, tests, tmp_path / "baseline", directions="en-*")
    scores = evaluate_model(
        translator, tests, tmp_path / "out", directions="en-*", baseline_directory=tmp_path / "baseline"
    )

    japanese, group = scores["directions"]["en-ja"], scores["groups"]["supervised"]
    assert (japanese["bleu"], japanese["chrf"]) == (None, 100)
    assert "bleu" not in japanese["signatures"]
    assert "mecab-python3" in japanese["unavailable"]["bleu"]
    assert scores["directions"]["en-de"]["bleu"] == pytest.approx(100)
    assert (group["bleu"], group["pooled"]["bleu"], group["chrf"]) == (None, None, 100)
    assert "BLEU into ja is unavailable" in format_scores(scores)
    assert "BLEU into ja is unavailable" in (tmp_path / "out/report.html").read_text("utf-8")
