"""The augmentation flags, through the real fairseq-train."""

import re

import pytest

from mmnmt.data.dataset import BinarizedDataset
from mmnmt.errors import UserError
from mmnmt.nn.transformer import Transformer
from tests.support import runs

FLAGS = "--uppercase-prob 0.3 --titlecase-prob 0.2 --copy-prob 0.5"


def test_augmented_run_resumes_at_another_world_size(toy_data, tmp_path):
    runs.RankProcesses(2, runs.build_arguments(toy_data, tmp_path / "resumed", 3, FLAGS)).assert_success()
    resumed = runs.run_training(toy_data, tmp_path / "resumed", 6, FLAGS)
    reference = runs.run_training(toy_data, tmp_path / "reference", 6, f"{FLAGS} --num-workers 3")
    plain = runs.run_training(toy_data, tmp_path / "plain", 6)
    assert runs.compute_max_weight_difference(resumed, reference) < 2e-5  # one step is 1e-3
    assert runs.compute_max_weight_difference(plain, reference) > 1e-3


def test_backtranslated_pairs_are_augmented(toy_data, tmp_path, monkeypatch):
    batches, pack_examples = [], Transformer.pack_examples
    monkeypatch.setattr(Transformer, "pack_examples", lambda *args: (batches.append(args[1]), pack_examples(*args))[1])
    runs.run_training(toy_data, tmp_path, 1, "--copy-prob 1 --backtranslation-start 0 --backtranslation-share 1")
    vocabulary = BinarizedDataset(toy_data).vocabulary
    targets = [line for examples in batches for line in vocabulary.decode(examples.targets.tolist())]
    assert targets and all(re.search("[0-9A-Z]", line) for line in targets)  # the toy corpus has neither


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--copy-prob 1.5", r"--copy-prob must be in \[0, 1\], got 1.5"),
        ("--titlecase-prob nan", r"--titlecase-prob must be in \[0, 1\], got nan"),
        ("--uppercase-prob 0.6 --titlecase-prob 0.6", "must be at most 1, got 1.2"),
    ],
)
def test_train_rejects_invalid_probabilities(toy_data, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        runs.run_training(toy_data, tmp_path, 1, flags)
