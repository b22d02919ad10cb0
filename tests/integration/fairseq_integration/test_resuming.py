import shutil
from pathlib import Path

import pytest

from mmnmt.checkpoint.locking import RunLock
from mmnmt.data.preparation.options import Options
from mmnmt.data.prepare import prepare
from mmnmt.errors import UserError
from mmnmt.launch.signals import USER_ERROR
from tests.support import runs
from tests.support.checkpoints import corrupt_tensor

SAVE_FLAGS = "--save-interval-updates 2"


@pytest.fixture(scope="module")
def reference_run(toy_data, tmp_path_factory):
    return runs.run_training(toy_data, tmp_path_factory.mktemp("reference"), 4, SAVE_FLAGS)


@pytest.fixture
def run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:5000])


def corrupt_weight(path):
    corrupt_tensor(path, next(iter(runs.load_checkpoint(path.parent, path.name)["model"].values())))
    runs.load_checkpoint(path.parent, path.name)  # torch does not notice


@pytest.mark.parametrize("corrupt", [truncate_file, corrupt_weight, Path.unlink])
def test_corrupt_newest_checkpoints_fall_back_to_an_earlier_one(toy_data, run, reference_run, caplog, corrupt):
    corrupt(run / "checkpoint_last.pt")
    corrupt(run / "checkpoint_1_4.pt")
    runs.run_training(toy_data, run, 4, SAVE_FLAGS)
    assert "falling back to checkpoint_1_2.pt (update 2)" in caplog.text
    assert runs.compute_max_weight_difference(run, reference_run) == 0


def test_run_with_only_corrupt_checkpoints_does_not_start_over(toy_data, run):
    for path in run.glob("*.pt"):
        truncate_file(path)
    with pytest.raises(UserError, match=r"every checkpoint in .* is corrupt"):
        runs.run_training(toy_data, run, 6)


def test_finetuning_rejects_a_corrupt_parent(toy_data, run, tmp_path):
    corrupt_weight(run / "checkpoint_last.pt")
    with pytest.raises(UserError, match="Bad CRC-32"):
        runs.run_training(toy_data, tmp_path / "child", 1, f"--finetune-from-model {run}/checkpoint_last.pt")


def test_finetuned_run_resumes_only_with_its_own_parent(toy_data, reference_run, tmp_path):
    parent = shutil.copy(reference_run / "checkpoint_last.pt", tmp_path / "checkpoint_parent.pt")  # not the run's own
    for update, flags in enumerate([f"--finetune-from-model {parent}", "", f"--finetune-from-model {parent}"], 1):
        runs.run_training(toy_data, tmp_path, update, flags)
    assert [attempt["num_updates"] for attempt in runs.load_checkpoint(tmp_path)["optimizer_history"]] == [1, 2, 3]
    with pytest.raises(UserError, match="did not start from"):
        runs.run_training(toy_data, tmp_path, 4, f"--finetune-from-model {reference_run}/checkpoint_1_2.pt")


def test_locked_directory_is_rejected_on_every_rank(toy_data, run):
    with RunLock(run):
        ranks = runs.RankProcesses(2, runs.build_arguments(toy_data, run, 6))
        assert ranks.wait() == [USER_ERROR, USER_ERROR]
    assert "another run is writing" in ranks.read_log(1)
    assert runs.read_update_count(run) == 4


def hide_checkpoints_from_second_rank():
    is_file = Path.is_file
    Path.is_file = lambda path: is_file(path) and not (runs.get_rank() == 1 and path.suffix == ".pt")


def test_directory_that_is_not_shared_is_rejected(toy_data, run):
    ranks = runs.RankProcesses(2, runs.build_arguments(toy_data, run, 6), hide_checkpoints_from_second_rank)
    assert ranks.wait() == [USER_ERROR, USER_ERROR]
    assert "only some ranks can see" in ranks.read_log()


def test_other_data_needs_reset_dataloader_or_finetuning(toy_data, run, tmp_path):
    with pytest.raises(UserError, match=r"other data \(.* is missing"):
        runs.run_training(toy_data, run, 6, "--directions de-en")
    runs.run_training(toy_data, run, 6, "--directions de-en --reset-dataloader")
    assert runs.read_update_count(run) == runs.load_checkpoint(run)["extra_state"]["train_iterator"]["update"] == 6
    flags = f"--directions en-fr --finetune-from-model {run}/checkpoint_last.pt"
    assert runs.read_update_count(runs.run_training(toy_data, tmp_path / "child", 1, flags)) == 1


def test_another_vocabulary_is_rejected(toy_corpus, run, tmp_path):
    prepare([toy_corpus], tmp_path / "data", Options(vocab_size=430, workers=1))
    for directory, flags in [(run, ""), (tmp_path / "child", f"--finetune-from-model {run}/checkpoint_last.pt")]:
        with pytest.raises(UserError, match=r"another vocabulary .*440 pieces, not 430"):
            runs.run_training(tmp_path / "data", directory, 6, flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--width 32 --reset-optimizer", "width 16, not 32"),
        ("--optimizer sgd", "--optimizer adamw, not sgd; .* --reset-optimizer"),
        ("--restore-file absent.pt", "--restore-file absent.pt does not exist"),
        ("--restore-file {other}", "is outside .*, which already has checkpoints"),
        ("--finetune-from-model no/such/file.pt", "--finetune-from-model no/such/file.pt does not exist"),
        ("--finetune-from-model {other}", "did not start from"),
        ("--finetune-from-model {other} --reset-meters", "cannot be combined with --reset-meters"),
        ("--continue-once absent.pt", "--continue-once absent.pt does not exist"),
    ],
)
def test_invalid_resume_is_rejected_and_changes_nothing(toy_data, run, reference_run, flags, message):
    expected = {path: path.stat().st_mtime_ns for path in run.rglob("*.pt")}
    with pytest.raises(UserError, match=message):
        runs.run_training(toy_data, run, 6, flags.format(other=reference_run / "checkpoint_1_2.pt"))
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*.pt")} == expected


@pytest.mark.parametrize("flag", ["--restore-file", "--continue-once"])
def test_checkpoint_of_another_run_continues_in_a_new_directory(toy_data, reference_run, tmp_path, flag):
    runs.run_training(toy_data, tmp_path, 4, f"{flag} {reference_run}/checkpoint_1_2.pt")
    assert runs.load_checkpoint(tmp_path)["optimizer_history"][0]["num_updates"] == 2
    assert runs.compute_max_weight_difference(tmp_path, reference_run) == 0


def test_resume_without_optimizer_state_keeps_the_update_count(toy_data, tmp_path, caplog):
    for update in (2, 3):
        runs.run_training(toy_data, tmp_path, update, "--no-save-optimizer-state")
    checkpoint = runs.load_checkpoint(tmp_path)
    assert "last_optimizer_state" not in checkpoint
    assert checkpoint["extra_state"]["train_iterator"]["iterations_in_epoch"] == runs.read_update_count(tmp_path) == 3
    assert "moments restart" in caplog.text


def test_ema_can_start_on_resume_and_is_restored(toy_data, run, tmp_path):
    flags, resumed_run = "--store-ema --ema-decay 0.5 --ema-fp32", shutil.copytree(run, tmp_path / "resumed")
    for directory, update in ((run, 6), (resumed_run, 5), (resumed_run, 6)):
        runs.run_training(toy_data, directory, update, flags)
    expected, actual = (runs.load_checkpoint(directory)["extra_state"]["ema"] for directory in (run, resumed_run))
    assert all(actual[name].equal(weight) for name, weight in expected.items())
