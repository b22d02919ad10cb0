import json
import os
import shutil

import pytest
import torch

from mmnmt.checkpoint.serialization import append_history, read_history
from mmnmt.checkpoint.stored import export_model, open_model, write_initial_checkpoint
from mmnmt.errors import UserError
from tests.support.checkpoints import build_record, corrupt_tensor
from tests.support.models import LANGUAGES, build_random_transformer, save_checkpoint


@pytest.fixture
def checkpoint_path(tmp_path):
    return save_checkpoint(tmp_path / "run" / "checkpoint_last.pt", build_random_transformer())


@pytest.fixture
def export(checkpoint_path, tmp_path):
    export_model(open_model(checkpoint_path), tmp_path / "export")
    return tmp_path / "export"


def test_open_model_prefers_best_then_last_then_newest(tmp_path):
    updates = {"checkpoint_best.pt": 5, "checkpoint_last.pt": 100, "checkpoint_1_100.pt": 100, "checkpoint_1_20.pt": 20}
    for name, update in updates.items():
        save_checkpoint(tmp_path / name, build_random_transformer(), update)
    for name in updates:
        assert open_model(tmp_path).path.name == name
        (tmp_path / name).unlink()
    with pytest.raises(UserError, match="holds no model"):
        open_model(tmp_path)


def test_open_model_finds_checkpoints_with_a_suffix(tmp_path):
    for name in ("checkpoint_last-a.pt", "checkpoint_best-a.pt"):
        save_checkpoint(tmp_path / name, build_random_transformer())
    assert open_model(tmp_path).path.name == "checkpoint_best-a.pt"


def test_open_model_reads_a_moved_run_directory(checkpoint_path, tmp_path):
    append_history(checkpoint_path.parent, build_record(1))
    model = open_model(str(checkpoint_path.parent.rename(tmp_path / "moved")))
    assert model.config == build_random_transformer().config
    assert model.vocabulary.languages == LANGUAGES
    assert model.targets == ["de", "en", "ru"]
    assert model.history == [build_record(1)]


def test_open_model_keeps_its_weights_when_training_replaces_the_checkpoint(checkpoint_path):
    model = open_model(checkpoint_path)
    assert open_model(checkpoint_path).fingerprint == model.fingerprint
    save_checkpoint(checkpoint_path, build_random_transformer(seed=2))
    torch.testing.assert_close(model.load_weights(), dict(build_random_transformer().state_dict()))
    assert open_model(checkpoint_path).fingerprint != model.fingerprint


def test_initial_checkpoint_opens_as_a_model(export, tmp_path):
    parent = open_model(export)
    write_initial_checkpoint(tmp_path, parent.vocabulary, parent.config, parent.load_weights(), parent.directions, {})
    model = open_model(tmp_path)
    assert (model.config, model.directions) == (parent.config, parent.directions)
    torch.testing.assert_close(model.load_weights(), parent.load_weights())


def test_open_model_rejects_a_newer_format(tmp_path, export):
    (export / "model.json").write_text(json.dumps({"format": 2}))
    for path in (export, save_checkpoint(tmp_path / "checkpoint.pt", build_random_transformer(), format_version=2)):
        with pytest.raises(UserError, match=r"format 2.*upgrade mmnmt"):
            open_model(path)


def test_open_model_rejects_a_truncated_export(tmp_path, export):
    for name in ("model.json", "weights.safetensors", "sentencepiece.model", "vocabulary.json"):
        copy = shutil.copytree(export, tmp_path / name)
        os.truncate(copy / name, (copy / name).stat().st_size // 2)
        with pytest.raises(UserError, match="corrupt"):
            open_model(copy)


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_open_model_rejects_a_truncated_checkpoint(checkpoint_path, fraction):
    os.truncate(checkpoint_path, int(checkpoint_path.stat().st_size * fraction))
    with pytest.raises(UserError, match="corrupt"):
        open_model(checkpoint_path.parent)


def test_loading_weights_detects_a_flipped_bit(checkpoint_path, export):
    for model_path, file_path in ((checkpoint_path, checkpoint_path), (export, export / "weights.safetensors")):
        corrupt_tensor(file_path, build_random_transformer().embedding.weight)
        with pytest.raises(UserError, match="fails its CRC check"):
            open_model(model_path).load_weights()


def test_open_model_detects_a_corrupt_configuration(checkpoint_path):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes().replace(b"pairs", b"pairz"))
    with pytest.raises(UserError, match="Bad CRC-32"):
        open_model(checkpoint_path)


@pytest.mark.parametrize("content", [[1], {"model": {}}, {"task_state": None}])
def test_open_model_rejects_a_foreign_checkpoint(tmp_path, content):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(UserError, match="--task mmnmt"):
        open_model(tmp_path / "other.pt")


def test_open_model_does_not_unpickle_objects(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"task_state": CreatesDirectory()}, tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match="unsafe"):
        open_model(tmp_path / "checkpoint.pt")
    assert not (tmp_path / "created").exists()


def test_read_history_skips_corrupt_lines_and_repeated_updates(tmp_path):
    lines = [json.dumps(build_record(update)) for update in (1, 2, 5, 3)]
    (tmp_path / "history.jsonl").write_text(
        f'{lines[0]}\n\0\0\n[]\n{lines[0][:20]}{lines[1]}\n{lines[2]}\n{lines[3]}\n{{"u'
    )
    assert [record["update"] for record in read_history(tmp_path)] == [1, 2, 3]


def test_append_history_replaces_a_half_written_line(tmp_path):
    for update in (1, 2):
        with (tmp_path / "history.jsonl").open("a") as file:
            file.write('{"update": 7, "tok')
        append_history(tmp_path, build_record(update))
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [build_record(1), build_record(2)]
