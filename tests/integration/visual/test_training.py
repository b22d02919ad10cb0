"""The objectives and the visual losses through fairseq-train."""

import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq_cli import generate

from mmnmt.data.dataset import BinarizedDataset
from mmnmt.errors import UserError
from mmnmt.visual.store import Features
from tests.support import runs
from tests.support.sentences import write_lines

MONOLINGUAL_FLAGS = "--objectives mass,denoising,captions,backtranslation"
SIZE_FLAGS = "--tokens-per-update 128 --valid-sentences 1"


@pytest.fixture
def visual_flags(synthetic_corpus, tmp_path):
    """Flags that enable every visual loss. Some captions are empty, as a captioner's repetitive outputs are."""
    names = Features(synthetic_corpus / "features").names
    write_lines(tmp_path / "captions" / "captions.images", names)
    for code in ("qaa", "qab"):
        lines = (synthetic_corpus / "text" / f"train.{code}").read_text().splitlines()
        write_lines(
            tmp_path / "captions" / f"captions.{code}", [lines[row % 600] * (row % 9 > 0) for row in range(len(names))]
        )
    weights = "--vse-weight 1 --cbt-weight 1 --cpt-weight 1 --cpt-epochs 0.02"
    return f"--features {synthetic_corpus / 'features'} --captions {tmp_path / 'captions'} {weights} {SIZE_FLAGS}"


def read_history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def test_all_objectives_are_invariant_to_world_size_and_resume(synthetic_corpus, visual_flags, tmp_path):
    """At --image-dropout 0.95 some micro-batches have no image, and their rank must still produce all gradients."""
    flags, data = f"{visual_flags} {MONOLINGUAL_FLAGS},pairs --image-dropout 0.95", synthetic_corpus / "data"
    runs.RankProcesses(2, runs.build_arguments(data, tmp_path / "resumed", 3, flags)).assert_success()
    resumed, uninterrupted = (
        runs.run_training(data, tmp_path / name, 5, flags) for name in ("resumed", "uninterrupted")
    )
    assert runs.compute_max_weight_difference(resumed, uninterrupted) < 2e-5


def test_ranks_without_images_produce_all_gradients(synthetic_corpus, tmp_path):
    flags = f"--features {synthetic_corpus / 'features'} --image-dropout 1 {SIZE_FLAGS}"
    runs.RankProcesses(2, runs.build_arguments(synthetic_corpus / "data", tmp_path / "run", 2, flags)).assert_success()


def test_unsupervised_objectives_do_not_use_sentence_pairs(synthetic_corpus, visual_flags, tmp_path):
    shuffled = BinarizedDataset(shutil.copytree(synthetic_corpus / "data", tmp_path / "data"))
    for split in shuffled.splits.values():
        ids = np.memmap(split.path, split.dtype, "r+")
        for group in split.directions[0].pair.buckets:
            records = ids[group.offset :][: group.record_count * 2 * group.padded_length].reshape(
                group.record_count, 2, -1
            )
            records[:, 1] = np.roll(records[:, 1], 1, axis=0)
        ids.flush()

    def train_on_both_datasets(name, flags):
        directories = synthetic_corpus / "data", shuffled.directory
        return [
            runs.run_training(data, tmp_path / f"{name}{index}", 2, flags, validate=True)
            for index, data in enumerate(directories)
        ]

    first, second = train_on_both_datasets("unsupervised", f"{visual_flags} {MONOLINGUAL_FLAGS}")
    assert runs.compute_max_weight_difference(first, second) == 0
    assert read_history(first)[0]["directions"] == read_history(second)[0]["directions"]
    assert read_history(first)[0]["groups"].keys() == {"mass", "denoising", "captions", "round_trip"}
    assert (
        runs.compute_max_weight_difference(*train_on_both_datasets("supervised", f"{SIZE_FLAGS} --objectives pairs"))
        > 1e-4
    )


def test_default_objectives_mix_pairs_with_images_and_monolingual_text(synthetic_corpus, tmp_path):
    run = runs.run_training(
        synthetic_corpus / "data",
        tmp_path,
        2,
        f"--features {synthetic_corpus / 'features'} {SIZE_FLAGS} --weight-decay 0",
        validate=True,
    )
    state = runs.load_checkpoint(run)
    fractions = {
        (direction["source"], direction["target"]): direction["share"]
        for direction in state["task_state"]["directions"]
    }
    assert fractions["qaa", "qab"] == pytest.approx(0.375) and fractions["qaa", "qaa"] == pytest.approx(0.125, abs=0.01)
    assert not torch.all(state["model"]["transformer.object_encoder.norm.weight"] == 1)
    assert read_history(run)[0]["loss"] == read_history(run)[0]["groups"]["supervised"]["loss"]


def test_fairseq_generate_uses_features(synthetic_corpus, tmp_path, capsys):
    image_flags = ["--features", str(synthetic_corpus / "features")]
    run = runs.run_training(synthetic_corpus / "data", tmp_path, 1, f"{' '.join(image_flags)} {SIZE_FLAGS}")

    def generate_hypotheses(flags):
        arguments = (
            f"--task mmnmt --path {run}/checkpoint_last.pt --gen-subset valid -t qab --cpu --beam 2 --max-len-b 3"
        )
        with mock.patch.object(sys, "argv", ["generate", str(synthetic_corpus / "data"), *arguments.split(), *flags]):
            generate.cli_main()
        return [line for line in capsys.readouterr().out.splitlines() if line.startswith("H-")]

    assert len(multimodal := generate_hypotheses(image_flags)) == 60 and multimodal != generate_hypotheses([])


def test_adding_images_to_text_model_requires_finetune_from_model(synthetic_corpus, tmp_path):
    text_run, image_flags = (
        runs.run_training(synthetic_corpus / "data", tmp_path / "text", 1, SIZE_FLAGS),
        f"--features {synthetic_corpus / 'features'} {SIZE_FLAGS}",
    )
    with pytest.raises(UserError, match="--finetune-from-model"):
        runs.run_training(synthetic_corpus / "data", text_run, 2, image_flags)
    multimodal = runs.run_training(
        synthetic_corpus / "data",
        tmp_path / "multimodal",
        1,
        f"{image_flags} --finetune-from-model {text_run}/checkpoint_last.pt",
    )
    assert 0 < runs.compute_max_weight_difference(text_run, multimodal) < 2e-3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vse-weight 1", "--vse-weight requires --features"),
        ("--objectives captions", "requires --features"),
        ("--features {features} --cpt-weight 1", "require --captions"),
        ("--features {features} --captions {features}", "no effect"),
        ("--features {features} --object-width 3", "dimension 3, got 64"),
        ("--features {data}", "create image features with"),
        ("--objectives mass --backtranslation-start 0", "requires `pairs`"),
    ],
)
def test_train_rejects_inconsistent_visual_flags(synthetic_corpus, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        runs.run_training(
            synthetic_corpus / "data",
            tmp_path,
            1,
            flags.format(features=synthetic_corpus / "features", data=synthetic_corpus / "data"),
        )


@pytest.mark.parametrize(
    ("flags", "message"), [("--objectives mass", "no monolingual text"), ("--features {}", "has no images")]
)
def test_train_rejects_missing_monolingual_text_or_images(toy_data, synthetic_corpus, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        runs.run_training(toy_data, tmp_path, 1, flags.format(synthetic_corpus / "features"))
