import json
import random
from collections import Counter
from itertools import combinations

import pytest

from mmnmt.cli.main import dispatch_command
from mmnmt.data.preparation import chunks, deduplication, tokenization
from mmnmt.data.prepare import Options, prepare
from mmnmt.data.summary import iter_stored_text
from mmnmt.errors import UserError
from mmnmt.storage.resources import get_resource_directory
from mmnmt.text.normalization import normalize_text
from tests.support.sentences import (
    EDGE_CASE_STRINGS,
    generate_pairs,
    generate_random_text,
    generate_sentences,
    write_lines,
    write_pairs,
)

GERMAN = generate_pairs("de", "en", 300)
ALL_FILTERS = ("empty", "identical", "ratio", "leaked", "duplicate")


@pytest.fixture
def corpus(tmp_path):
    write_pairs(tmp_path / "corpus", "train", ("de", "en"), GERMAN)
    write_pairs(tmp_path / "corpus", "valid", ("de", "en"), generate_pairs("de", "en", 10, seed=1))
    return tmp_path / "corpus"


def prepare_dataset(corpus, name="out", **options):
    return prepare([corpus], corpus.parent / name, Options(**{"vocab_size": 600, "workers": 1, **options}))


def read_text_pairs(dataset, split, direction):
    return list(map(tuple, iter_stored_text(dataset, split, direction)))


def read_files(dataset):
    return {path.name: path.read_bytes() for path in dataset.directory.iterdir()}


@pytest.mark.parametrize("seed", range(3))
def test_stored_ids_equal_vocabulary_encode(corpus, monkeypatch, seed):
    monkeypatch.setattr(chunks, "CHUNK_PAIRS", 100)
    monkeypatch.setattr(tokenization, "MAX_CACHE_BYTES", 10_000)
    rng = random.Random(seed)
    noise = [(generate_random_text(rng, "\n\r"), generate_random_text(rng, "\n\r")) for _ in range(300)]
    expected = {
        "train": generate_pairs("ru", "en", 300) + noise[:50],
        "valid": noise,
        "test": [(a, a) for a in EDGE_CASE_STRINGS],
    }
    for split, pairs in expected.items():
        write_pairs(corpus, split, ("ru", "en"), pairs)
    dataset = prepare_dataset(corpus, keep=ALL_FILTERS, vocab_size=900)
    assert len(dataset.vocabulary) == 900
    for name, raw_pairs in expected.items():
        pairs = [tuple(map(normalize_text, pair)) for pair in raw_pairs]
        split = dataset.get_split(name)
        (direction,) = (direction for direction in split.directions if direction.name == "ru-en")
        stored = [(source.tolist(), target.tolist()) for source, target in split.iter_sentences(direction)]
        sides = [
            dataset.vocabulary.encode(lines, code)
            for lines, code in zip(zip(*pairs, strict=True), ("ru", "en"), strict=True)
        ]
        order = sorted if name == "train" else list
        assert order(stored) == order(zip(*sides, strict=True))
        assert order(read_text_pairs(dataset, name, "ru-en")) == order(pairs)
        assert sum(bucket.token_counts[direction.source_side] for bucket in direction.pair.buckets) == sum(
            map(len, sides[0])
        )
        assert direction.pair.character_counts[direction.source_side] == sum(len(pair[0]) for pair in pairs)


def test_prepare_normalizes_before_deduplication_and_records_it(corpus):
    write_pairs(corpus, "train", ("de", "en"), [*GERMAN, ("Käse ²", "cheese"), ("\ufeffKa\u0308se ²", "cheese")])
    dataset = prepare_dataset(corpus)
    assert [pair for pair in read_text_pairs(dataset, "train", "de-en") if "cheese" in pair] == [("Käse ²", "cheese")]
    assert dataset.vocabulary.normalization == "nfc"


def test_dump_has_two_columns_if_text_has_tabs(corpus, capsys):
    write_pairs(corpus, "test", ("de", "en"), [("a\tb", "c")])
    dispatch_command(["inspect", str(prepare_dataset(corpus).directory), "--dump", "test", "de-en"])
    assert capsys.readouterr().out == "a b\tc\n"


