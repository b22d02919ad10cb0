"""Wall time from the start of `fairseq-train` to a mean validation chrF: mmnmt against upstream fairseq.

    python -m benchmarks.convergence CORPUS --json

Both systems train on the same token IDs. Each is tuned by the same hyperparameter search, and then trained with its
best setting. Training is suspended while a checkpoint is scored by greedy decoding, and that time is not counted. If
--minutes stops the baseline ("stock" in the output), its best chrF until then becomes the target.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil
import torch
from fairseq import checkpoint_utils
from fairseq.data.data_utils import collate_tokens
from fairseq.sequence_generator import SequenceGenerator

import mmnmt.tasks.translation  # noqa: F401  (registers mmnmt's model, for scoring it)
from benchmarks.upstream import build_mmnmt_flags, build_upstream_flags, parse_log_value, prepare_datasets
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.prepare import Options
from mmnmt.evaluation.metrics import Scorer
from mmnmt.nn.config import ARCHITECTURES
from mmnmt.vocab.vocabulary import EOS, PAD

UPSTREAM = "stock"
SYSTEMS = (UPSTREAM, "ours")  # the keys of upstream fairseq and mmnmt in the output
DEFAULT_PAIRS = ",".join(f"eng-{code}" for code in ("deu", "fra", "ita", "nld", "por", "rus", "spa", "tur"))
TOKENS_PER_EVALUATION = 2**19
VALID_LINES_PER_DIRECTION = 100


class Setting(NamedTuple):
    lr: float
    max_tokens: int


class CurvePoint(NamedTuple):
    seconds: float
    updates: int
    chrf: float


@dataclass(frozen=True)
class ConvergenceBenchmark:
    """Trains `architecture` on `dataset`, or on its copy `data_bin` if a method's `system` is `UPSTREAM`."""

    dataset: BinarizedDataset
    data_bin: Path
    architecture: str

    def build_command(self, system: str, setting: Setting, run_directory: str, *extra_flags: object) -> list[str]:
        flags = [*build_mmnmt_flags(self.dataset, self.architecture), "--optimizer", "muon"]
        if system == UPSTREAM:
            flags = build_upstream_flags(
                self.data_bin, self.dataset.get_split("train").directions, ARCHITECTURES[self.architecture]
            )
        shared_flags = [
            "--lr", setting.lr, "--max-tokens", setting.max_tokens, "--lr-scheduler", "inverse_sqrt",
            "--warmup-updates", 100, "--dropout", 0, "--save-dir", run_directory, "--disable-validation",
            "--log-format", "json", "--distributed-world-size", 1,
        ]  # fmt: skip
        return [sys.executable, "-m", "fairseq_cli.train", *map(str, [*flags, *shared_flags, *extra_flags])]

    def run_trial(self, system: str, setting: Setting, tokens: int) -> float:
        """Train on `tokens` tokens and return the loss of the last quarter: in the first epoch, on unseen text."""
        log_interval = tokens // setting.max_tokens // 4
        with tempfile.TemporaryDirectory() as run_directory:
            command = self.build_command(
                system,
                setting,
                run_directory,
                "--no-save",
                "--max-update",
                4 * log_interval,
                "--log-interval",
                log_interval,
            )
            log = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
            ).stdout
        loss = [loss for line in log.splitlines() if (loss := parse_log_value(line, "nll_loss"))][-1]
        print(f"{system}, {setting}: loss {loss}", file=sys.stderr, flush=True)
        return loss

    def generate_curve(self, system: str, setting: Setting) -> Generator[CurvePoint, None, None]:
        """Yield the points of the learning curve. Training continues until the generator is closed."""
        interval = TOKENS_PER_EVALUATION // setting.max_tokens
        with tempfile.TemporaryDirectory() as run_directory, Path(run_directory, "log").open("w") as log:
            save_flags = ["--save-interval-updates", interval, "--save-interval", 10**6, "--no-save-optimizer-state"]
            command = self.build_command(system, setting, run_directory, *save_flags)
            resume_time, seconds = time.perf_counter(), 0.0
            process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
            try:
                for update in count(interval, interval):
                    while not (checkpoints := list(Path(run_directory).glob(f"checkpoint_*_{update}.pt"))):
                        if process.poll() is not None:
                            raise RuntimeError("training ended:\n" + Path(log.name).read_text()[-4000:])
                        time.sleep(0.05)
                    process.suspend()
                    seconds += time.perf_counter() - resume_time
                    point = CurvePoint(round(seconds, 1), update, round(self.compute_chrf(checkpoints[0]), 2))
                    print(f"{system}, {setting}: {point}", file=sys.stderr, flush=True)
                    yield point
                    resume_time = time.perf_counter()
                    process.resume()
            finally:
                for descendant in (*process.children(recursive=True), process):
                    descendant.kill()
                process.wait()

    @torch.no_grad()
    def compute_chrf(self, checkpoint: Path) -> float:
        """Return the mean validation chrF of `checkpoint`. Both systems decode with fairseq's generator."""
        (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])
        generator = SequenceGenerator([model.eval()], task.target_dictionary, beam_size=1, max_len_a=2, max_len_b=10)
        split, vocabulary, scores = self.dataset.get_split("valid"), self.dataset.vocabulary, []
        for direction in split.directions:
            sources, references = zip(*islice(split.iter_sentences(direction), VALID_LINES_PER_DIRECTION), strict=True)
            tagged = [torch.tensor([vocabulary.get_tag_id(direction.target), *ids.tolist(), EOS]) for ids in sources]
            tokens = collate_tokens(tagged, PAD, left_pad=True)
            sample = {"net_input": {"src_tokens": tokens, "src_lengths": (tokens != PAD).sum(1)}}
            hypotheses = vocabulary.decode(best[0]["tokens"].tolist() for best in generator.generate([model], sample))
            scores.append(Scorer(direction.target).compute_scores(hypotheses, vocabulary.decode(references))["chrf"])
        return fmean(scores)


