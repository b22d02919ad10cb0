"""Ablations that test the papers' findings with a tiny model on ten Tatoeba languages, at an equal token budget.

    python -m benchmarks.findings TATOEBA WORK [--jobs N] [--only RUN...] [--json]

TATOEBA contains `supervised` and `zero_shot`. Each run is `mmnmt train` and a greedy `mmnmt evaluate` on the
validation sets. Steps whose output is in WORK are skipped, so the command resumes.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from benchmarks.commands import run_mmnmt
from mmnmt.evaluation.records import SCORES_FILE, SCORES_FORMAT, EvaluationResult
from mmnmt.storage.manifest import read_manifest

HIGH_RESOURCE, LOW_RESOURCE = ("deu", "nld", "rus", "spa"), ("afr", "bel", "cat", "glg", "gos", "hye")
RECIPE = Path(__file__).with_suffix(".yaml")
VOCABULARIES = {
    "8k": "--vocab-size 8000",
    "4k": "--vocab-size 4000",
    "8k-natural": "--vocab-size 8000 --vocab-temperature 1",
}
# The low-resource bilingual run trains for 40 epochs, so it uses dropout and its best checkpoint.
REGULARIZED = "--dropout 0.2 --disable-validation false --save-interval-updates 100 --best-checkpoint-metric chrf"
LONG_TRAINING_FLAGS = "--max-update 1500"
FINE_TUNING = "--finetune-from-model {base} --max-update 120 --warmup-updates 10 --lr 2e-3 --seed 2"
BACKTRANSLATION = f"{FINE_TUNING} --backtranslation-start 0 --backtranslation-languages {','.join(HIGH_RESOURCE)}"


def _format_directions_flag(*languages: str) -> str:
    return "--directions " + ",".join(f"eng-{code},{code}-eng" for code in languages)


RUNS = {  # run name -> (key of VOCABULARIES, fairseq flags)
    "base": ("8k", ""),
    "second-seed": ("8k", "--seed 2"),
    "temperature-1": ("8k", "--sampling-temperature 1"),
    "temperature-100": ("8k", "--sampling-temperature 100"),
    "neither": ("8k", "--no-language-norm --no-language-projection"),
    "norm-only": ("8k", "--no-language-projection"),
    "projection-only": ("8k", "--no-language-norm"),
    "full-output-layer": ("8k", "--full-output-layer"),
    "vocabulary-temperature-1": ("8k-natural", ""),
    "vocabulary-4k": ("4k", ""),
    "deep": ("8k", "--encoder-layers 4 --decoder-layers 4"),
    "wide": ("8k", "--feed-forward-width 1024 --attention-width 256 --heads 16"),
    "four-languages": ("8k", _format_directions_flag(*HIGH_RESOURCE)),
    "bilingual-deu": ("8k", _format_directions_flag("deu")),
    "bilingual-afr": ("8k", f"{_format_directions_flag('afr')} {REGULARIZED}"),
    "6+6": ("8k", "--encoder-layers 6 --decoder-layers 6"),
    "6+2": ("8k", "--encoder-layers 6 --decoder-layers 2"),
    "8+1": ("8k", "--encoder-layers 8 --decoder-layers 1"),
    "6+6-longer": ("8k", f"--encoder-layers 6 --decoder-layers 6 {LONG_TRAINING_FLAGS}"),
    "6+2-longer": ("8k", f"--encoder-layers 6 --decoder-layers 2 {LONG_TRAINING_FLAGS}"),
    "backtranslate-sources": ("8k", BACKTRANSLATION),
    "backtranslate-targets": ("8k", f"{BACKTRANSLATION} --backtranslate-targets"),
}
EVALUATION_FLAGS = "--split", "valid", "--beam", 1
LANGUAGE_GROUPS = {"large": HIGH_RESOURCE, "small": LOW_RESOURCE, "deu": ("deu",), "afr": ("afr",)}


def prepare_data(corpora: list[Path], work_directory: Path, name: str) -> None:
    if not (work_directory / name).exists():
        pairs = ",".join(f"eng-{code}" for code in (*HIGH_RESOURCE, *LOW_RESOURCE))
        flags = "--out", work_directory / name, "--pairs", pairs, *VOCABULARIES[name].split()
        run_mmnmt(work_directory / f"{name}.log", "prepare", *corpora, *flags)


def train_and_evaluate(corpora: list[Path], work_directory: Path, name: str) -> None:
    (vocabulary, run_flags), run_directory, log_path = RUNS[name], work_directory / name, work_directory / f"{name}.log"
    if not (run_directory / "scores").exists():
        flags = [flag.format(base=work_directory / "base" / "checkpoint_last.pt") for flag in run_flags.split()]
        run_mmnmt(log_path, "train", RECIPE, "--data", work_directory / vocabulary, "--out", run_directory, *flags)
        run_mmnmt(log_path, "evaluate", run_directory, *corpora, "--out", run_directory / "scores", *EVALUATION_FLAGS)


def summarize_run(work_directory: Path, name: str) -> dict[str, str | float | None]:
    """Return a table row: mean chrF for each of `LANGUAGE_GROUPS`, and the zero-shot scores."""
    scores = read_manifest(
        work_directory / name / "scores" / SCORES_FILE, EvaluationResult, SCORES_FORMAT, "remove its directory"
    )
    directions = scores["directions"]
    row: dict[str, str | float | None] = {"run": name}
    for group, codes in LANGUAGE_GROUPS.items():
        for side, pattern in (("into", "{}-eng"), ("from", "eng-{}")):
            if all(pattern.format(code) in directions for code in codes):
                row[f"{group}_{side}"] = fmean(directions[pattern.format(code)]["chrf"] for code in codes)
    return row | {key: scores["summary"][key] for key in ("supervised_chrf", "zero_shot_chrf", "zero_shot_off_target")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="TATOEBA")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs; set OMP_NUM_THREADS to match")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    corpora = [arguments.corpus / "supervised", arguments.corpus / "zero_shot"]
    work_directory = arguments.work.absolute()
    work_directory.mkdir(parents=True, exist_ok=True)
    for name in sorted({RUNS[name][0] for name in arguments.only}):
        prepare_data(corpora, work_directory, name)
    fine_tuned = [name for name in arguments.only if FINE_TUNING in RUNS[name][1]]
    from_scratch = [
        name for name in RUNS if name not in fine_tuned and (name in arguments.only or (name == "base" and fine_tuned))
    ]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for names in (from_scratch, fine_tuned):
            list(pool.map(lambda name: train_and_evaluate(corpora, work_directory, name), names))
    rows = [summarize_run(work_directory, name) for name in arguments.only]
    print(json.dumps(rows) if arguments.json else tabulate(rows, "keys", floatfmt=".3g"))


if __name__ == "__main__":
    main()
