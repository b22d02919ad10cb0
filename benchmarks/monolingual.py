"""Measures the gain from adding monolingual text to 1,000 sentence pairs of Multi30k English-German.

    python -m benchmarks.monolingual MULTI30K --json

The remaining training rows are split evenly between the two languages as monolingual text. Each configuration is
scored at the checkpoint with the best validation chrF.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.commands import run_mmnmt
from benchmarks.visual import EXPERIMENTS, Stage, evaluate_run
from benchmarks.visual_synthetic import write_lines
from mmnmt.corpus.lines import read_lines

PAIR_COUNT = 1000
# Configuration name -> (--objectives, the configuration whose checkpoint initializes it).
CONFIGURATIONS = {
    "pairs": ("pairs", None),
    "with_mass": ("pairs=3,mass=1", None),
    "with_mass_and_denoising": ("pairs,mass,denoising", None),
    "then_backtranslation": ("pairs,backtranslation=2", "with_mass_and_denoising"),
}
FLAGS = [*EXPERIMENTS["multi30k"].flags.split(), "--dropout", 0.1, "--valid-sentences", 400, "--targets-per-update", 8]


def write_corpus(corpus: Path, work_directory: Path) -> None:
    for offset, language in enumerate(("de", "en")):
        lines = list(read_lines(corpus / f"train.{language}"))
        write_lines(work_directory / "pairs" / f"train.{language}", lines[:PAIR_COUNT])
        write_lines(work_directory / "text" / f"train.{language}", lines[PAIR_COUNT + offset :: 2])
        for split in ("valid", "test"):
            write_lines(
                work_directory / "pairs" / f"{split}.{language}", list(read_lines(corpus / f"{split}.{language}"))
            )


def run_benchmark(corpus: Path, work_directory: Path, update_count: int) -> dict[str, dict[str, float]]:
    data, pairs = work_directory / "data", work_directory / "pairs"
    if not data.exists():
        write_corpus(corpus, work_directory)
        prepare_flags = "--monolingual", work_directory / "text", "--vocab-size", 4000, "--out", data
        run_mmnmt(work_directory / "data.log", "prepare", pairs, *prepare_flags)
    for name, (objectives, parent) in CONFIGURATIONS.items():
        init_flags = (
            ["--finetune-from-model", work_directory / parent / "checkpoint_best.pt", "--seed", 2] if parent else []
        )
        flags = *FLAGS, *Stage(update_count, 1024, 5e-3).format_flags(1), "--objectives", objectives, *init_flags
        run_mmnmt(
            work_directory / f"{name}.log", "train", "tiny", "--data", data, "--out", work_directory / name, *flags
        )
    return {name: evaluate_run(work_directory / name, pairs) for name in CONFIGURATIONS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a directory with {train,valid,test}.{en,de}")
    parser.add_argument("--updates", type=int, default=600, help="updates per configuration")
    parser.add_argument("--work", type=Path, help="keep the runs in this directory, and resume those in it")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        results = run_benchmark(arguments.corpus, arguments.work or Path(temporary_directory), arguments.updates)
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
