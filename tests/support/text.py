"""Random strings that are hard for segmentation and protection."""

import random

FRAGMENTS = [
    *"...!?;:,。！？।\"\"''()[]«»„“”<>&%{}@-_/\\#$",
    *"\0\t\n\r\x85\xa0\u2009\u2028\u202f\u3000\ufeff\uffff\ud800\udfff▁",
    *[" "] * 16, *[". "] * 6, "Tom", "is", "M", "am", "Straße", "слово", "雪", "e\u0301", "\u0301",
    "3", "12", "X7", "100",
    "<b>", "</b>", "<i>", "</i>", "<p>", "<br/>", "<img src='a'>", '<a href="?a=1&b=X7">', "</a>", "<0>",
    "</0>", "<x>",
    "%s", "%d", "%1$s", "{0}", "{}", "{{a}}", "https://a.org/b?c=1", "me@a.org", "😀", "👩‍👩‍👧", "1️⃣",
    "&amp;", "&lt;", "&#0;",
]  # fmt: skip


def generate_strings(count, seed):
    """Return `count` strings of markup, punctuation, words and arbitrary code points."""
    rng = random.Random(seed)

    def choose_fragment():
        return rng.choice(FRAGMENTS) if rng.random() < 0.93 else chr(rng.randrange(rng.choice((0x3000, 0x110000))))

    return ["".join(choose_fragment() for _ in range(rng.randrange(25))) for _ in range(count)]
