import json
import shutil

import pytest

from mmnmt.storage.resources import PACKAGE_DIRECTORY
from tests.support import runs, toy


def test_backtranslation_phase_improves_zero_shot_directions(toy_data, toy_run, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    phase_flags = [
        "--backtranslation-start",
        500,
        "--backtranslation-share",
        0.5,
        "--backtranslation-languages",
        "de,fr",
    ]
    arguments = [
        toy_data,
        "--user-dir",
        PACKAGE_DIRECTORY,
        "--task",
        "mmnmt",
        "--save-dir",
        run,
        "--cpu",
        "--best-checkpoint-metric",
    ]
    runs.run_command([str(argument) for argument in [*arguments, "chrf", *toy.get_training_flags(700), *phase_flags]])
    *_, before, after = (json.loads(line) for line in (run / "history.jsonl").read_text().splitlines())
    assert after["seconds"] > before["seconds"] > 0
    assert before["groups"]["zero_shot"]["chrf"] < 60
    assert after["groups"]["zero_shot"]["chrf"] > 80
    assert after["chrf"] > before["chrf"] - 2


@pytest.mark.parametrize("variant", ["", "--backtranslate-targets"])
def test_backtranslation_is_invariant_to_world_size_and_resume(toy_data, tmp_path, variant):
    flags = f"--backtranslation-start 2 --backtranslation-share 0.3 {variant}"
    runs.RankProcesses(2, runs.build_arguments(toy_data, tmp_path / "resumed", 4, flags)).assert_success()
    resumed, uninterrupted = (
        runs.run_training(toy_data, tmp_path / name, 7, flags) for name in ("resumed", "uninterrupted")
    )
    assert runs.compute_max_weight_difference(resumed, uninterrupted) < 2e-5
    assert (
        runs.compute_max_weight_difference(uninterrupted, runs.run_training(toy_data, tmp_path / "baseline", 7)) > 5e-4
    )
