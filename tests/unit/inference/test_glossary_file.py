import pytest

from mmnmt import UserError
from mmnmt.inference.glossary_file import read_glossary


@pytest.mark.parametrize(
    ("name", "content", "source"),
    [
        ("terms.tsv", "cell\tZelle\nrow, top\tKopfzeile\n", None),
        ("terms.csv", '\ufeffcell,Zelle\r\n"row, top",Kopfzeile\r\n,\r\nopen,\r\n', None),
        ("terms.csv", "Terms;;\n\nTarget;Source;Note\nZelle;cell;x\nKopfzeile ; row, top;\n", "en"),
        ("terms.csv", "German;English\nZelle;cell\nKopfzeile;row, top\n", None),
        ("terms.tsv", "fr\ten\tde\ncellule\tcell\tZelle\n\trow, top\tKopfzeile\n", "eng"),
        ("terms.de-en.tsv", "Zelle\tcell\nKopfzeile\trow, top\n", None),
    ],
)
def test_read_glossary_selects_columns(tmp_path, name, content, source):
    (tmp_path / name).write_bytes(content.encode())
    assert read_glossary(tmp_path / name, source, "de").terms == {"cell": "Zelle", "row, top": "Kopfzeile"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cell,Zelle\ncell,Feld\n", "translates 'cell' as 'Zelle' and as 'Feld'"),
        ("en,fr\ncell,cellule\n", "has the columns en, fr"),
        ("en,fr,de\ncell,cellule,Zelle\n", "--from"),
        ("cell\nrange\n", "cannot determine the columns"),
        ("en,de\n", "has no row"),
    ],
)
def test_read_glossary_rejects_ambiguous_file(tmp_path, content, message):
    (tmp_path / "terms.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        read_glossary(tmp_path / "terms.csv", None, "de")
