import re
from dataclasses import replace

import numpy as np
import pytest

from mmnmt.data.augmentation import MAX_CASED_LENGTH, MAX_INSERTED_TERMS, AugmentationConfig, Augmenter
from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.vocab.shortlists import select_shortlists
from mmnmt.vocab.training import train_model
from mmnmt.vocab.vocabulary import Vocabulary

TEXTS = {
    "en": "Open the file in LibreOffice, then press F5. The street is big. Tom has 25 books",
    "de": "Öffne die Datei, die Straße ist groß",
    "ru": "Откройте файл, затем нажмите. Иван читает книги",
    "tr": "bir dosya için",
    "zh": "在中打开文件第页",
    "ka": "გახსენით ფაილი",
}
UPPERCASE, TITLECASE, COPY = AugmentationConfig(1, 0, 0), AugmentationConfig(0, 1, 0), AugmentationConfig(0, 0, 1)
ALL = AugmentationConfig(0.3, 0.2, 0.5)


@pytest.fixture(scope="module")
def vocabulary():
    """A vocabulary whose shortlists have only each language's own pieces, and the common ones."""
    word_counts = {word: 20.0 for text in TEXTS.values() for word in text.split()}
    full = Vocabulary(train_model(word_counts, list(TEXTS), 520, False, "bpe", 1.0), {})
    counts = {code: np.bincount(full.encode([text])[0], minlength=len(full)) for code, text in TEXTS.items()}
    return Vocabulary(full.model, select_shortlists(full, counts, np.zeros((2, len(full)), int), 1000))


def encode_pairs(vocabulary, pairs, direction):
    """Return the examples of the text `pairs`, and their source languages."""
    codes = direction.split("-")
    sides = zip(zip(*pairs, strict=True), codes, strict=True)
    sources, targets = (RaggedTokens.from_sequences(vocabulary.encode(lines, code)) for lines, code in sides)
    source_languages, languages = (np.full(len(pairs), vocabulary.languages.index(code)) for code in codes)
    return Examples(sources, targets, languages), source_languages


def decode_pairs(vocabulary, examples):
    return list(zip(*(vocabulary.decode(side.tolist()) for side in (examples.sources, examples.targets)), strict=True))


def augment_pairs(vocabulary, config, pairs, direction, seed=0):
    examples, source_languages = encode_pairs(vocabulary, pairs, direction)
    is_eligible, rng = np.ones(len(pairs), bool), np.random.default_rng(seed)
    return Augmenter(vocabulary, config).augment_examples(examples, source_languages, is_eligible, rng)


@pytest.mark.parametrize(
    ("config", "direction", "pair", "expected"),
    [
        (UPPERCASE, "en-ru", ("Open  the file 25.", "Откройте файл 25."), ("OPEN  THE FILE 25.", "ОТКРОЙТЕ ФАЙЛ 25.")),
        (UPPERCASE, "de-tr", ("die Straße", "için"), ("DIE STRASSE", "İÇİN")),
        (UPPERCASE, "en-zh", ("Open LibreOffice", "打开LibreOffice"), ("OPEN LIBREOFFICE", "打开LIBREOFFICE")),
        (UPPERCASE, "en-ka", ("the file", "ფაილი"), ("THE FILE", "ფაილი")),
        (TITLECASE, "en-ru", ("it's in LibreOffice", "файл книги"), ("It's In LibreOffice", "Файл Книги")),
        (TITLECASE, "tr-ka", ("bir için", "ფაილი"), ("Bir İçin", "ფაილი")),
    ],
)
def test_case_augmentation_gives_the_tokens_of_the_cased_text(vocabulary, config, direction, pair, expected):
    augmented = augment_pairs(vocabulary, config, [pair], direction)
    examples, _ = encode_pairs(vocabulary, [expected], direction)
    assert decode_pairs(vocabulary, augmented) == [expected]
    assert augmented.sources.tolist() == examples.sources.tolist()
    assert augmented.targets.tolist() == examples.targets.tolist()


