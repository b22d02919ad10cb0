"""`Translator` on a run directory written by fairseq-train."""

from mmnmt import Translator
from mmnmt.cli.main import dispatch_command
from tests.support import toy


def test_run_directory_and_export_translate_toy_languages(toy_run, tmp_path):
    dispatch_command(["export", str(toy_run), "--out", str(tmp_path / "export"), "--average", "1"])
    rows = toy.sample_meanings(20, "unseen")
    for translator in (Translator(toy_run, compute_type="float32"), Translator(tmp_path / "export")):
        assert translator.model.history
        for source, target, pivot in [("de", "en", None), ("en", "fr", None), ("de", "fr", "en")]:
            outputs = translator.translate([toy.render_sentence(row, source) for row in rows], target, pivot=pivot)
            assert (
                sum(output == toy.render_sentence(row, target) for output, row in zip(outputs, rows, strict=True)) >= 16
            )
