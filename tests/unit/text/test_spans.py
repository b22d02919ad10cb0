import pytest

from mmnmt.text.spans import SPAN_PATTERN, find_spans
from tests.support.text import generate_strings

URLS = ["https://example.org/search?Q=tea&x=%20", "www.a.org/b_(c)", "mailto:me@a.org", "first.last+x@mail.a.org"]
PRINTF = ["%s", "%d", "%5.2f", "%1$s", "%(name)s", "%lu", "%%", "%1", "%PRODUCTNAME", "%@", "$(ARG1)"]
BRACES = ["{}", "{0}", "{name}", "{0:.2f}", "{{ user.name }}", "${HOME}", "%{count}"]
EMOJI = ["😀", "👩‍👩‍👧", "👍🏽", "🇩🇪", "❤️", "1️⃣"]
MARKUP = ["<br/>", '<a href="a>b" hidden>', "</xliff:g>", "<!-- a. B -->", "<code>a = b</code>", "<name>"]


@pytest.mark.parametrize("span", [*URLS, *PRINTF, *BRACES, *EMOJI, *MARKUP])
@pytest.mark.parametrize("template", ["See §.", "(§), yes", "请看§。"])
def test_find_spans_finds_exact_span(template, span):
    assert [found.text for found in find_spans(template.replace("§", span))] == [span]


@pytest.mark.parametrize(
    "text", ["50% of it", "100%ig", "%50 oran", "a < b > c", "<file name>", "© 1 ™", "{a b}", "$5"]
)
def test_find_spans_ignores_ordinary_text(text):
    assert find_spans(text) == []


def test_trigger_characters_cover_all_spans():
    for text in generate_strings(2000, "trigger"):
        assert find_spans(text) or all(match["attributes"] for match in SPAN_PATTERN.finditer(text))