@pytest.mark.parametrize(
    ("config", "direction", "pair"),
    [
        (UPPERCASE, "zh-en", ("在Tom中打开文件文件，第页在中打开文件第页", "open the file")),
        (UPPERCASE, "ka-en", ("ფაილი", "file")),
        (UPPERCASE, "en-de", ("F5", "die Datei")),
        (UPPERCASE, "en-ru", ("the file", "файл " * (MAX_CASED_LENGTH // 4))),
        (TITLECASE, "en-ru", ("Open File", "Откройте файл")),
    ],
)
def test_case_augmentation_skips_caseless_unchanged_and_long_pairs(vocabulary, config, direction, pair):
    assert decode_pairs(vocabulary, augment_pairs(vocabulary, config, [pair], direction)) == [pair]


@pytest.mark.parametrize(
    ("direction", "pair", "pattern"),
    [
        (
            "en-ru",
            ("25 books in LibreOffice (F5) 1 77", "F5, LibreOffice: 1 книги (25) 78"),
            r"(\d\d) books in ([A-Z]\w+) \(([A-Z]\w+)\) 1 77\n\3, \2: 1 книги \(\1\) 78",
        ),
        ("en-zh", ("Tom 3.250 250", "第250页3,250 Tom"), r"Tom (\d)\.(\d{3}) \2\n第\2页\1,\2 Tom"),
    ],
)
def test_copy_augmentation_replaces_shared_terms_consistently(vocabulary, direction, pair, pattern):
    pairs = decode_pairs(vocabulary, augment_pairs(vocabulary, COPY, [pair] * 50, direction))
    matches = [re.fullmatch(pattern, "\n".join(pair)) for pair in pairs]
    assert all(matches), pairs
    assert all(len(set(values)) > 5 for values in zip(*(match.groups() for match in matches), strict=True))


def test_copy_augmentation_inserts_the_same_terms_between_words(vocabulary):
    pair = ("the street is big", "читает книги")
    pairs = decode_pairs(vocabulary, augment_pairs(vocabulary, COPY, [pair] * 400, "en-ru"))
    inserted, positions = [], set()
    for lines in pairs:
        words = [line.split(" ") for line in lines]
        terms = [[word for word in side if re.fullmatch(r"[0-9]+|[A-Z][A-Z0-9]\w*", word)] for side in words]
        assert terms[0] == terms[1]
        assert tuple(" ".join(word for word in side if word not in terms[0]) for side in words) == pair
        inserted.append(terms[0])
        positions.add(words[0].index(terms[0][0]))
    assert set(map(len, inserted)) == set(range(1, MAX_INSERTED_TERMS + 1))
    assert {terms[0].isdigit() for terms in inserted} == {True, False}
    assert positions == set(range(5))


@pytest.mark.parametrize("pair", [("", ""), ("", "файл"), (" ", "\u2581 😀"), ("%s {0}", "{0}\t%s")])
def test_augmentation_accepts_empty_and_letterless_sentences(vocabulary, pair):
    for source, target in decode_pairs(vocabulary, augment_pairs(vocabulary, ALL, [pair] * 100, "en-ru")):
        assert re.findall("[1-9]+", source) == re.findall("[1-9]+", target)
        assert "\ufffd" not in source + target


def test_augmentation_keeps_the_token_count_the_shortlist_and_the_probabilities(vocabulary):
    pairs = [("Open the file", "Откройте файл")] * 3000
    augmented = augment_pairs(vocabulary, ALL, pairs, "en-ru")
    nominal_count = encode_pairs(vocabulary, pairs, "en-ru")[0].target_token_count
    assert abs(augmented.target_token_count - nominal_count) <= (augmented.targets.lengths.max() + 1) / 2
    assert np.isin(augmented.targets.ids, vocabulary.get_shortlist("ru")).all()
    sources = vocabulary.decode(augmented.sources.tolist())
    fractions = np.mean([("FILE" in line, "File" in line, line.count(" ") > 2) for line in sources], axis=0)
    np.testing.assert_allclose(fractions, [0.3, 0.2, 0.5], atol=0.05)


def test_augmentation_keeps_ineligible_examples_and_updates_spans(vocabulary):
    pairs = [("Open the file", "Откройте файл"), ("Tom has books", "читает книги")] * 20
    examples, source_languages = encode_pairs(vocabulary, pairs, "en-ru")
    is_eligible = np.arange(40) % 2 == 0
    spans = np.stack([~is_eligible, np.where(is_eligible, examples.targets.lengths + 1, 1)], 1)
    augmented = Augmenter(vocabulary, UPPERCASE).augment_examples(
        replace(examples, spans=spans), source_languages, is_eligible, np.random.default_rng(0)
    )
    is_unchanged = np.array([pair == pairs[1] for pair in decode_pairs(vocabulary, augmented)])
    assert augmented.spans[is_unchanged].tolist() == [[1, 1]] * 20
    assert {tuple(span) for span in augmented.spans[~is_unchanged].tolist()} == {
        (0, len(vocabulary.encode(["ОТКРОЙТЕ ФАЙЛ"], "ru")[0]) + 1)
    }


def test_augmentation_depends_only_on_the_generator(vocabulary):
    examples, source_languages = encode_pairs(vocabulary, [(TEXTS["en"], TEXTS["ru"]), ("F5 in", "F5")] * 30, "en-ru")
    augmenter, is_eligible = Augmenter(vocabulary, ALL), np.ones(60, bool)
    first, other, repeated = (
        decode_pairs(
            vocabulary, augmenter.augment_examples(examples, source_languages, is_eligible, np.random.default_rng(seed))
        )
        for seed in (1, 2, 1)
    )
    assert first == repeated != other


@pytest.mark.parametrize(
    ("language", "text"),
    [("ru", "LibreOffice Straße"), ("en", "Иван читает"), ("ru", "".join(map(chr, range(ord("А"), ord("Я") + 1))))],
)
def test_shortlist_can_write_other_scripts_and_all_capitals(vocabulary, language, text):
    shortlist = vocabulary.get_shortlist(language)
    (ids,) = vocabulary.encode([text], language)
    assert np.isin(ids, shortlist).all()
    assert vocabulary.decode([ids]) == [text]
    assert len(shortlist) < len(vocabulary) - 50
