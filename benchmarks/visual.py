"""Measures the gain from images in unsupervised translation, on a synthetic corpus and on Multi30k.

    python -m benchmarks.visual MULTI30K --json

Every variant is initialized from one model pretrained on text, and is scored at its best round-trip BLEU. A text-only
update costs a fraction of one with all losses, so that variant gets more updates. Neither corpus has real images, so
the results are not comparable with the paper's.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.commands import run_mmnmt
from benchmarks.visual_multi30k import write_multi30k_halves
from benchmarks.visual_synthetic import ConceptCounts, write_synthetic_corpus
from mmnmt.evaluation.evaluate import evaluate_model
from mmnmt.evaluation.metrics import Scorer
from mmnmt.evaluation.testsets import find_test_sets
from mmnmt.inference.translator import Translator
from mmnmt.storage.atomic import create_directory_atomically

COMMON_FLAGS = "--encoder-layers 2 --decoder-layers 2 --dropout 0 --warmup-updates 20 --valid-sentences 400"
VALIDATIONS_PER_RUN = 3


@dataclass(frozen=True)
class Stage:
    updates: int
    tokens_per_update: int
    lr: float

    def format_flags(self, scale: float) -> list[object]:
        updates = max(1, round(self.updates * scale))
        interval = -(-updates // VALIDATIONS_PER_RUN)
        return [
            "--max-update", updates, "--save-interval-updates", interval,
            "--tokens-per-update", self.tokens_per_update, "--max-tokens", self.tokens_per_update,
            "--lr", self.lr,
        ]  # fmt: skip


@dataclass(frozen=True)
class ExperimentConfig:
    feature_description: str
    prepare_flags: tuple[str, ...]
    flags: str  # training flags of every stage
    pretraining: Stage
    captioner: Stage
    text: Stage
    full: Stage
    cpt_epochs: float
    ablated_losses: tuple[str, ...]


EXPERIMENTS = {
    "world": ExperimentConfig(
        feature_description="noisy region features of synthetic scenes",
        prepare_flags=(),
        flags="--width 64 --feed-forward-width 128 --heads 2",
        pretraining=Stage(300, 1024, 8e-3),
        captioner=Stage(300, 1024, 8e-3),
        text=Stage(960, 512, 6e-3),
        full=Stage(240, 512, 6e-3),
        cpt_epochs=1,
        ablated_losses=("vse", "cbt", "cpt"),
    ),
    "multi30k": ExperimentConfig(
        feature_description="human labels of the objects in the English captions, more accurate than a detector's",
        prepare_flags=("--vocab-size", "4000"),
        flags="--width 96 --feed-forward-width 256 --heads 3 --muon-momentum 0.85 --adam-betas 0.8,0.98",
        pretraining=Stage(900, 1536, 6e-3),
        captioner=Stage(240, 1536, 6e-3),
        text=Stage(840, 1024, 4e-3),
        full=Stage(420, 1024, 4e-3),
        cpt_epochs=0.5,
        ablated_losses=(),
    ),
}


def train_variants(config: ExperimentConfig, work_directory: Path, scale: float) -> list[str]:
    """Train the stages that are not yet complete in `work_directory`, and return the names of the variants."""
    data, features, captions = (
        work_directory / "data",
        work_directory / "corpus" / "features",
        work_directory / "captions",
    )

    def train_stage(name: str, recipe: str, stage: Stage, *flags: object) -> None:
        if not (work_directory / f"{name}.done").exists():
            sizes = [*COMMON_FLAGS.split(), *config.flags.split(), *stage.format_flags(scale)]
            run_mmnmt(
                work_directory / f"{name}.log",
                "train",
                recipe,
                "--data",
                data,
                "--out",
                work_directory / name,
                *sizes,
                *flags,
            )
            (work_directory / f"{name}.done").touch()

    if not data.exists():
        run_mmnmt(
            work_directory / "data.log",
            "prepare",
            "--monolingual",
            work_directory / "corpus" / "text",
            *config.prepare_flags,
            "--out",
            data,
        )
    train_stage("pretrained", "unsupervised-pretraining", config.pretraining)
    init_flags = "--finetune-from-model", work_directory / "pretrained" / "checkpoint_best.pt"
    train_stage("text", "unsupervised-text", config.text, *init_flags)
    train_stage("captioner", "visual-captioner", config.captioner, *init_flags, "--features", features)
    if not captions.exists():
        run_mmnmt(
            work_directory / "captions.log",
            "visual",
            "captions",
            work_directory / "captioner",
            "--features",
            features,
            "--out",
            captions,
        )
    visual_flags = *init_flags, "--features", features, "--captions", captions, "--cpt-epochs", config.cpt_epochs
    train_stage("full", "visual-pivoting", config.full, *visual_flags)
    for loss in config.ablated_losses:
        train_stage(f"without_{loss}", "visual-pivoting", config.full, *visual_flags, f"--{loss}-weight", 0)
    return ["text", "full", *(f"without_{loss}" for loss in config.ablated_losses)]


def evaluate_run(run: Path, tests: Path, features: Path | None = None) -> dict[str, float]:
    """Evaluate `run` on `tests`, and return the BLEU of direction direction and the mean BLEU and chrF."""
    report = run / ("report-images" if features else "report")
    if not report.exists():
        evaluate_model(Translator(run), [str(tests)], report, features_directory=features)
    return _summarize_scores(json.loads((report / "scores.json").read_text())["directions"])


def score_copy_baseline(tests: Path, languages: Sequence[str]) -> dict[str, float]:
    test_sets, _ = find_test_sets([str(tests)], "test", languages, {(code, code): 1 for code in languages})
    return _summarize_scores(
        {test.name: Scorer(test.target).compute_scores(test.sources, *test.references) for test in test_sets}
    )


def _summarize_scores(directions: dict[str, dict[str, float]]) -> dict[str, float]:
    means = {metric: fmean(direction[metric] for direction in directions.values()) for metric in ("bleu", "chrf")}
    return {
        name: round(value, 2)
        for name, value in (means | {name: direction["bleu"] for name, direction in directions.items()}).items()
    }


def run_benchmark(
    config: ExperimentConfig, write_corpus: Callable[[Path], None], work_directory: Path, scale: float
) -> dict[str, Any]:
    corpus = work_directory / "corpus"
    if not corpus.exists():
        with create_directory_atomically(corpus) as directory:
            write_corpus(directory)
    variants, tests = train_variants(config, work_directory, scale), corpus / "pairs"
    results = {"copy": score_copy_baseline(tests, Translator(work_directory / "text").languages)} | {
        variant: evaluate_run(work_directory / variant, tests) for variant in variants
    }
    results["full_with_test_images"] = evaluate_run(work_directory / "full", tests, corpus / "features")
    results["captioner_with_test_images"] = evaluate_run(work_directory / "captioner", tests, corpus / "features")
    gain = round(results["full"]["bleu"] - results["text"]["bleu"], 2)
    return {"images": config.feature_description, "comparable_with_the_paper": False, **results, "bleu_gain": gain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "corpus", type=Path, help="train and valid in en and de, images/SPLIT.txt and images/frames.tsv"
    )
    parser.add_argument("--only", choices=EXPERIMENTS, help="run only this corpus")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every stage's updates")
    parser.add_argument("--work", type=Path, help="keep the runs here, and resume existing ones")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    writers: dict[str, Callable[[Path], None]] = {
        "world": partial(
            write_synthetic_corpus, concept_counts=ConceptCounts(), caption_count=4000, pair_count=500, seed=1
        )
    }
    results: dict[str, Any] = {}
    if (arguments.corpus / "images" / "frames.tsv").is_file():
        writers["multi30k"] = partial(write_multi30k_halves, arguments.corpus)
    elif arguments.only != "world":
        parser.error(f"{arguments.corpus} has no images/frames.tsv; pass Multi30k with its labels, or add --only world")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in [arguments.only] if arguments.only else EXPERIMENTS:
            work_directory = (arguments.work or Path(temporary_directory)) / f"{name}-{arguments.scale:g}"
            results[name] = run_benchmark(EXPERIMENTS[name], writers[name], work_directory, arguments.scale)
    if "world" in results:
        results["bleu_gain"] = results["world"]["bleu_gain"]
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