def test_output_is_independent_of_workers_chunk_size_and_corpus_order(corpus, tmp_path, monkeypatch):
    write_pairs(tmp_path / "more", "train", ("fr", "en"), generate_pairs("fr", "en", 400) * 2)
    write_pairs(tmp_path / "more", "train", ("en", "de"), generate_pairs("en", "de", 400))
    options = {"vocab_size": 600, "vocab_sentences": 500}
    first = prepare([corpus, tmp_path / "more"], tmp_path / "first", Options(workers=1, **options))
    monkeypatch.setattr(chunks, "CHUNK_PAIRS", 100)
    monkeypatch.setattr(deduplication, "PARTITION_PAIRS", 100)
    second = prepare([tmp_path / "more", corpus], tmp_path / "second", Options(workers=3, **options))
    assert read_files(first) == read_files(second)
    assert sorted(read_files(first)) == [
        "data.json",
        "sentencepiece.model",
        "train.tokens",
        "valid.tokens",
        "vocabulary.json",
    ]
    assert [pair.drop_counts["duplicate"] for pair in second.get_split("train").pairs] == [300, 400]


FILTERED_PAIRS = {
    "empty": [("", "nothing"), ("nichts", " \t")],
    "identical": [("Same.", "Same.")],
    "ratio": [("Ja.", "yes " * 20)],
    "leaked": [("geheim", "secret"), ("drei", "three")],
    "duplicate": [GERMAN[0], GERMAN[0], GERMAN[7]],
}


@pytest.mark.parametrize("disabled_filter", [None, *FILTERED_PAIRS])
def test_filter_counts_drops_and_can_be_disabled(corpus, disabled_filter):
    filtered_pairs = [pair for pairs in FILTERED_PAIRS.values() for pair in pairs]
    valid_pairs = [
        ("geheim", "hidden"),
        (GERMAN[0][0], GERMAN[1][1]),
        ("No", "Ganz sicher nicht.."),
    ]
    valid_pairs.append(("调暗灯", "please turn down the brightness of the lights"))
    write_pairs(corpus, "news", ("en", "de"), [pair[::-1] for pair in filtered_pairs + valid_pairs])
    tests = [("secret", "geheim"), ("", "x"), ("a", "a"), ("a", "a"), ("b", "long " * 300)]
    write_pairs(corpus, "test", ("en", "de"), tests)
    write_pairs(corpus, "dev", ("de", "fr"), [("drei", "trois")])
    write_pairs(corpus, "dev", ("en", "fr"), [("three", "trois")])
    dataset = prepare_dataset(corpus, keep=(disabled_filter,) if disabled_filter else ())
    assert dataset.get_split("train").pairs[0].drop_counts == {
        name: len(FILTERED_PAIRS[name]) for name in FILTERED_PAIRS if name != disabled_filter
    }
    assert Counter(read_text_pairs(dataset, "train", "de-en")) == Counter(
        GERMAN + valid_pairs + FILTERED_PAIRS.get(disabled_filter, [])
    )
    assert read_text_pairs(dataset, "test", "en-de") == tests


def test_check_language_drops_wrong_language(tmp_path):
    valid_pairs = [
        ("Ich habe heute leider keine Zeit für dich.", "Unfortunately I have no time for you today."),
        ("1", "2"),
    ]
    french = ("Je n'ai malheureusement pas le temps aujourd'hui.", "I do not have the time today.")
    write_pairs(tmp_path / "corpus", "train", ("de", "en"), [*valid_pairs, french])
    dataset = prepare_dataset(tmp_path / "corpus", vocab_size=None, check_language=True)
    assert sorted(read_text_pairs(dataset, "train", "de-en")) == sorted(valid_pairs)
    assert dataset.get_split("train").pairs[0].drop_counts == {"wrong_language": 1}


def test_max_length_is_exact(corpus):
    pairs = [("7" * (pieces - 1), "8" * 20) for pieces in (49, 50, 51)]  # a space mark, and a piece for each digit
    write_pairs(corpus, "long", ("de", "en"), pairs)
    write_pairs(corpus, "dev", ("de", "en"), [(b, a) for a, b in pairs])
    dataset = prepare_dataset(corpus, max_length=50, keep=("leaked",))
    assert set(pairs) - set(read_text_pairs(dataset, "train", "de-en")) == {pairs[2]}
    for split in ("train", "valid"):
        (pair,) = dataset.get_split(split).pairs
        assert pair.drop_counts == {"too_long": 1} and pair.buckets[-1].padded_length == 50


