import math
from types import SimpleNamespace

from benchmarks.convergence import UPSTREAM, CurvePoint, Setting, interpolate_seconds_to_target, tune_hyperparameters


def test_interpolate_seconds_to_target_uses_first_crossing():
    curve = [CurvePoint(10, 1, 10), CurvePoint(20, 2, 30), CurvePoint(30, 3, 20), CurvePoint(40, 4, 35)]
    assert [interpolate_seconds_to_target(target_chrf, curve) for target_chrf in (5, 25, 30, 40)] == [5, 17.5, 20, None]


def test_tune_hyperparameters_finds_distant_lr_and_caches_trials(tmp_path):
    tried_settings = []

    def compute_loss(system, setting, tokens):
        tried_settings.append(setting)
        return abs(math.log(setting.lr / 5e-4)) + setting.max_tokens / 1e4

    benchmark = SimpleNamespace(data_bin=tmp_path / "data-bin", architecture="mmnmt_tiny", run_trial=compute_loss)
    trials = tune_hyperparameters(benchmark, UPSTREAM, 1000)
    assert min(trials, key=trials.get) == Setting(5e-4, 1024)
    assert tune_hyperparameters(benchmark, UPSTREAM, 1000) == trials and len(tried_settings) == len(trials)
