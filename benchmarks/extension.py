"""Compares adding a language to a trained model with training from scratch and with simpler fine-tuning baselines.

    python -m benchmarks.extension TATOEBA [--parent RUN] [--work DIR] [--json]

TATOEBA contains `supervised` and `new_languages`. Without --parent, the `tatoeba` recipe first trains a parent on
`supervised`. Each language pair of `new_languages` is added separately, in both modes. The ablations use the recipe of
`adapt`. Scores are means over both directions of the test set, at beam size 4. Steps whose output exists in --work are
skipped, so the command can be resumed.
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from benchmarks.commands import run_mmnmt
from mmnmt.checkpoint.stored import open_model
from mmnmt.corpus.bitext import Bitext
from mmnmt.corpus.discovery import find_bitexts

SCRATCH_RECIPE = Path(__file__).with_name("extension_scratch.yaml")
VARIANTS = {  # name -> (flags of `extend`, the variant whose recipe is used, additional training flags)
    "adapt": ("--mode adapt", "adapt", ""),
    "early": ("--mode adapt", "adapt", "--max-update {0} --warmup-updates 2 --dropout 0"),
    "grow": ("--mode grow", "grow", ""),
    "parent_vocabulary": ("--new-pieces 0 --old-share 0", "adapt", "--old-share 0"),
    "random_rows": ("--mode adapt --new-rows random", "adapt", ""),
}
EARLY_UPDATE_FRACTION = 0.04  # of the updates that training from scratch needs to reach its best checkpoint
PARENT_TEST_LINES = 20  # lines used from each of the parent's test sets


class Experiment:
    def __init__(self, corpus: Path, work_directory: Path, parent: Path | None) -> None:
        self.new_corpus, self.work_directory = corpus / "new_languages", work_directory
        self.parent = parent or work_directory / "parent"
        if parent is None:
            data = self.run_step("data", "prepare", corpus / "supervised", "--recipe", "small")
            run_mmnmt(work_directory / "parent.log", "train", "tatoeba", "--data", data, "--out", self.parent)
        self.parent_tests = work_directory / "old_tests"
        if not self.parent_tests.exists():
            _write_first_lines(
                [bitext for bitext in find_bitexts([corpus / "supervised"]) if bitext.split == "test"],
                self.parent_tests,
            )

    def run_step(self, name: str, *arguments: object) -> Path:
        """Run an `mmnmt` command with the output directory `name`, unless that exists. Returns the directory."""
        if not (self.work_directory / name).exists():
            run_mmnmt(
                self.work_directory / f"{name.partition('/')[0]}.log", *arguments, "--out", self.work_directory / name
            )
        return self.work_directory / name

    def train_and_evaluate(self, name: str, pair: Bitext, recipe: Path, data: Path, *flags: object) -> dict[str, float]:
        run, (first, second) = self.work_directory / name, pair.languages
        if not (run / "scores").exists():
            run_mmnmt(self.work_directory / f"{name}.log", "train", recipe, "--data", data, "--out", run, *flags)
        scores = self.run_step(
            f"{name}/scores", "evaluate", run, self.new_corpus, "--directions", f"{first}-{second},{second}-{first}"
        )
        best = max(open_model(run).history, key=lambda entry: entry["chrf"])
        return {
            "updates": best["update"],
            **{key: _read_summary(scores)[f"supervised_{key}"] for key in ("bleu", "chrf")},
        }

    def train_from_scratch(self, pair: Bitext) -> dict[str, float]:
        name = "-".join(pair.languages)
        # A small corpus scores best with a small vocabulary.
        vocab_size = min(max(sum(1 for _ in pair.read_pairs()) // 3, 1000), 8000)
        data = self.run_step(f"{name}-data", "prepare", self.new_corpus, "--pairs", name, "--vocab-size", vocab_size)
        return self.train_and_evaluate(f"{name}-scratch", pair, SCRATCH_RECIPE, data)

    def train_extension(self, pair: Bitext, variant: str, early_updates: int) -> dict[str, float]:
        name, (flags, recipe_variant, training_flags) = "-".join(pair.languages), VARIANTS[variant]
        run = self.run_step(
            f"{name}-{variant}", "extend", self.parent, self.new_corpus, "--pairs", name, *flags.split()
        )
        recipe = self.work_directory / f"{name}-{recipe_variant}" / "recipe.yaml"
        return self.train_and_evaluate(
            run.name, pair, recipe, run / "data", *training_flags.format(early_updates).split()
        )

    def score_parent_directions(self, run: Path, name: str) -> float:
        return _read_summary(self.run_step(name, "evaluate", run, self.parent_tests, "--beam", 1))["supervised_chrf"]

    def compare_variants(self, pair: Bitext) -> dict[str, Any]:
        name, results = "-".join(pair.languages), {"scratch": self.train_from_scratch(pair)}
        results |= {
            variant: self.train_extension(
                pair, variant, max(3, int(EARLY_UPDATE_FRACTION * results["scratch"]["updates"]))
            )
            for variant in VARIANTS
        }
        return {
            **results,
            "old_chrf": self.score_parent_directions(self.work_directory / f"{name}-grow", f"{name}-grow/old_scores"),
        }


def _write_first_lines(tests: Sequence[Bitext], directory: Path) -> None:
    directory.mkdir()
    for test in tests:
        sides = zip(*list(test.read_pairs())[:PARENT_TEST_LINES], strict=True)
        for language, lines in zip(test.languages, sides, strict=True):
            text = "".join(f"{line}\n" for line in lines)
            (directory / f"test.{'-'.join(test.languages)}.{language}").write_text(text, encoding="utf-8")


def _read_summary(scores: Path) -> dict[str, float]:
    return json.loads((scores / "scores.json").read_text(encoding="utf-8"))["summary"]


def run_benchmark(corpus: Path, work_directory: Path, parent: Path | None, jobs: int) -> dict[str, Any]:
    experiment = Experiment(corpus, work_directory, parent)
    pairs = [bitext for bitext in find_bitexts([experiment.new_corpus]) if bitext.split == "train"]
    with ThreadPoolExecutor(jobs) as pool:
        results = dict(
            zip(("-".join(pair.languages) for pair in pairs), pool.map(experiment.compare_variants, pairs), strict=True)
        )
    bleu = {variant: fmean(row[variant]["bleu"] for row in results.values()) for variant in ("scratch", *VARIANTS)}
    parent_chrf = experiment.score_parent_directions(experiment.parent, "parent_scores")
    return {
        "languages": results,
        "mean_bleu": bleu,
        "parent_old_chrf": parent_chrf,
        "old_chrf_loss": max(parent_chrf - row["old_chrf"] for row in results.values()),
        "early_gain": bleu["early"] - bleu["scratch"],
        "grow_gain": bleu["grow"] - bleu["scratch"],
        "bleu_gain": bleu["adapt"] - bleu["scratch"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="TATOEBA")
    parser.add_argument("--parent", type=Path, metavar="RUN", help="a model trained on `supervised`")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keep the runs here (default: a temporary directory)")
    parser.add_argument(
        "--jobs", type=int, default=1, help="language pairs to run in parallel; set OMP_NUM_THREADS to match"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (arguments.work or Path(temporary_directory)).absolute()
        work_directory.mkdir(parents=True, exist_ok=True)
        results = run_benchmark(arguments.corpus, work_directory, arguments.parent, arguments.jobs)
    rows = [
        {"pair": name, "variant": variant, **scores}
        for name, variants in results["languages"].items()
        for variant, scores in variants.items()
        if isinstance(scores, dict)
    ]
    totals = [(name, value) for name, value in results.items() if isinstance(value, float)]
    print(json.dumps(results) if arguments.json else f"{tabulate(rows, 'keys', floatfmt='.1f')}\n\n{tabulate(totals)}")


if __name__ == "__main__":
    main()
