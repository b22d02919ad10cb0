"""Monolingual text and image lists, from corpus files to the batch sampler."""

import gzip
import json
from collections import Counter

import numpy as np
import pytest

from mmnmt.cli.main import dispatch_command
from mmnmt.data.mixture import Mixture
from mmnmt.data.objectives import Objective, parse_objectives
from mmnmt.data.preparation import chunks
from mmnmt.data.prepare import Options, prepare
from mmnmt.data.sampler import BatchSampler, MonolingualConfig
from mmnmt.data.sizing import UpdateSize
from mmnmt.data.summary import iter_stored_text
from mmnmt.errors import UserError
from tests.support.sentences import generate_pairs, write_lines, write_pairs

PAIRS = list(dict(generate_pairs("de", "en", 200)).items())
GERMAN, RUSSIAN = (sorted({line for line, _ in generate_pairs(code, "en", 300, seed=5)}) for code in ("de", "ru"))
NAMES = [f"photo {row // 2}.jpg" if row % 5 else "" for row in range(len(GERMAN))]


@pytest.fixture
def corpus(tmp_path):
    write_pairs(tmp_path / "corpus", "train", ("de", "en"), PAIRS)
    write_lines(tmp_path / "corpus" / "train.de-en.images", [f"{row}.png" for row in range(len(PAIRS))])
    write_lines(tmp_path / "text" / "news.de", GERMAN)
    write_lines(tmp_path / "text" / "news.de.images", NAMES)
    write_lines(tmp_path / "text" / "news.ru", RUSSIAN)
    return tmp_path


def prepare_dataset(directory, corpora=("corpus",), texts=("text",), output_name="out", **options):
    config = Options(**{"vocab_size": 600, "workers": 1, "valid_size": 0, **options})
    return prepare(
        [directory / entry for entry in corpora],
        directory / output_name,
        config,
        [directory / entry for entry in texts],
    )


def read_rows(dataset, split, name):
    return sorted(map(tuple, iter_stored_text(dataset, split, name)))


def test_image_names_stay_aligned_through_chunks_filters_and_validation_split(corpus, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_PAIRS", 100)
    write_lines(corpus / "text" / "more.de", ["", GERMAN[1], GERMAN[1], "lang " * 300, GERMAN[1]])
    write_lines(corpus / "text" / "more.images", ["a.jpg", NAMES[1], "another.jpg", "b.jpg", "another.jpg"])
    dataset = prepare_dataset(corpus, valid_size=10)

    def read_train_and_valid(name):
        assert read_rows(dataset, "valid", name)
        return sorted(read_rows(dataset, "train", name) + read_rows(dataset, "valid", name))

    assert read_train_and_valid("deu") == sorted([*zip(GERMAN, NAMES, strict=True), (GERMAN[1], "another.jpg")])
    assert read_train_and_valid("ru") == [(line,) for line in RUSSIAN]
    assert read_train_and_valid("en-de") == sorted(
        (english, german, f"{row}.png") for row, (german, english) in enumerate(PAIRS)
    )
    assert dataset.get_split("train").monolingual_directions[0].pair.drop_counts == {
        "duplicate": 2,
        "empty": 1,
        "split_off": 10,
        "too_long": 1,
    }


def test_monolingual_text_accepts_gzip_bom_crlf_and_explicit_language(corpus):
    clean = prepare_dataset(corpus, (), ["text/news.de"])
    (corpus / "crawl.txt.gz").write_bytes(gzip.compress("\r\n".join(GERMAN).encode("utf-8-sig")))
    (corpus / "crawl.images").write_bytes("".join(f"{name} \r\n" for name in NAMES).encode("utf-8-sig"))
    converted = prepare([], corpus / "saved", Options(vocab_size=600, valid_size=0), [f"de={corpus / 'crawl.txt.gz'}"])
    assert converted.get_split("train").pairs == clean.get_split("train").pairs


def test_monolingual_files_are_not_paired_and_exclude_test_sentences(corpus):
    write_pairs(corpus, "test", ("de", "ru"), [(GERMAN[3], RUSSIAN[3])])
    dataset = prepare_dataset(corpus, ["."], output_name="../" + corpus.name + ".out")
    assert [pair.languages for pair in dataset.get_split("train").pairs] == [("de",), ("de", "en"), ("ru",)]
    assert read_rows(dataset, "train", "ru") == [(line,) for line in RUSSIAN if line != RUSSIAN[3]]


def test_shuffling_one_language_changes_neither_the_other_nor_the_vocabulary(corpus):
    first = prepare_dataset(corpus, ())
    write_lines(corpus / "text" / "news.ru", np.random.default_rng(0).permutation(RUSSIAN))
    second = prepare_dataset(corpus, (), output_name="shuffled")
    assert first.vocabulary.checksum == second.vocabulary.checksum
    assert first.get_split("train").pairs[0] == second.get_split("train").pairs[0]
    assert (
        read_rows(first, "train", "ru") == read_rows(second, "train", "ru") and not first.get_split("train").directions
    )


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({"text/news.de.images": NAMES[1:]}, {}, rf"has {len(NAMES)} lines but .*images has {len(NAMES) - 1}"),
        ({"text/news.ru.images": ["x.jpg"]}, {"corpora": ["text"], "texts": []}, "different images.*--monolingual"),
        ({"crawl.txt": GERMAN}, {"texts": ["crawl.txt"]}, "write de=FILE"),
        ({"de.tsv": GERMAN}, {"texts": ["de.tsv"]}, "plain file"),
        ({}, {"corpora": [], "texts": []}, "nothing to prepare"),
    ],
)
def test_prepare_rejects_invalid_monolingual_input(corpus, files, arguments, message):
    for name, lines in files.items():
        write_lines(corpus / name, lines)
    with pytest.raises(UserError, match=message):
        prepare_dataset(corpus, **arguments)
    assert not (corpus / "out").exists()


