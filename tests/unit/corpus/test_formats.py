import csv
import gzip
import io
import json
import random
import struct

import numpy as np
import pyarrow as pa
import pytest
from babel.messages import Catalog
from babel.messages.mofile import write_mo
from pyarrow import parquet

from mmnmt.corpus.discovery import find_bitexts
from mmnmt.errors import UserError
from tests.support.sentences import generate_random_text, write_lines

PAIRS = [("Ja, gern.", "Yes, please."), ('Sag "Größe".', 'Say "size".')]
TSV = 'Ja, gern.\tYes, please.\nSag "Größe".\tSay "size".\n'
CSV = '"Ja, gern.","Yes, please."\n"Sag ""Größe"".","Say ""size""."\n'
SEMICOLONS = 'Ja, gern.;Yes, please.\n"Sag ""Größe"".";"Say ""size""."\n'
PO = 'msgid ""\nmsgstr "Language: de\\n"\n\nmsgid "Yes, please."\nmsgstr "Ja, "\n"gern."\n\n'
PO += 'msgid "Say \\"size\\"."\nmsgid_plural "Say more."\nmsgstr[0] "Sag \\"Größe\\"."\nmsgstr[1] "Sag mehr."\n\n'
PO += '#, fuzzy\nmsgid "Unsure"\nmsgstr "Unsicher"\n\nmsgid "Open"\nmsgstr ""\n\n#~ msgid "Old"\n#~ msgstr "Alt"\n'


def read_german_english(path):
    (bitext,) = find_bitexts([path])
    assert sorted(bitext.languages) == ["de", "en"]
    return [pair if bitext.languages[0] == "de" else pair[::-1] for pair in bitext.read_pairs()]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.de-en.tsv", TSV),
        ("news_de_en.tsv.gz", "A title\n\n" + TSV),
        ("de-en/train.tsv", "source\ttarget\n" + TSV),
        ("train.en-de.tsv", "German\tEnglish\n" + TSV),
        ("my-app.tsv", "de\ten\n" + TSV),
        ("a.TSV", "\ufeffDE \tEn\r\n" + TSV.replace("\n", "\t\r\n")),
        ("a.de-en.tsv", CSV.replace('","', '"\t"')),
        ("a.tsv", "de\ten\n" + SEMICOLONS.replace(";", "\t")),
        ("a.tsv", "de\ten\n" + TSV.replace("\n", "\nde\ten\n", 1)),
        ("a.csv", "de,en\n" + CSV),
        ("a.csv", "de, en\n" + CSV.replace('","', '", "')),
        ("a.de-en.csv", CSV),
        ("a.csv", "sep=;\nOur sentences;\n;\nde;en\n;\n" + SEMICOLONS + ";\n"),
        ("a.de-en.csv", SEMICOLONS),
        ("a.csv", 'id,en,url,de\n1,"Yes,\nplease.",x,"Ja, gern."\n2,Say "size".,y,Sag "Größe".\n'),
        ("a.jsonl", format_json_lines({"id": "7", "translation": {"en": en, "de": de}} for de, en in PAIRS) + "\n"),
        ("a.json.gz", format_json_lines({"id": 7, "de": de, "en": en.replace(" ", "\n")} for de, en in PAIRS)),
        ("a.de-en.jsonl", format_json_lines({"src": de, "tgt": en} for de, en in PAIRS)),
        ("messages.po", PO),
        ("de/LC_MESSAGES/a.po", PO.replace("Language: de", "Language: fr").replace("\n", "\r\n")),
        ("de.po", PO.replace("Language: de", "Project-Id-Version: 1")),
    ],
)
def test_text_formats_give_the_same_pairs(tmp_path, name, text):
    assert read_german_english(write_text(tmp_path / name, text)) == PAIRS


def test_table_does_not_treat_short_words_as_header(tmp_path):
    path = write_text(tmp_path / "a.de-en.tsv", 'Ja\tYes\nSo\tSo\n"Hallo."\t"Hello," I said.\n')
    assert read_german_english(path) == [("Ja", "Yes"), ("So", "So"), ('"Hallo."', '"Hello," I said.')]


def test_table_reads_id_column_of_text_as_indonesian(tmp_path):
    (bitext,) = find_bitexts([write_text(tmp_path / "a.csv", "id,en\nSelamat pagi.,Good morning.\n")])
    assert bitext.languages == ("id", "en")


