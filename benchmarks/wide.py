"""Measures the run time and peak memory of the commands and the Python API, on corpora not used for tuning.

    python -m benchmarks.wide MODEL MULTI30K FLORES --json

MODEL is a run with about 100 target languages, such as the `tatoeba` recipe's. There is no baseline: the benchmark
looks for disproportionately slow steps and for unbounded memory or disk usage.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import psutil

from mmnmt import Translator
from mmnmt.corpus.lines import read_lines

FLORES_DIRECTIONS = "de-en,en-de,en-hi,en-ja,en-ru"
CACHE_GB = 0.2  # too small for all target languages, so that eviction is exercised


class Measurement(TypedDict, total=False):
    seconds: float
    peak_mb: int
    peak_mb_by_fifths: list[int]  # peak resident memory after each fifth of the run time
    mb_by_fifths: list[int]  # resident memory after each fifth of the target languages
    cache_mb: int


class Profiler:
    def __init__(self, work_directory: Path) -> None:
        self.work_directory = work_directory
        self.results: dict[str, Measurement] = {}

    @contextmanager
    def measure_step(self, name: str) -> Iterator[Measurement]:
        start_time, self.results[name] = time.perf_counter(), {}
        yield self.results[name]
        self.results[name]["seconds"] = round(time.perf_counter() - start_time, 2)
        print(f"{name}: {self.results[name]}", file=sys.stderr, flush=True)

    def measure_command(
        self, name: str, *arguments: object, stdin_path: Path | str = os.devnull, track_memory: bool = False
    ) -> None:
        """Run `mmnmt` with `arguments` as the step `name`. `track_memory` also records `peak_mb_by_fifths`."""
        log_path, rss_mb = self.work_directory / "log", []
        with self.measure_step(name) as result, Path(stdin_path).open("rb") as stdin, log_path.open("wb") as output:
            command = [sys.executable, "-m", "mmnmt", *map(str, arguments)]
            process = psutil.Popen(command, stdin=stdin, stdout=output, stderr=output)
            while process.poll() is None:
                rss_mb.append(round(process.memory_info().rss / 1e6))
                time.sleep(0.02)
            if process.returncode:
                raise RuntimeError(log_path.read_text()[-2000:])
            result["peak_mb"] = max(rss_mb)
            if track_memory:
                result["peak_mb_by_fifths"] = [max(rss_mb[: len(rss_mb) * fifth // 5]) for fifth in range(1, 6)]


def measure_inference(profiler: Profiler, model: Path, multi30k: Path, flores: Path) -> None:
    work_directory, export = profiler.work_directory, profiler.work_directory / "export"
    (work_directory / "one").write_text("Good morning.\n")
    profiler.measure_command("export", "export", model, "--out", export)
    inputs = {
        "one line, a new target": work_directory / "one",
        "one line": work_directory / "one",
        "1,000 captions": multi30k / "test.en",
        "29,000 captions": multi30k / "train.en",
        "100 long sentences": flores / "eng_Latn.devtest",
    }
    for name, path in inputs.items():
        profiler.measure_command(f"translate {name}", "translate", export, "--to", "de", stdin_path=path)
    translator, captions = Translator(export), list(read_lines(multi30k / "test.en"))
    with profiler.measure_step("Translator, 1,000 captions"):
        translator.translate(captions, "de")
    with profiler.measure_step("Translator, 100 captions one by one"):
        for line in captions[:100]:
            translator.translate([line], "de")
    with profiler.measure_step("Translator, one line into each of 100 targets") as result:
        result["mb_by_fifths"] = []
        for target_count, target in enumerate(translator.model.targets[:100], 1):
            translator.translate(captions[:1], target)
            if target_count % 20 == 0:
                result["mb_by_fifths"].append(round(psutil.Process().memory_info().rss / 1e6))
        result["cache_mb"] = round(sum(path.stat().st_size for path in (work_directory / "mmnmt").rglob("*")) / 1e6)
    profiler.measure_command("evaluate Multi30k", "evaluate", export, multi30k, "--out", work_directory / "scores")
    flags = "--directions", FLORES_DIRECTIONS, "--out", work_directory / "long"
    profiler.measure_command("evaluate FLORES", "evaluate", export, flores, *flags)
    profiler.measure_command(
        "embed 29,000 captions", "embed", export, multi30k / "train.en", "--out", work_directory / "vectors.npy"
    )


def measure_training(profiler: Profiler, model: Path, multi30k: Path, update_count: int) -> None:
    data, run_directory = profiler.work_directory / "data", profiler.work_directory / "run"
    profiler.measure_command("prepare Multi30k", "prepare", multi30k, "--out", data)
    profiler.measure_command("inspect", "inspect", data)
    profiler.measure_command(
        "extend", "extend", model, multi30k, "--pairs", "en-de", "--out", profiler.work_directory / "extended"
    )
    flags = "--data", data, "--out", run_directory, "--max-update", update_count
    profiler.measure_command(f"train tiny, {update_count} updates", "train", "tiny", *flags, track_memory=True)
    profiler.measure_command("submit --dry-run", "submit", "tiny", "--data", data, "--out", run_directory, "--dry-run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "multi30k", "flores"):
        parser.add_argument(name, type=Path, metavar=name.upper())
    parser.add_argument("--updates", type=int, default=1000, help="updates of the training run")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ.update(XDG_CACHE_HOME=work_directory, MMNMT_CACHE_GB=str(CACHE_GB))
        profiler = Profiler(Path(work_directory))
        profiler.measure_command("--help", "--help")
        measure_inference(profiler, arguments.model, arguments.multi30k, arguments.flores)
        measure_training(profiler, arguments.model, arguments.multi30k, arguments.updates)
    print(json.dumps(profiler.results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
