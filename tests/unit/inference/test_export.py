import json

import ctranslate2
import numpy as np
import pytest
import torch
from sentencepiece import SentencePieceProcessor

from mmnmt import Translator, UserError
from mmnmt.checkpoint.serialization import append_history
from mmnmt.checkpoint.stored import open_model
from mmnmt.cli.main import dispatch_command
from mmnmt.vocab.vocabulary import BOS, EOS, PAD, UNK
from tests.support.checkpoints import build_record, corrupt_tensor
from tests.support.models import (
    build_constant_transformer,
    build_random_transformer,
    generate_sentences,
    get_vocabulary,
    save_checkpoint,
)


def run_export(*arguments):
    dispatch_command(["export", *map(str, arguments)])


@pytest.fixture
def run(tmp_path):
    updates = {"checkpoint_best.pt": 1, "checkpoint_1_9.pt": 9, "checkpoint_1_10.pt": 10, "checkpoint2.pt": 11}
    for name, update in (updates | {"checkpoint_last.pt": 11}).items():
        save_checkpoint(tmp_path / "run" / name, build_random_transformer(seed=update), update)
    append_history(tmp_path / "run", build_record(1))
    return tmp_path / "run"


def test_export_has_no_pickle_and_translates_like_its_run_after_a_move(run, tmp_path):
    run_export(run, "--out", tmp_path / "export")
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    assert {path.suffix for path in moved.iterdir()} == {".json", ".jsonl", ".model", ".safetensors"}
    assert len({path.stat().st_mode for path in moved.iterdir()}) == 1
    original, exported = Translator(run), Translator(moved)
    assert (exported.model.history, exported.model.directions) == ([build_record(1)], original.model.directions)
    assert exported.translate(generate_sentences("en", 5), "de") == original.translate(
        generate_sentences("en", 5), "de"
    )


def test_average_uses_each_of_the_newest_updates_once(run, tmp_path):
    run_export(run, "--out", tmp_path / "export", "--average", 2)
    first, second = (build_random_transformer(seed=seed).state_dict() for seed in (10, 11))
    expected = {name: (first[name] + second[name]) / 2 for name in first}
    torch.testing.assert_close(open_model(tmp_path / "export").load_weights(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--average", 4], "only 3 checkpoints"),
        (["--average", 0], "at least 1, got 0"),
        (["--ctranslate2", "de,fr"], "target language 'fr' is not supported"),
        (["--quantization", "int8"], "needs --ctranslate2"),
    ],
)
def test_export_rejects_invalid_options_without_output(run, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        run_export(run, "--out", tmp_path / "export", *options)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_average_rejects_different_models(run, tmp_path):
    save_checkpoint(run / "checkpoint_1_10.pt", build_random_transformer(encoder_layers=1), 10)
    with pytest.raises(UserError, match="different models"):
        run_export(run, "--out", tmp_path / "export", "--average", 2)


@pytest.mark.parametrize(("name", "options"), [("checkpoint_best.pt", []), ("checkpoint_1_10.pt", ["--average", 2])])
def test_export_rejects_a_checkpoint_that_fails_its_crc(run, tmp_path, name, options):
    checkpoint, moment = torch.load(run / name), torch.rand(99)
    torch.save(checkpoint | {"last_optimizer_state": {"mean": moment}}, run / name)
    corrupt_tensor(run / name, moment)
    with pytest.raises(UserError, match=f"{name} is corrupt.*CRC"):
        run_export(run, "--out", tmp_path / "export", *options)


def test_export_keeps_an_existing_directory(run):
    with pytest.raises(UserError, match="exists already"):
        run_export(run, "--out", run)


def translate_plain(directory, text):
    """Translate with CTranslate2 alone, as docs/translating.md shows."""
    pieces = SentencePieceProcessor(str(directory / "sentencepiece.model")).encode(text, out_type=str)
    options = json.loads((directory / "options.json").read_text())
    return ctranslate2.Translator(str(directory)).translate_batch([pieces], **options)[0].hypotheses[0]


def test_ctranslate2_export_gives_the_same_output_without_mmnmt(run, tmp_path):
    run_export(run, "--out", tmp_path / "plain", "--ctranslate2", "DEU,ru")
    options = json.loads((tmp_path / "plain/de/options.json").read_text())
    assert (options["beam_size"], options["max_decoding_length"]) == (4, 1024)
    (text,) = generate_sentences("en", 1)
    for language in ("de", "ru"):
        (token_ids,) = Translator(run).backend.generate(get_vocabulary().encode([text]), language, 4, np.array([1024]))
        expected = [get_vocabulary().pieces[token_id] for token_id in token_ids]
        assert expected and translate_plain(tmp_path / "plain" / language, text) == expected


def test_ctranslate2_export_with_the_full_output_layer_generates_no_special_token(tmp_path):
    letter = get_vocabulary().pieces.index("x")
    transformer = build_constant_transformer(
        UNK, PAD, BOS, get_vocabulary().get_tag_id("ru"), EOS, letter, restricted_output=False
    )
    run_export(
        save_checkpoint(tmp_path / "checkpoint.pt", transformer), "--out", tmp_path / "plain", "--ctranslate2", "de"
    )
    assert translate_plain(tmp_path / "plain" / "de", "the") == ["x"]