def test_json_lines_with_several_language_pairs(tmp_path):
    records = [{"de": "eins", "en": "one"}, {"fr": "deux", "en": "two"}, {"de": None, "en": "three"}]
    bitexts = find_bitexts([write_text(tmp_path / "a.jsonl", format_json_lines(records))])
    assert {bitext.languages: list(bitext.read_pairs()) for bitext in bitexts} == {
        ("de", "en"): [("eins", "one"), ("", "three")],
        ("en", "fr"): [("two", "deux")],
    }


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", TSV, "no header row"),
        ("a.de-en.tsv", "0.9\tJa.\tYes.\n", "cannot determine the columns"),
        ("a.tsv", "de\ten\nJa.\tYes.\nNein\tdanke.\tNo.\n", "line 3: 3 cells, not 2"),
        ("a.tsv", 'de\ten\n"Ja,\ngern."\tYes.\n', "line 2: a cell seems to span lines"),
        ("a.csv", "de,en\nJa, gern.,Yes.\n", "line 2: 3 cells, not 2"),
        ("a.csv", 'de,en\nJa.,Yes.\n"Nein.,No.\nGut.,Good.\n', "line 3: not valid CSV"),
        ("a.csv", "de,en,de\n", "same language"),
        ("a.jsonl", '{"de": "a", "en": "b"}\n{"de": "a", "en"\n', "line 2: not JSON"),
        ("a.jsonl", '{"de": "a", "en": ["b"]}\n', "record 1: .* is not text"),
        ("a.jsonl", '{"de": "a", "en": "\\ud83d"}\n', "line 1: .* unpaired surrogate"),
        pytest.param(
            "a.jsonl", '{"de": "a", "en": "b"}\n' * 1000 + '{"fr": "a", "en": "b"}\n', "line 1001: fr-en", id="late"
        ),
        ("a.json", '{\n"de": "a"}', "not JSON Lines"),
        ("a.parquet", "PAR1 and no more", "truncated, corrupt or not parquet"),
        ("de.po", "not a catalogue\n", "not a valid gettext catalog"),
        ("de.mo", "not a catalogue\n", "corrupt or not a gettext catalog"),
    ],
)
def test_format_errors_name_file_and_line(tmp_path, name, text, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_german_english(write_text(tmp_path / name, text))


def write_csv(path, pairs):
    text = io.StringIO()
    csv.writer(text).writerows([("de", "en"), *pairs])
    write_text(path, text.getvalue())


def write_parquet(path, pairs):
    parquet.write_table(pa.Table.from_pylist([{"translation": {"de": de, "en": en}} for de, en in pairs]), path)


WRITERS = {
    "csv": write_csv,
    "parquet": write_parquet,
    "jsonl": lambda path, pairs: write_text(path, format_json_lines({"de": de, "en": en} for de, en in pairs)),
    "tsv": lambda path, pairs: write_lines(path, ["de\ten", *map("\t".join, pairs)]),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("suffix", WRITERS)
def test_formats_round_trip_random_text(tmp_path, suffix, seed):
    rng, forbidden = random.Random(seed), "\n\t" if suffix == "tsv" else "\n"
    pairs = [
        (f"<{generate_random_text(rng, forbidden)}>", f"({generate_random_text(rng, forbidden)})") for _ in range(200)
    ]
    WRITERS[suffix](tmp_path / f"a.{suffix}", pairs)
    assert read_german_english(tmp_path / f"a.{suffix}") == pairs


def test_compiled_catalog_gives_the_same_pairs(tmp_path):
    catalog = Catalog("de")
    for german, english in PAIRS:
        catalog.add(english, german, context="a menu")
    with (tmp_path / "messages.mo").open("wb") as file:
        write_mo(file, catalog)
    assert sorted(read_german_english(tmp_path)) == PAIRS


def write_data_bin(directory, sides, symbols):
    """Write the files of fairseq-preprocess with --dataset-impl mmap."""
    for language, lines in sides.items():
        write_lines(directory / f"dict.{language}.txt", [f"{symbol} 1" for symbol in symbols])
        rows = [[symbols.index(piece) + 4 if piece in symbols else 3 for piece in line.split()] + [2] for line in lines]
        sizes = np.array(list(map(len, rows)), "<i4")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, len(rows))
        pointers = (2 * (np.cumsum(sizes) - sizes)).astype("<i8")
        (directory / f"train.de-en.{language}.idx").write_bytes(header + sizes.tobytes() + pointers.tobytes())
        (directory / f"train.de-en.{language}.bin").write_bytes(np.concatenate(rows).astype("<u2").tobytes())


def test_data_bin_skips_unk_and_rejects_truncation(tmp_path, caplog):
    sides = {"de": ["▁f <0xC3> <0xBC> r ▁uns", "▁lost", "▁uns"], "en": ["▁fo r ▁us", "▁us", "▁us"]}
    write_data_bin(tmp_path, sides, ["▁f", "<0xC3>", "<0xBC>", "r", "▁uns", "▁fo", "▁us"])
    assert read_german_english(tmp_path) == [("für uns", "for us"), ("uns", "us")]
    assert [record.getMessage().partition(": ")[2] for record in caplog.records] == [
        "1 pairs contain <unk> and were skipped"
    ]
    (tmp_path / "train.de-en.en.bin").write_bytes(b"\4\0")
    with pytest.raises(UserError, match=r"train\.de-en\.en\.bin is truncated"):
        read_german_english(tmp_path)


def test_data_bin_rejects_non_sentencepiece_dictionary(tmp_path):
    write_data_bin(tmp_path, {"de": ["un@@ s"], "en": ["us"]}, ["un@@", "s", "us"])
    with pytest.raises(UserError, match="contains no SentencePiece pieces"):
        read_german_english(tmp_path)
