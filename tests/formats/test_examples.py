"""Everything that any release stored still opens, with the same content."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from mmnmt import UserError
from mmnmt.checkpoint import records
from mmnmt.data import dataset
from mmnmt.embedding import specialized_model as specialized
from mmnmt.visual import store as features
from tests.formats import examples

STORED = sorted(Path(__file__).with_name("stored").iterdir(), key=lambda directory: int(directory.name))


@pytest.fixture(params=STORED, ids=lambda directory: directory.name)
def directory(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "moved")


@pytest.fixture
def expected(directory):
    return json.loads((directory / "expected.json").read_bytes())


def test_data_holds_the_same_text(directory, expected):
    assert examples.dump_text(directory) == expected["text"]


@pytest.mark.parametrize("model", ["run", "export"])
def test_model_translates_the_same(directory, expected, model):
    assert examples.translate_lines(directory, model) == expected["translations"]


def test_specialized_model_and_features_give_the_same_vectors(directory, expected):
    assert examples.compute_vectors(directory) == pytest.approx(expected["vectors"], abs=1e-3)


def test_training_resumes_with_its_optimizer(directory):
    examples.run_training(directory, "--max-update", 402, "--total-num-update", 500)
    checkpoint = torch.load(directory / "run" / "checkpoint_last.pt")
    assert checkpoint["optimizer_history"][-1]["num_updates"] == 402
    assert max(state.get("steps", 0) for state in checkpoint["last_optimizer_state"]["state"].values()) == 402


@pytest.mark.parametrize(
    ("name", "current"),
    [
        ("data/data.json", dataset.FORMAT),
        ("export/model.json", records.EXPORT_FORMAT),
        ("features/features.json", features.FORMAT),
        ("specialized/specialized.json", specialized.FORMAT_VERSION),
    ],
)
def test_each_current_format_has_an_example(name, current):
    assert json.loads((STORED[-1] / name).read_bytes())["format"] == current


def test_current_checkpoint_format_has_an_example():
    assert torch.load(STORED[-1] / "run" / "checkpoint_last.pt")["task_state"]["format"] == records.CHECKPOINT_FORMAT


def test_newer_data_is_rejected(directory):
    manifest = directory / "data" / dataset.MANIFEST_FILE
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"format": dataset.FORMAT + 1}))
    with pytest.raises(UserError, match="upgrade mmnmt"):
        dataset.BinarizedDataset(directory / "data")


def test_training_rejects_a_newer_checkpoint_and_leaves_it(directory):
    path = directory / "run" / "checkpoint_last.pt"
    checkpoint = torch.load(path)
    checkpoint["task_state"] = {"format": records.CHECKPOINT_FORMAT + 1}
    torch.save(checkpoint, path)
    before = path.read_bytes()
    assert "upgrade mmnmt" in examples.run_training(directory, check=False).stderr
    assert path.read_bytes() == before
