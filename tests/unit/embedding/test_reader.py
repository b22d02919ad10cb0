import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from mmnmt import UserError
from mmnmt.embedding.reader import IntentExample, IntentReader

EXPECTED = [("wake me, please", "alarm"), ('play "Help"', "music")]
TABLES = {
    "plain.csv": 'text,label\n"wake me, please",alarm\n"play ""Help""",music\n',
    "excel.csv": '\ufeffMay;;\r\n\r\nIntent;Utterance;\r\nalarm ;wake me, please;\r\n;;\r\nmusic;"play ""Help"""',
    "tabs.tsv": 'note\tsentence\tcategory\n\twake me, please\talarm\nx\tplay "Help"\tmusic\n',
    "joined.tsv": 'text\tlabel\nwake me, please\talarm\ntext\tlabel\nplay "Help"\tmusic\n',
    "records.jsonl": "\n".join(json.dumps({"utt": text, "intent": label, "slots": []}) for text, label in EXPECTED),
}


def write_file(directory, name, content):
    (directory / name).write_bytes(content.encode())
    return directory / name


def get_text_label_pairs(examples):
    return [(example.text, example.label) for example in examples]


@pytest.mark.parametrize("name", TABLES)
def test_read_labeled_parses_table_variants(tmp_path, name):
    assert get_text_label_pairs(IntentReader().read_labeled([write_file(tmp_path, name, TABLES[name])])) == EXPECTED


def test_read_labeled_parses_parquet_with_integer_labels_and_custom_columns(tmp_path):
    parquet.write_table(pyarrow.table({"said": ["a", "b"], "y": [0, 1], "label": ["", ""]}), tmp_path / "t.parquet")
    assert get_text_label_pairs(IntentReader("Said", "y").read_labeled([tmp_path / "t.parquet"])) == [
        ("a", "0"),
        ("b", "1"),
    ]


def test_aligned_files_use_line_numbers_as_ids_despite_blank_lines(tmp_path):
    (tmp_path / "test.de.gz").write_bytes(gzip.compress(b"\r\nspiel\r\n\r\n"))
    files = [write_file(tmp_path, "test.en", "wake\nplay"), tmp_path / "test.de.gz"]
    assert IntentReader().read_labeled(files, write_file(tmp_path, "test.intent", "alarm\nmusic\n")) == [
        IntentExample("wake", "alarm", "en", "1"),
        IntentExample("play", "music", "en", "2"),
        IntentExample("spiel", "music", "de", "2"),
    ]


def test_languages_and_ids_default_to_file_name_and_row_order(tmp_path):
    mixed = write_file(tmp_path, "all.csv", "id,lang,text\n7,de,a\n7,fr,b\n")
    files = [mixed, write_file(tmp_path, "deu.tsv", "text\nc, d\ne\n"), write_file(tmp_path, "dev.txt", "f\n")]
    assert [
        (example.text, example.language, example.sentence_id) for example in IntentReader().read_unlabeled(files)
    ] == [
        ("a", "de", "7"),
        ("b", "fr", "7"),
        ("c, d", "de", "1"),
        ("e", "de", "2"),
        ("f", str(files[2]), "1"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "reader", "message"),
    [
        (
            "a.csv",
            "text;label\nx;y\n",
            IntentReader(None, "tag"),
            "no column 'tag' for the label, only 'text', 'label'; use",
        ),
        ("a.csv", "Title\nsaid,meant\nx,y\n", IntentReader(), "for the text, only 'said', 'meant'; use --text-column"),
        ("a.jsonl", '{"text": "x", "y": 1}', IntentReader(), "for the label, only 'text', 'y'; use --label-column"),
        ("a.csv", "text,label,intent\nx,1,y\n", IntentReader(), "'label' and 'intent' could each hold the label"),
        ("a.csv", "text,label\nx,y\nz, \n", IntentReader(), "line 3: the label is empty"),
        (
            "a.jsonl",
            '{"text": "x", "label": "y"}\n{"text": "z", "label": null}',
            IntentReader(),
            "line 2: the label is empty",
        ),
        ("a.jsonl", '{"text": "x", "label": ["y", "z"]}', IntentReader(), "each label must be a string"),
        ("a.csv", "text,label\nwake me, please,alarm\n", IntentReader(), "line 2: 3 cells, not 2"),
        ("a.csv", "text,label\n", IntentReader(), "contains no sentences"),
        ("a.csv", "", IntentReader(), "is empty"),
        ("a.en", "x\n", IntentReader(), "has no labels; pass --labels"),
    ],
)
def test_read_labeled_rejects_invalid_table(tmp_path, name, content, reader, message):
    with pytest.raises(UserError, match=message):
        reader.read_labeled([write_file(tmp_path, name, content)])


@pytest.mark.parametrize(
    ("labels", "message"), [("y\n", "has 2 lines but .* has 1"), ("\ny\n", "a.intent, line 1: the label is empty")]
)
def test_read_labeled_rejects_invalid_labels_file(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        IntentReader().read_labeled([write_file(tmp_path, "a.en", "x\nz\n")], write_file(tmp_path, "a.intent", labels))
