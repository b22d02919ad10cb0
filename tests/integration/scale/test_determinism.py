import hashlib
import json
import resource
from collections import defaultdict
from functools import partial

import pytest

from benchmarks.scale_datasets import write_synthetic_dataset
from mmnmt.training.batch_builder import BatchBuilder
from tests.support import runs

SCHEDULE = "--lr-scheduler inverse_sqrt --warmup-updates 10 --initial-temperature 1 --temperature-updates 30"


def record_examples(directory):
    original = BatchBuilder.build_batches

    def record_and_build(builder, update):
        for batch in update.micro_batches:
            examples = builder.sampler.read_examples(batch)
            pairs = [examples.sources.tolist(), examples.targets.tolist(), examples.languages.tolist()]
            with (directory / f"examples.{runs.get_rank()}").open("a") as file:
                digest = hashlib.sha256(repr(pairs).encode()).hexdigest()
                print(json.dumps([batch.key[0], digest, sorted(set(pairs[2]))]), file=file)
        return original(builder, update)

    BatchBuilder.build_batches = record_and_build


def read_examples(directory, ranks="*"):
    """Return, for each update, its micro-batches as a digest and a list of target languages."""
    updates = defaultdict(list)
    for path in directory.glob(f"examples.{ranks}"):
        for update, *batch in map(json.loads, path.read_text().splitlines()):
            updates[update].append(batch)
    return {update: sorted(batches) for update, batches in updates.items()}


def train_and_record(data, run, world_size, max_update, flags, validate=False):
    arguments = runs.build_arguments(data, run, max_update, flags, validate)
    return runs.RankProcesses(world_size, arguments, partial(record_examples, run)).assert_success()


def test_resume_at_another_world_size_samples_the_same_examples(toy_data, tmp_path):
    resumed_run, reference_run, flags = (
        tmp_path / "resumed",
        tmp_path / "reference",
        f"{SCHEDULE} --directions ru-*,*-ru,en-fr",
    )
    train_and_record(toy_data, resumed_run, 2, 17, flags)
    train_and_record(toy_data, resumed_run, 1, 40, flags)
    train_and_record(toy_data, reference_run, 1, 40, flags)
    assert len(read_examples(resumed_run, 1)) == 17
    assert sorted(read_examples(reference_run)) == list(range(40))
    assert read_examples(resumed_run) == read_examples(reference_run)
    assert runs.compute_max_weight_difference(resumed_run, reference_run) < 2e-5  # one step is 1e-3


@pytest.mark.parametrize(("world_size", "optimizer"), [(1, "adamw"), (3, "muon")])  # from 3, summation order matters
def test_resume_at_the_same_world_size_is_bit_exact_with_dropout(toy_data, tmp_path, world_size, optimizer):
    flags = f"{SCHEDULE} --dropout 0.3 --optimizer {optimizer}"
    for name, updates in [("resumed", 17), ("resumed", 40), ("reference", 40)]:
        train_and_record(toy_data, tmp_path / name, world_size, updates, flags)
    assert runs.compute_max_weight_difference(tmp_path / "resumed", tmp_path / "reference") == 0


def test_languages_missing_from_one_rank_or_from_all(toy_data, tmp_path):
    flags = "--tokens-per-update 128 --directions *-en,en-de,en-fr"  # one target a rank; Russian is never one
    train_and_record(toy_data, tmp_path / "two", 2, 10, flags, validate=True)
    first, second = read_examples(tmp_path / "two", 0), read_examples(tmp_path / "two", 1)
    assert any(first[update][0][1] != second[update][0][1] for update in range(10))
    assert (
        runs.compute_max_weight_difference(tmp_path / "two", runs.run_training(toy_data, tmp_path / "one", 10, flags))
        < 2e-5
    )


def limit_open_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def test_400_directions_and_25_billion_pairs_under_ulimit_256(tmp_path):
    write_synthetic_dataset(tmp_path / "data", 25 * 10**9, 400)
    try:
        for updates in (1, 2):
            arguments = runs.build_arguments(
                tmp_path / "data", tmp_path / "run", updates, "--max-tokens 2048 --tokens-per-update 8k"
            )
            runs.RankProcesses(1, arguments, limit_open_files).assert_success()
    finally:
        (tmp_path / "data" / "train.tokens").unlink()  # sparse, but terabytes to a tool that copies it
    directions = runs.load_checkpoint(tmp_path / "run")["task_state"]["directions"]
    assert len(directions) == 400
    assert max(direction["pairs"] for direction in directions) > 2**31
    assert sum(direction["pairs"] for direction in directions) == pytest.approx(50 * 10**9)
