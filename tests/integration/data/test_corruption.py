import shutil

import pytest

from mmnmt.errors import UserError
from tests.support import runs, toy


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_commands_reject_half_zeroed_training_data_in_one_line(toy_data, tmp_path):
    data_directory = shutil.copytree(toy_data, tmp_path / "data")
    zero_second_half(data_directory / "train.tokens")
    training = toy.run_command(
        "mmnmt", "train", "tiny", "--data", data_directory, "--out", tmp_path / "run", check=False
    )
    assert "train.tokens is corrupt: invalid token id 0" in training.stderr.splitlines()[-1]
    verification = toy.run_command("mmnmt", "inspect", data_directory, "--verify", check=False)
    assert "checksum mismatch in train " in verification.stderr.splitlines()[-1]
    for result in (training, verification):
        assert result.returncode != 0 and "Traceback" not in result.stderr
    assert not list(tmp_path.glob("run/*.pt"))


@pytest.mark.parametrize("split", ["train", "valid"])
def test_resume_rejects_half_zeroed_data_before_any_update(toy_data, tmp_path, split):
    data_directory = shutil.copytree(toy_data, tmp_path / "data")
    run_directory = runs.run_training(data_directory, tmp_path / "run", 1)
    zero_second_half(data_directory / f"{split}.tokens")
    with pytest.raises(UserError, match=f"{split}.tokens is corrupt"):
        runs.run_training(
            data_directory, run_directory, 3, "--save-interval-updates 1 --validate-after-updates 3", validate=True
        )
    assert runs.read_update_count(run_directory) == 1
