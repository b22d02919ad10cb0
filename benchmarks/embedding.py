"""Compares `mmnmt specialize` with the pretrained encoder, ablations, translate-test and sentence-transformers.

    python -m benchmarks.embedding CORPUS [--mmnmt MODEL] [--work DIR] --json
    python -m benchmarks.embedding CORPUS --time specialize|embed --json

CORPUS contains {train,valid,test}.{LANGUAGE,intent}, aligned line by line. `cross_lingual` is the mean Acc@1 over all
ordered pairs of English and --languages; a --hard language is scored separately, to and from English.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.embedding_baseline import compare_speed, fine_tune_baseline
from benchmarks.embedding_data import LABELED_LANGUAGE, read_split, read_training_data
from mmnmt import Translator, UserError
from mmnmt.cpu import count_available_cores
from mmnmt.embedding.assess import embed_and_classify
from mmnmt.embedding.embedder import Embedder
from mmnmt.embedding.scores import (
    TestSet,
    compute_acc_at_1,
    compute_classifier_accuracies,
    compute_error_reduction,
    compute_probe_accuracy,
)
from mmnmt.embedding.settings import Settings
from mmnmt.embedding.specialize import specialize
from mmnmt.embedding.specialized_model import l2_normalize
from mmnmt.nn.hardware import configure_cpu_allocator

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ABLATIONS: dict[str, Settings] = {
    "specialized": Settings(),
    "classifier_only": Settings(centre_weight=0, adversarial_weight=0, self_training_weight=0),
    "no_discriminator": Settings(adversarial_weight=0),
    "no_centre_loss": Settings(centre_weight=0),
    "no_norm": Settings(norm=0),
    "no_self_training": Settings(self_training_weight=0),
}
ARMS = ["untuned", *ABLATIONS, "sentence_transformers", "float32"]
MMNMT_ARMS = ["translate_first", *(f"mmnmt_{arm}" for arm in ["untuned", *list(ABLATIONS)[:3]])]

Result = dict[str, Any]  # JSON whose keys depend on the arm


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("corpus", type=Path, metavar="CORPUS")
    add("--json", action="store_true", help="print one line of JSON")
    add("--encoder", default=DEFAULT_ENCODER, help="a sentence-transformers model")
    add("--mmnmt", type=Path, metavar="MODEL", help="add the translate-test and mmnmt encoder arms")
    add("--arms", nargs="+", choices=ARMS + MMNMT_ARMS, metavar="ARM", help=f"any of: {' '.join(ARMS + MMNMT_ARMS)}")
    add("--languages", nargs="+", default=["de", "es", "fr", "ja", "zh_TW"], help="main unlabeled languages")
    add("--hard", nargs="*", default=["sw", "ta"], help="unlabeled languages that are scored separately")
    add("--split", choices=["valid", "test"], default="test", help="use valid for hyperparameter search")
    add("--work", type=Path, metavar="DIR", help="cache models and scores here, and skip finished arms")
    add("--time", choices=["specialize", "embed"], help="measure only fine-tuning time or embedding throughput")
    add("--sentences", type=int, default=300, help="sentences per language, for --time embed")
    arguments = parser.parse_args(argv)
    if not arguments.mmnmt and set(arguments.arms or ()) & set(MMNMT_ARMS):
        parser.error(f"the arms {', '.join(MMNMT_ARMS)} require --mmnmt MODEL")
    return arguments


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, work_directory: Path) -> None:
        self.arguments, self.work_directory = arguments, work_directory
        self.main_languages = [LABELED_LANGUAGE, *arguments.languages]
        self.training_data = read_training_data(arguments.corpus, arguments.languages + arguments.hard)
        self.test_set = TestSet.from_examples(
            read_split(arguments.corpus, arguments.split, self.main_languages + arguments.hard)
        )

    def get_result(self, arm: str) -> Result:
        """Return the scores of `arm`, evaluating it unless they are cached."""
        path = self.work_directory / f"{arm}.{self.arguments.split}.json"
        if not path.exists():
            print(f"Running {arm}", file=sys.stderr)
            path.write_text(json.dumps(self._evaluate_arm(arm)))
        return json.loads(path.read_text())

    def get_model(self, arm: str) -> tuple[str, Result]:
        """Return the model ID or directory of `arm` and its fine-tuning time, fine-tuning it unless it is cached."""
        encoder = str(self.arguments.mmnmt) if arm.startswith("mmnmt_") else self.arguments.encoder
        if arm.endswith("untuned"):
            return encoder, {}
        directory, times_path = self.work_directory / arm, self.work_directory / f"{arm}.times.json"
        if not times_path.exists():
            data = self.training_data
            if arm == "sentence_transformers":
                fine_tune = partial(fine_tune_baseline, encoder, data, directory)
            else:
                settings = ABLATIONS[arm.removeprefix("mmnmt_")]
                fine_tune = partial(
                    specialize, encoder, data.sentences, data.labels, data.unlabeled, directory, settings
                )
            times_path.write_text(json.dumps(measure_time(fine_tune)))
        return str(directory), json.loads(times_path.read_text())

    def _evaluate_arm(self, arm: str) -> Result:
        name, times = self.get_model("specialized" if arm in ("float32", "translate_first") else arm)
        embedder = Embedder(name, compute_type="float32" if arm == "float32" else None)
        pooled = self._encode_test_set(arm, embedder)
        embeddings, predictions = embed_and_classify(embedder, pooled)
        result = (
            self._compute_accuracies(embeddings)
            | {"language_probe": compute_probe_accuracy(self.test_set, embeddings)}
            | times
        )
        if predictions is not None:
            result["classifier"] = compute_classifier_accuracies(self.test_set, predictions)
        if arm == "float32":
            cosines = (
                embeddings * embedder.compute_embeddings(self._encode_test_set("specialized", Embedder(name)))
            ).sum(1)
            result["cosine_to_int8"] = {
                "mean": float(cosines.mean()),
                "percentile_1": float(np.quantile(cosines, 0.01)),
            }
        elif embedder.specialized and arm != "translate_first":
            embeddings = l2_normalize(embedder.head.project_features(pooled))
            probe = compute_probe_accuracy(self.test_set, embeddings)
            result["no_intent_part"] = self._compute_accuracies(embeddings) | {"language_probe": probe}
        if arm.endswith(("untuned", "no_discriminator")):
            result["language_means"] = self._analyze_language_means(embeddings)
        return result

    def _encode_test_set(self, arm: str, embedder: Embedder) -> np.ndarray:
        path = self.work_directory / f"{arm}.{self.arguments.split}.npy"
        if not path.exists():
            np.save(
                path,
                embedder.encode_lines(self._translate_test_set() if arm == "translate_first" else self.test_set.texts),
            )
        return np.load(path)

    def _translate_test_set(self) -> list[str]:
        texts, is_non_english = np.array(self.test_set.texts, object), self.test_set.languages != LABELED_LANGUAGE
        texts[is_non_english] = Translator(self.arguments.mmnmt).translate(texts[is_non_english], to=LABELED_LANGUAGE)
        return texts.tolist()

    def _compute_accuracies(self, embeddings: np.ndarray, include_hard: bool = True) -> Result:
        indices = self.test_set.indices_by_language

        def score_pairs(codes: list[str]) -> dict[str, float]:
            return {
                f"{query}-{candidate}": compute_acc_at_1(self.test_set, embeddings, indices[query], indices[candidate])
                for query, candidate in permutations(codes, 2)
            }

        pairs = score_pairs(self.main_languages)
        hard_accuracies = {
            code: float(np.mean(list(score_pairs([LABELED_LANGUAGE, code]).values())))
            for code in self.arguments.hard * include_hard
        }
        return {"cross_lingual": float(np.mean(list(pairs.values()))), "hard": hard_accuracies, "pairs": pairs}

    def _analyze_language_means(self, embeddings: np.ndarray) -> Result:
        """Return the fraction of variance that the language means explain, and the Acc@1 after subtracting them."""
        centered, main_mask = embeddings.copy(), np.isin(self.test_set.languages, self.main_languages)
        for indices in self.test_set.indices_by_language.values():
            centered[indices] -= embeddings[indices].mean(0)
        variance_fraction = 1 - centered[main_mask].var(0).sum() / embeddings[main_mask].var(0).sum()
        return {
            "variance_share": float(variance_fraction),
            "removed": self._compute_accuracies(l2_normalize(centered), False)["cross_lingual"],
        }


def measure_time(function: Callable[[], None]) -> Result:
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    function()
    return {
        "seconds": round(time.perf_counter() - wall_start, 1),
        "cpu_seconds": round(time.process_time() - cpu_start, 1),
    }


def compare_arms(benchmark: Benchmark, arms: Sequence[str]) -> Result:
    results = {arm: benchmark.get_result(arm) for arm in arms}
    summary: Result = {"arms": results}
    for prefix in ("mmnmt_", ""):
        if {f"{prefix}untuned", f"{prefix}specialized"} <= results.keys():
            before, after = (results[prefix + arm]["cross_lingual"] for arm in ("untuned", "specialized"))
            summary[f"{prefix}error_reduction"] = compute_error_reduction(before, after)
    return summary


def format_table(summary: Result) -> str:
    rows = [
        {
            "arm": arm,
            "Acc@1": result["cross_lingual"],
            "no intent part": result.get("no_intent_part", {}).get("cross_lingual"),
            **result["hard"],
            "probe": result["language_probe"],
        }
        for arm, result in summary.pop("arms", {}).items()
    ]
    return "\n".join([tabulate(rows, "keys", floatfmt=".1%"), *(f"{name}: {value}" for name, value in summary.items())])


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmnmt").setLevel(logging.INFO)
    configure_cpu_allocator()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory if arguments.time else arguments.work or temporary_directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        benchmark = Benchmark(arguments, work_directory)
        if arguments.time == "embed":
            examples = read_split(arguments.corpus, "test", benchmark.test_set.codes, arguments.sentences)
            summary = compare_speed(arguments.encoder, list(dict.fromkeys(example.text for example in examples)))
        elif arguments.time:
            summary = benchmark.get_model("specialized")[1]
        else:
            summary = compare_arms(benchmark, arguments.arms or ARMS + MMNMT_ARMS * bool(arguments.mmnmt))
    summary = {"cores": count_available_cores(), **summary}
    print(json.dumps(summary) if arguments.json else format_table(summary))


if __name__ == "__main__":
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(str(error))
