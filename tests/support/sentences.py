"""Synthetic text for the corpus, vocabulary and preprocessing tests."""

import random

EDGE_CASE_STRINGS = [
    "  two  spaces, before and after  ",
    " ",
    "a typed \u2581 mark, \u2581\u2581twice and at the end\u2581",
    "\u2581",
    "</s> <s> <unk> <pad> __de__ __en__",
    "<0x41> is not A",
    "tab\tlone\rreturn\x00nul\x0cfeed\x85next\u2028line\u2029end",
    "\ufb01 \u2460 \uff21 e\u0301 \u00e9 \u00a0 \u200b \ufeff \ufffd \u2047",
    "👩‍💻 https://example.org/a?b=1&c=%20 3.14",
    "日本語 ქართული አማርኛ 𐌲𐌿𐍄𐌹𐍃𐌺",
]
LETTERS = {"de": "aeiouäbdfghknrstß", "en": "aeioubcdhlmnrstwy", "fr": "aeiouécdjlmnpqrsv", "ru": "аеиоубвгдклмнрст"}


def generate_sentences(language, count, seed=0, lexicon_size=200):
    """Return `count` random sentences. For one `seed`, they are word-for-word translations across languages."""
    lexicon_rng = random.Random(language)
    lexicon = [
        "".join(lexicon_rng.choices(LETTERS[language], k=lexicon_rng.randint(3, 8))) for _ in range(lexicon_size)
    ]
    rng = random.Random(seed)
    return [" ".join(rng.choices(lexicon, k=rng.randint(3, 9))) + "." for _ in range(count)]


def generate_random_text(rng, forbidden="\n"):
    """Return random Unicode characters mixed with fragments of `EDGE_CASE_STRINGS`, without those in `forbidden`."""
    parts = [
        rng.choice(EDGE_CASE_STRINGS)[rng.randrange(5) :][: rng.randrange(9)]
        if rng.random() < 0.6
        else chr(rng.choice([rng.randrange(0x250), rng.randrange(0xD800), rng.randrange(0xE000, 0x110000)]))
        for _ in range(rng.randrange(8))
    ]
    return "".join(character for character in "".join(parts) if character not in forbidden)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(line + "\n" for line in lines).encode())
    return path


def write_pairs(directory, split, languages, pairs):
    for side, language in enumerate(languages):
        write_lines(directory / f"{split}.{'-'.join(languages)}.{language}", [pair[side] for pair in pairs])


def generate_pairs(first, second, count, seed=0):
    return list(zip(generate_sentences(first, count, seed), generate_sentences(second, count, seed), strict=True))
