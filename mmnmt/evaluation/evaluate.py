"""Implements `mmnmt evaluate`: translates the test sets, scores them and writes the output directory."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from mmnmt.corpus.languages import get_lid_name, normalize_language_code
from mmnmt.corpus.lines import read_lines
from mmnmt.errors import UserError
from mmnmt.evaluation.groups import assign_groups
from mmnmt.evaluation.metrics import SpBleuTokenizer
from mmnmt.evaluation.records import SCORES_FILE, SCORES_FORMAT, BaselineManifest, EvaluationResult
from mmnmt.evaluation.report import render_report
from mmnmt.evaluation.scoring import aggregate_groups, score_direction, summarize_groups
from mmnmt.evaluation.tables import format_skipped_notes
from mmnmt.evaluation.testsets import TestSet, find_test_sets
from mmnmt.inference.translator import Translator
from mmnmt.nn.config import ModelConfig
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.storage.manifest import read_manifest
from mmnmt.visual.store import Features

logger = logging.getLogger(__name__)

REPORT_FILE, DIRECT_DIRECTORY, PIVOT_DIRECTORY = "report.html", "translations", "pivot"

type Hypotheses = dict[str, list[str]]  # direction name -> one hypothesis per source line


class SourceLine(NamedTuple):
    text: str
    language: str
    image_name: str  # empty without an image


def evaluate_model(
    translator: Translator,
    tests: Sequence[str],
    output_directory: Path,
    *,
    split: str = "test",
    directions: str | None = None,
    beam_size: int = 4,
    protect: bool = True,
    pivot: str | None = None,
    baseline_directory: Path | None = None,
    spbleu_model: Path | None = None,
    features_directory: Path | None = None,
) -> EvaluationResult:
    """Score `translator` on `tests`, create `output_directory` atomically, and return the content of its `scores.json`.

    `tests`, `split` and `directions` are as in `find_test_sets`. With `pivot`, each direction that does not contain
    that language is also translated through it. `baseline_directory` is the output of an earlier evaluation,
    `spbleu_model` a SentencePiece model, and `features_directory` a store of image features. `protect` is as in
    `Translator.translate`.
    """
    with create_directory_atomically(output_directory) as temporary_directory:
        # Validate all inputs before translating.
        spbleu_tokenizer = SpBleuTokenizer(spbleu_model) if spbleu_model else None
        model = translator.model
        pair_counts = {(stats["source"], stats["target"]): stats["pairs"] for stats in model.directions}
        pivot = None if pivot is None else translator.resolve_pivot(pivot)
        test_sets, skipped = find_test_sets(tests, split, translator.languages, pair_counts, directions)
        for note in format_skipped_notes(skipped):
            logger.warning("%s", note)
        feature_store = Features(features_directory) if features_directory else None
        sources = {test_set.name: _read_sources(test_set, feature_store, model.config) for test_set in test_sets}
        baseline = _read_baseline(baseline_directory, test_sets) if baseline_directory else {}

        logger.info("translating %d test lines", sum(map(len, sources.values())))
        direct, pivoted = _translate_test_sets(translator, test_sets, sources, pivot, beam_size, protect, feature_store)
        _write_hypotheses(temporary_directory / DIRECT_DIRECTORY, direct)
        _write_hypotheses(temporary_directory / PIVOT_DIRECTORY, pivoted)

        groups = assign_groups(pair_counts, [(test_set.source, test_set.target) for test_set in test_sets])
        results, direction_scores = [], {}
        for test_set in tqdm(test_sets, desc="scoring", unit="direction", disable=None):
            name, direction_groups = test_set.name, groups[test_set.source, test_set.target]
            hypotheses = direct[name], pivoted.get(name), baseline.get(name)
            results.append(score_direction(test_set, direction_groups, *hypotheses, spbleu_tokenizer))
            direction_scores[name] = results[-1].to_record()
        group_scores = aggregate_groups(results)
        scores: EvaluationResult = {
            "format": SCORES_FORMAT,
            "model": str(model.path),
            "tests": list(tests),
            "split": split,
            "beam": beam_size,
            "protect": protect,
            "pivot": pivot,
            "features": str(features_directory) if features_directory else None,
            "baseline": str(baseline_directory) if baseline_directory else None,
            "identifier": get_lid_name(),
            "summary": summarize_groups(group_scores),
            "groups": group_scores,
            "directions": direction_scores,
            "skipped": skipped,
        }
        (temporary_directory / SCORES_FILE).write_text(json.dumps(scores, indent=1) + "\n", encoding="utf-8")
        report = render_report(scores, results, model.directions, model.history)
        (temporary_directory / REPORT_FILE).write_text(report, encoding="utf-8")
    logger.info("wrote %s and %s", output_directory / SCORES_FILE, output_directory / REPORT_FILE)
    return scores


def _read_sources(test_set: TestSet, feature_store: Features | None, config: ModelConfig) -> list[SourceLine]:
    """Return the source lines of `test_set`, with their validated image names if there is a `feature_store`."""
    if feature_store is None:
        return [SourceLine(text, test_set.source, "") for text in test_set.sources]
    config.check_image_feature_dim(feature_store.feature_dim)
    if not test_set.read_image_names:
        raise UserError(f"{test_set.origin} has no image list such as test.images; add one, or omit --features")
    image_names = test_set.read_image_names()
    feature_store.get_indices(image_names)  # raises UserError for an unknown name
    return [SourceLine(text, test_set.source, name) for text, name in zip(test_set.sources, image_names, strict=True)]


def _translate_test_sets(
    translator: Translator,
    test_sets: Sequence[TestSet],
    sources: Mapping[str, Sequence[SourceLine]],
    pivot: str | None,
    beam_size: int,
    protect: bool,
    feature_store: Features | None,
) -> tuple[Hypotheses, Hypotheses]:
    """Return the direct and the pivot translations of `sources`, which is keyed by test set name.

    The model is conditioned on the target language only, so all lines for one target share batches. Each target is
    loaded once and each distinct line is decoded once for it, which a `translate(pivot=...)` call per direction would
    not achieve.
    """
    pivoted = [test_set for test_set in test_sets if pivot not in (None, test_set.source, test_set.target)]
    targets = {test_set.target for test_set in test_sets} | ({pivot} if pivoted and pivot else set())
    translations: dict[str, dict[SourceLine, str]] = {}  # by target language

    def get_pivot_outputs(test_set: TestSet) -> list[SourceLine]:
        assert pivot
        return [line._replace(text=translations[pivot][line], language=pivot) for line in sources[test_set.name]]

    pivot_first = sorted(targets, key=lambda target: (target != pivot, target))
    for target in tqdm(pivot_first, desc="translating", unit="language", disable=None):
        inputs = [sources[test_set.name] for test_set in test_sets if test_set.target == target]
        inputs += [sources[test_set.name] for test_set in pivoted if target == pivot]
        inputs += [get_pivot_outputs(test_set) for test_set in pivoted if test_set.target == target]
        lines = list(dict.fromkeys(line for group in inputs for line in group))
        images = feature_store.images([line.image_name for line in lines]) if feature_store else None
        texts = [(line.text, line.language) for line in lines]
        outputs = translator.translate_mixed(texts, target, beam_size, images, protect)
        translations[target] = dict(zip(lines, outputs, strict=True))

    def get_hypotheses(test_set: TestSet, lines: Sequence[SourceLine]) -> list[str]:
        return [translations[test_set.target][line] for line in lines]

    return (
        {test_set.name: get_hypotheses(test_set, sources[test_set.name]) for test_set in test_sets},
        {test_set.name: get_hypotheses(test_set, get_pivot_outputs(test_set)) for test_set in pivoted},
    )


def _write_hypotheses(directory: Path, hypotheses: Hypotheses) -> None:
    for direction, lines in hypotheses.items():
        directory.mkdir(exist_ok=True)
        (directory / f"{direction}.txt").write_bytes("".join(f"{line}\n" for line in lines).encode())


def _read_baseline(directory: Path, test_sets: Sequence[TestSet]) -> Hypotheses:
    """Return the hypotheses in `directory` for the directions that it shares with `test_sets`.

    Raises `UserError` if there are none, or if a shared direction was scored on different text.
    """
    hint = "set --baseline to the --out directory of an earlier `mmnmt evaluate`"
    stored = read_manifest(directory / SCORES_FILE, BaselineManifest, SCORES_FORMAT, hint)["directions"]
    names = {
        (normalize_language_code(key["source"]), normalize_language_code(key["target"])): name
        for name, key in stored.items()
    }
    hypotheses = {}
    for test_set in test_sets:
        languages = normalize_language_code(test_set.source), normalize_language_code(test_set.target)
        if (name := test_set.name if test_set.name in stored else names.get(languages)) is None:
            continue
        if stored[name]["checksum"] != test_set.checksum:
            raise UserError(
                f"--baseline {directory} was scored on different text for {test_set.name}; "
                "evaluate it again with these test sets and this --split"
            )
        path = directory / DIRECT_DIRECTORY / f"{name}.txt"
        lines = hypotheses[test_set.name] = list(read_lines(path))
        if len(lines) != len(test_set.sources):
            raise UserError(
                f"{path} has {len(lines)} lines, expected {len(test_set.sources)}; evaluate the baseline again"
            )
    if not hypotheses:
        raise UserError(f"--baseline {directory} has none of these directions; evaluate it again with these test sets")
    if len(hypotheses) < len(test_sets):
        logger.warning("the baseline has %d of %d directions; gains cover only those", len(hypotheses), len(test_sets))
    return hypotheses