def tune_hyperparameters(benchmark: ConvergenceBenchmark, system: str, tokens: int) -> dict[Setting, float]:
    """Return each tried setting's loss.

    The learning rate is doubled or halved while the loss improves, and then the batch size is halved once.
    """
    trials: dict[Setting, float] = {}

    def run_trials(*settings: Setting) -> Setting:
        for setting in settings:
            cache_path = benchmark.data_bin.with_name(
                f"{system}-{benchmark.architecture}-{setting.lr}-{setting.max_tokens}-{tokens}"
            )
            if not cache_path.exists():
                cache_path.write_text(str(benchmark.run_trial(system, setting, tokens)))
            trials[setting] = float(cache_path.read_text())
        return min(trials, key=trials.__getitem__)

    best = Setting(4e-3, 2048)
    while (better := run_trials(*(best._replace(lr=best.lr * factor) for factor in (1, 0.5, 2)))) != best:
        best = better
    run_trials(best._replace(max_tokens=best.max_tokens // 2))
    return trials


def interpolate_seconds_to_target(target_chrf: float, points: Sequence[CurvePoint]) -> float | None:
    """Return when `points` first reach `target_chrf`, by linear interpolation, or None if they never do."""
    for before, after in pairwise([CurvePoint(0, 0, 0), *points]):
        if after.chrf >= target_chrf:
            fraction = (target_chrf - before.chrf) / (after.chrf - before.chrf)
            return round(before.seconds + fraction * (after.seconds - before.seconds), 1)
    return None


def measure_convergence(
    benchmark: ConvergenceBenchmark, target_chrf: float, minutes: float, trial_tokens: int
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for system, trials in [(system, tune_hyperparameters(benchmark, system, trial_tokens)) for system in SYSTEMS]:
        best, points = min(trials, key=trials.__getitem__), []
        with closing(benchmark.generate_curve(system, best)) as curve:
            for point in curve:
                points.append(point)
                if point.chrf >= target_chrf or point.seconds > 60 * minutes:
                    break
        results[system] = {
            "trials": [[*setting, loss] for setting, loss in trials.items()],
            "best": best,
            "curve": points,
        }
    target_chrf = min(target_chrf, max(point.chrf for point in results[UPSTREAM]["curve"]))
    upstream_seconds, mmnmt_seconds = (
        interpolate_seconds_to_target(target_chrf, results[system]["curve"]) for system in SYSTEMS
    )
    ratio = upstream_seconds and mmnmt_seconds and round(upstream_seconds / mmnmt_seconds, 2)
    return {
        **results,
        "goal": target_chrf,
        "stock_seconds": upstream_seconds,
        "our_seconds": mmnmt_seconds,
        "ratio": ratio,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a directory of raw parallel text")
    parser.add_argument(
        "--pairs", default=DEFAULT_PAIRS, help="as for `mmnmt prepare` (default: English with 8 languages)"
    )
    parser.add_argument("--vocab-size", type=int, default=8000)
    parser.add_argument("--arch", choices=ARCHITECTURES, default="mmnmt_tiny")
    parser.add_argument("--chrf", type=float, default=25, help="the target chrF")
    parser.add_argument("--minutes", type=float, default=90, help="time limit for each system")
    parser.add_argument("--trial-tokens", type=int, default=3 * 2**18, help="tokens in each tuning trial")
    parser.add_argument("--work", type=Path, help="directory that caches the data and the trials' losses")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # upstream's checkpoints hold pickled objects
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = Options(vocab_size=arguments.vocab_size, pairs=arguments.pairs)
        benchmark = ConvergenceBenchmark(
            *prepare_datasets(arguments.corpus, options, arguments.work or Path(temporary_directory)), arguments.arch
        )
        results = measure_convergence(benchmark, arguments.chrf, arguments.minutes, arguments.trial_tokens)
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
