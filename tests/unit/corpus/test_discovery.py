import gzip

import pytest

from mmnmt.corpus.discovery import find_bitexts
from mmnmt.errors import UserError
from tests.support.sentences import write_lines


def read_corpus(*paths):
    return [(bitext.split, bitext.languages, list(bitext.read_pairs())) for bitext in find_bitexts(paths)]


@pytest.mark.parametrize(
    ("first", "second", "split", "languages"),
    [
        ("train.de-en.de", "train.de-en.en", "train", ("de", "en")),
        ("dev.en-de.en", "dev.en-de.de", "valid", ("en", "de")),
        ("supervised/de-en/opus.de-en-dev.de", "supervised/de-en/opus.de-en-dev.en", "valid", ("de", "en")),
        ("Europarl.de-en.de", "Europarl.de-en.en", "train", ("de", "en")),
        ("newstest2014.de", "newstest2014.en", "test", ("de", "en")),
        ("deu_Latn.devtest", "eng_Latn.devtest", "test", ("deu_Latn", "eng_Latn")),
        ("dev/deu_Latn.txt", "dev/eng_Latn.txt", "valid", ("deu_Latn", "eng_Latn")),
        ("test/news.de", "test/news.en", "test", ("de", "en")),
        ("train.pt-BR-en.pt-BR", "train.pt-BR-en.en", "train", ("pt-BR", "en")),
        ("train.en-sr@latin.en", "train.en-sr@latin.sr@latin", "train", ("en", "sr@latin")),
        ("TEST.DE-EN.DE", "Test.de-en.en", "test", ("DE", "en")),
        ("valid.de-en.de.txt", "valid.de-en.en.txt", "valid", ("de", "en")),
        ("train_de.txt", "train_en.txt", "train", ("de", "en")),
        ("eng-deu/train.src", "eng-deu/train.trg", "train", ("eng", "deu")),
        ("train.toy1-toy2.toy1", "train.toy1-toy2.toy2", "train", ("toy1", "toy2")),
    ],
)
def test_find_bitexts_parses_file_names(tmp_path, first, second, split, languages):
    write_lines(tmp_path / first, ["one"])
    write_lines(tmp_path / second, ["other"])
    assert read_corpus(tmp_path) == [(split, languages, [("one", "other")])]


def test_find_bitexts_pairs_multi_way_files_and_reports_others(tmp_path, caplog):
    for suffix in ("de", "en", "zh_TW", "intent", "ids"):
        write_lines(tmp_path / f"train.{suffix}", [suffix])
    write_lines(tmp_path / "test.fr", ["alone"])
    write_lines(tmp_path / "scores.tsv", ["name\tvalue"])
    assert [pairs for _, _, pairs in read_corpus(tmp_path)] == [[("de", "en")], [("de", "zh_TW")], [("en", "zh_TW")]]
    assert all(name in caplog.text for name in ("train.intent", "train.ids", "test.fr", "scores.tsv"))


def test_find_bitexts_accepts_files_prefixes_and_repeated_paths(tmp_path):
    german = tmp_path / "train.de-en.de.gz"
    german.write_bytes(gzip.compress(b"eins\n"))
    english = write_lines(tmp_path / "train.de-en.en", ["one"])
    (tmp_path / "loop").symlink_to(tmp_path)
    expected = [("train", ("de", "en"), [("eins", "one")])]
    assert (
        read_corpus(english, german)
        == read_corpus(tmp_path / "train.de-en")
        == read_corpus(tmp_path, tmp_path, german)
        == expected
    )


@pytest.mark.parametrize(
    ("files", "argument", "message"),
    [
        ({"a.de": 3, "a.en": 2}, "", r"a\.de has 3 lines but .*a\.en has 2"),
        ({"a.de": 2, "a.en": 5}, "", r"a\.de has 2 lines but .*a\.en has 5"),
        ({"train.de-en.de": 1, "a.de": 1, "a.en": 1}, "", r"train\.de-en\.de has no aligned file ending in \.en"),
        ({"a.de": 1, "a.de.txt": 1, "a.en": 1}, "", "the same side"),
        ({"notes.md": 1}, "", "no corpus in"),
        ({"notes.md": 1}, "notes.md", r"cannot read .*notes\.md"),
        ({}, "absent", "absent does not exist"),
    ],
)
def test_find_bitexts_rejects_invalid_input(tmp_path, files, argument, message):
    for name, count in files.items():
        write_lines(tmp_path / name, ["text"] * count)
    with pytest.raises(UserError, match=message):
        read_corpus(tmp_path / argument)