def test_validation_split_does_not_leak_across_languages(tmp_path):
    languages = ["de", "en", "fr", "ru"]
    for code in languages:
        write_lines(tmp_path / "corpus" / f"train.{code}", generate_sentences(code, 400))
    dataset = prepare_dataset(tmp_path / "corpus", valid_size=15)
    names = ["-".join(pair) for pair in combinations(languages, 2)]
    train, valid = ([read_text_pairs(dataset, split, name) for name in names] for split in ("train", "valid"))
    assert list(map(len, valid)) == [15] * 6 and list(map(len, train)) == [385] * 6
    train_lines, valid_lines = (
        {line for pairs in split for pair in pairs for line in pair} for split in (train, valid)
    )
    assert train_lines.isdisjoint(valid_lines)
    assert "valid" not in prepare_dataset(tmp_path / "corpus", "none", valid_size=0).splits


def test_equivalent_codes_merge_and_varieties_stay_separate(corpus, caplog):
    write_pairs(corpus, "news", ("eng_Latn", "DEU"), generate_pairs("en", "de", 50, seed=2))
    for seed, code in enumerate(("pt", "pt-BR", "zh_TW"), 3):
        write_pairs(corpus, "train", (code, "en"), generate_pairs("fr", "en", 50, seed))
    write_pairs(corpus, "test", ("zho_Hant", "deu"), [("一", "eins")])
    write_pairs(corpus, "test", ("ru", "en"), [("один", "one")])
    dataset = prepare_dataset(corpus)
    assert dataset.vocabulary.languages == ("de", "en", "pt", "pt-BR", "zh_TW")
    assert len(read_text_pairs(dataset, "train", "de-en")) == 350
    assert [pair.languages for pair in dataset.get_split("test").pairs] == [("de", "zh_TW")]
    assert "without training data: ru" in caplog.text
    assert prepare_dataset(corpus, "some", pairs="pt_br-en,deu-*").vocabulary.languages == ("de", "en", "pt-BR")


def test_vocab_temperature_gives_low_resource_language_more_pieces(corpus):
    write_pairs(corpus, "news", ("de", "en"), generate_pairs("de", "en", 3000, seed=2))
    write_pairs(corpus, "train", ("ru", "en"), generate_pairs("ru", "en", 100, seed=3))
    for budget in (10**6, 600):  # reweighting only, and subsampling
        datasets = [
            prepare_dataset(corpus, f"{budget}-{t}", vocab_temperature=t, vocab_sentences=budget) for t in (1, 100)
        ]
        natural, uniform = (sum("а" <= piece[-1] <= "я" for piece in dataset.vocabulary.pieces) for dataset in datasets)
        assert uniform > 2 * natural


def test_copied_name_is_in_every_shortlist(corpus):
    write_pairs(
        corpus, "names", ("de", "en"), [(f"Zyx {de}", f"Zyx {en}") for de, en in generate_pairs("de", "en", 200, 2)]
    )
    write_pairs(corpus, "train", ("ru", "fr"), generate_pairs("ru", "fr", 300, seed=3))
    vocabulary = prepare_dataset(corpus, vocab_size=1500).vocabulary
    assert len(vocabulary.encode(["Zyx"], "ru")[0]) == 1
    assert len(vocabulary.encode([GERMAN[0][0]], "ru")[0]) > 2 * len(vocabulary.encode([GERMAN[0][0]], "de")[0])


def test_spm_option_adds_tags_of_new_languages(corpus):
    first = prepare_dataset(corpus)
    write_pairs(corpus, "train", ("ru", "en"), generate_pairs("ru", "en", 50, seed=2))
    second = prepare_dataset(corpus, "second", spm=first.directory / "sentencepiece.model", valid_size=0)
    assert set(second.vocabulary.pieces) - set(first.vocabulary.pieces) == {"__ru__"}
    assert sorted(read_text_pairs(second, "train", "ru-en")) == sorted(generate_pairs("ru", "en", 50, seed=2))


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.de": ["x"] * 3, "a.en": ["y"] * 2}, {}, "has 3 lines but"),
        ({}, {"vocab_size": 64000}, r"set --vocab-size to \d+ or less"),
        ({}, {"max_length": 1}, "raise --max-length"),
        ({}, {"pairs": "de-fr"}, "unknown language 'fr'"),
        ({"train.de-en.de": ["x"], "train.de-en.en": ["x"]}, {}, r"all were dropped \(identical 1\)"),
        ({"train.de-en.de": [], "train.de-en.en": []}, {}, "the training files are empty"),
        ({"a.de-deu.de": ["x"], "a.de-deu.deu": ["y"]}, {}, "both sides of"),
    ],
)
def test_prepare_rejects_invalid_input_and_cleans_up(corpus, files, options, message):
    for name, lines in files.items():
        write_lines(corpus / name, lines)
    with pytest.raises(UserError, match=message):
        prepare_dataset(corpus, **options)
    assert list(corpus.parent.iterdir()) == [corpus]