def test_prepare_and_inspect_commands_report_monolingual_text(corpus, capsys):
    dispatch_command(
        ["prepare", "--monolingual", str(corpus / "text"), "--out", str(corpus / "out"), "--valid-size", "0"]
    )
    assert f"{len(GERMAN) + len(RUSSIAN)} monolingual sentences in 2 languages" in capsys.readouterr().out
    dispatch_command(["inspect", str(corpus / "out"), "--json"])
    statistics = json.loads(capsys.readouterr().out)["monolingual"]
    assert (statistics["de"]["with_images"], statistics["ru"]["with_images"]) == (sum(map(bool, NAMES)), 0)
    dispatch_command(["inspect", str(corpus / "out")])
    assert "with images" in capsys.readouterr().out


def test_sampler_draws_each_objective_from_its_text_in_proportion(corpus):
    dataset = prepare_dataset(corpus)
    split, vocabulary, fractions = (
        dataset.get_split("train"),
        dataset.vocabulary,
        parse_objectives("pairs=4,mass=3,captions,backtranslation=2"),
    )
    texts = MonolingualConfig(
        split.monolingual_directions, Mixture(np.ones(2)), fractions, {0: np.array([1]), 2: np.array([0, 1])}
    )
    sampler = BatchSampler(
        split, split.directions, vocabulary.languages, Mixture(np.ones(2)), UpdateSize(1024, 2, 8), 1, None, texts
    )
    stored = {
        (line, line, name)
        for language in ("de", "ru")
        for line, name, *_ in ([*row, ""] for row in read_rows(dataset, "train", language))
    }
    pairs = {*read_rows(dataset, "train", "de-en"), *read_rows(dataset, "train", "en-de")}
    state, tokens, combinations, names = sampler.initial_state, Counter(), set(), [*split.image_names, ""]
    for _ in range(100):
        batches, state = sampler.sample_update(state)
        for batch in batches:
            examples = sampler.read_examples(batch)
            images = [names[index] for index in sampler.get_image_indices(batch)]
            sides = map(vocabulary.decode, (examples.sources.tolist(), examples.targets.tolist()))
            for objective, length, *row in zip(batch.objectives, examples.targets.lengths, *sides, images, strict=True):
                assert tuple(row) in (pairs if objective == Objective.pairs else stored)
                tokens[objective] += length + 1
            combinations.update(
                zip(
                    batch.objectives.tolist(),
                    examples.languages.tolist(),
                    batch.synthetic_languages.tolist(),
                    strict=True,
                )
            )
    np.testing.assert_allclose([tokens[entry] / tokens.total() for entry in Objective], fractions, atol=0.02)
    assert {combination[1:] for combination in combinations if combination[0] == Objective.captions} == {
        (0, -1)
    }  # only German has images
    assert {combination[1:] for combination in combinations if combination[0] == Objective.backtranslation} == {
        (0, 1),
        (2, 0),
        (2, 1),
    }