def test_prepare_does_not_overwrite_existing_output(corpus):
    before = read_files(dataset := prepare_dataset(corpus))
    with pytest.raises(UserError, match="exists"):
        prepare_dataset(corpus, vocab_size=500)
    assert read_files(dataset) == before


def test_prepare_reads_recipes_and_rejects_invalid_ones(corpus, capsys):
    recipe = write_lines(corpus.parent / "mine.yaml", ["vocab-size: 500", "keep: [empty, ratio]", "max-length: 12"])
    dispatch_command(
        ["prepare", str(corpus), "--out", str(corpus.parent / "a"), "--recipe", str(recipe), "--vocab-size=550"]
    )
    output = capsys.readouterr().out
    assert "550 pieces" in output and "dropped: too_long" in output
    for bundled_recipe in get_resource_directory("spm").glob("*.yaml"):
        output_directory = corpus.parent / bundled_recipe.stem
        dispatch_command(
            [
                "prepare",
                str(corpus),
                "--out",
                str(output_directory),
                "--recipe",
                bundled_recipe.stem,
                "--vocab-size=500",
            ]
        )
        assert f"{bundled_recipe.stem}: 2 languages" in capsys.readouterr().out
    for line, message in [
        ("vocab-sise: 5", "unknown flags --vocab-sise"),
        ("vocab-size: many", "invalid"),
        ("", "name: value"),
    ]:
        with pytest.raises(UserError, match=message):
            dispatch_command(["prepare", str(corpus), "--out", "unused", "--recipe", str(write_lines(recipe, [line]))])


def test_inspect_reports_statistics_and_dumps_text(corpus, capsys):
    russian = generate_pairs("ru", "en", 75, seed=2)
    write_pairs(corpus, "train", ("ru", "en"), russian + russian[:1])
    dataset = prepare_dataset(corpus, valid_size=0)

    def run_inspect(*flags):
        dispatch_command(["inspect", str(dataset.directory), *flags])
        return capsys.readouterr().out

    statistics = json.loads(run_inspect("--json", "--sampling-temperature", "2", "--directions", "*-eng"))
    rows = {name: (row["pairs"], row["share"], row["passes"]) for name, row in statistics["directions"].items()}
    assert rows == {"de-en": pytest.approx((300, 2 / 3, 5 / 6)), "ru-en": pytest.approx((75, 1 / 3, 5 / 3))}
    lines = [pair[0] for pair in russian]
    expected = sum(map(len, dataset.vocabulary.encode(lines, "ru"))) / sum(map(len, lines))
    assert statistics["languages"]["ru"]["tokens_per_character"] == pytest.approx(expected)
    table = run_inspect("--sampling-temperature", "1")
    assert next(line for line in table.splitlines() if line.startswith("ru-en")).split()[3:] == [
        *("10.00%", "1.00", "0", "0", "duplicate", "1")
    ]
    assert sorted(run_inspect("--dump", "train", "EN-rus").splitlines()) == sorted(f"{en}\t{ru}" for ru, en in russian)
    with pytest.raises(UserError, match="no train data for de-ru; its language pairs: de-en, en-ru"):
        run_inspect("--dump", "train", "de-ru")


@pytest.mark.parametrize(
    "corrupt_text",
    [lambda text: text[: len(text) // 2], lambda text: "", lambda text: text.replace('"offset"', '"start"')],
    ids=["truncated", "empty", "missing-key"],
)
def test_inspect_reports_corrupt_manifest_in_one_line(corpus, corrupt_text):
    manifest = prepare_dataset(corpus).directory / "data.json"
    manifest.write_text(corrupt_text(manifest.read_text()))
    with pytest.raises(UserError, match=r"data\.json is corrupt \(.*\); copy the data or prepare it again$"):
        dispatch_command(["inspect", str(manifest.parent)])
