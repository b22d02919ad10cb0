"""Start-up time and memory against corpus size, data loading throughput, and the memory of a large update.

    python -m benchmarks.scale --json

Each measurement is a new process that runs the real fairseq-train on one CPU rank, with a very small model. Time is
measured from the end of the imports until the first batch is in memory. Memory is the growth of private memory (Linux's
RssAnon) since the imports. Mapped corpus pages are excluded: all ranks share them, and the kernel can evict them.
In the output, "ours" is mmnmt and "stock" is upstream fairseq.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from benchmarks.scale_datasets import (
    MAX_DENSE_PAIRS,
    list_private_use_languages,
    write_fairseq_dataset,
    write_synthetic_dataset,
)
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import Mixture
from mmnmt.data.sampler import BatchSampler
from mmnmt.data.sizing import UpdateSize, parse_token_count

DIRECTION_COUNT = 200
COMPARED_PAIR_COUNT = 10_000_000  # the corpus size at which the start-up ratio is reported
SHARED_FLAGS = """--cpu --distributed-world-size 1 --optimizer adam --lr 1e-4 --max-tokens 4096 --sampling-temperature 5
    --encoder-layers 1 --decoder-layers 1 --dropout 0 --disable-validation --no-epoch-checkpoints --log-format none"""
MMNMT_FLAGS = """--user-dir mmnmt --task mmnmt --criterion mmnmt --arch mmnmt_tiny --width 16 --feed-forward-width 16
    --heads 1 --precision fp32"""
UPSTREAM_FLAGS = """--task translation_multi_simple_epoch --sampling-method temperature --encoder-langtok tgt
    --criterion label_smoothed_cross_entropy --arch transformer --share-all-embeddings --encoder-embed-dim 16
    --decoder-embed-dim 16 --encoder-ffn-embed-dim 16 --decoder-ffn-embed-dim 16 --encoder-attention-heads 1
    --decoder-attention-heads 1 --num-workers 0"""
PRELOADED_MODULES = [
    "fairseq_cli.train",
    "mmnmt.tasks.translation",
    "mmnmt.fairseq_integration.processes",
    "torch._dynamo",
]


def read_memory_megabytes(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) / 1024


def _measure_training(flags: list[str], results: Connection) -> None:
    """Run fairseq-train with `flags` and send its measurements to `results`. The forkserver has done the imports."""
    import torch
    from fairseq.trainer import Trainer
    from fairseq_cli.train import cli_main

    from mmnmt.fairseq_integration.trainer import Trainer as MmnmtTrainer

    measurement: dict[str, float] = {}
    trainer_class: Any = MmnmtTrainer if "mmnmt" in flags else Trainer
    train_step = trainer_class.train_step

    def run_timed_step(trainer: Any, samples: list, **kwargs: Any) -> Any:
        if isinstance(trainer, MmnmtTrainer):  # its micro-batches hold only indices until they are read
            trainer.data.sampler.read_examples(samples[0].micro_batches[0])
        ready, before = time.perf_counter(), trainer.get_num_updates()
        measurement.update(
            seconds=ready - start, megabytes=read_memory_megabytes("RssAnon") - initial_megabytes, updates_before=before
        )
        logging_output = train_step(trainer, samples, **kwargs)
        measurement.update(update_seconds=time.perf_counter() - ready, tokens=logging_output["sample_size"])
        measurement.update(peak_megabytes=read_memory_megabytes("VmHWM") - read_memory_megabytes("RssFile"))
        return logging_output

    trainer_class.train_step = run_timed_step
    torch.serialization.add_safe_globals([argparse.Namespace])  # upstream's checkpoints hold a Namespace
    sys.argv = ["fairseq-train", *flags]
    start, initial_megabytes = time.perf_counter(), read_memory_megabytes("RssAnon")
    cli_main()
    results.send(measurement)


def measure_update(flags: list[str], run_directory: Path, update: int) -> dict[str, float]:
    """Run update number `update` of the run in `run_directory`, in a new process, and return its measurements."""
    os.environ["LOGLEVEL"] = "ERROR"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    flags = [*flags, *SHARED_FLAGS.split(), "--save-dir", str(run_directory), "--max-update", str(update)]
    process = context.Process(target=_measure_training, args=(flags, sender))
    process.start()
    process.join()
    if process.exitcode != 0:
        raise ChildProcessError(f"fairseq-train ended with status {process.exitcode}")
    measurement = receiver.recv()
    assert measurement["updates_before"] == update - 1
    return measurement


def measure_start_and_resume(flags: list[str], run_directory: Path) -> dict[str, float]:
    first, resumed = measure_update(flags, run_directory, 1), measure_update(flags, run_directory, 2)
    memory = max(first["megabytes"], resumed["megabytes"])
    return {"first_batch_seconds": first["seconds"], "resume_seconds": resumed["seconds"], "megabytes": memory}


def measure_loader_throughput(directory: Path, update_count: int = 4) -> float:
    """Return the target tokens per second that one thread samples and reads from the data in `directory`."""
    dataset = BinarizedDataset(directory)
    split = dataset.get_split("train")
    mixture = Mixture(np.array([direction.pair.record_count for direction in split.directions]), 5)
    size = UpdateSize.from_max_tokens(parse_token_count("4M"), 4096, 32, 1)
    sampler = BatchSampler(split, split.directions, dataset.vocabulary.languages, mixture, size, seed=1)
    state, tokens, start = sampler.initial_state, 0, time.perf_counter()
    for _ in range(update_count):
        batches, state = sampler.sample_update(state)
        tokens += sum(sampler.read_examples(batch).target_token_count for batch in batches)
    return tokens / (time.perf_counter() - start)


def measure_dataset(directory: Path, pairs: int, with_baseline: bool) -> dict[str, Any]:
    vocabulary = write_synthetic_dataset(directory / "mmnmt", pairs, DIRECTION_COUNT)
    row: dict[str, Any] = {"pairs": pairs, "sparse": pairs > MAX_DENSE_PAIRS, "stock": None}
    row["ours"] = measure_start_and_resume([str(directory / "mmnmt"), *MMNMT_FLAGS.split()], directory / "mmnmt_run")
    if not row["sparse"]:
        row["loader_tokens_per_second"] = measure_loader_throughput(directory / "mmnmt")
    if with_baseline:
        names = write_fairseq_dataset(directory / "upstream", pairs, DIRECTION_COUNT, len(vocabulary))
        languages = ",".join(["en", *list_private_use_languages(DIRECTION_COUNT // 2)])
        flags = [
            str(directory / "upstream"),
            *UPSTREAM_FLAGS.split(),
            "--lang-pairs",
            ",".join(names),
            "--langs",
            languages,
        ]
        for language in languages.split(","):
            (directory / "upstream" / f"dict.{language}.txt").symlink_to("dict.txt")
        try:
            row["stock"] = measure_start_and_resume(flags, directory / "upstream_run")
        except ChildProcessError as error:
            print(f"upstream fairseq failed at {pairs:,} pairs: {error}", file=sys.stderr)
    shutil.rmtree(directory)
    return row


def measure_updates(directory: Path, sizes: list[str]) -> list[dict[str, Any]]:
    write_synthetic_dataset(directory / "data", 1_000_000, DIRECTION_COUNT)
    rows = []
    for size in sizes:
        print(f"one update of {size} tokens", file=sys.stderr)
        measurement = measure_update(
            [str(directory / "data"), *MMNMT_FLAGS.split(), "--tokens-per-update", size], directory / size, 1
        )
        rows.append(
            {"size": size, **{name: measurement[name] for name in ("tokens", "update_seconds", "peak_megabytes")}}
        )
    return rows


def format_tables(results: dict[str, Any]) -> str:
    starts = [
        {"pairs": f"{row['pairs']:,}", "loader": system, **row[system]}
        for row in results["stores"]
        for system in ("ours", "stock")
        if row[system]
    ]
    summary = [(name, results[name]) for name in ("loader_tokens_per_second", "ratio") if results[name]]
    parts = [tabulate(rows, "keys", floatfmt=",.1f") for rows in (starts, results["updates"])]
    return "\n\n".join([*parts, tabulate(summary, floatfmt=",.1f", tablefmt="plain")])


def main() -> None:
    def parse_count(text: str) -> int:
        return int(float(text))

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--pairs", type=parse_count, nargs="+", default=[10**6, 10**7, 10**8, 25 * 10**9], help="corpus sizes"
    )
    parser.add_argument(
        "--stock-up-to",
        type=parse_count,
        default=COMPARED_PAIR_COUNT,
        help="largest corpus for upstream fairseq, whose memory grows with it",
    )
    parser.add_argument(
        "--updates", nargs="*", default=["16k", "1M", "4M"], help="token counts of the updates to measure"
    )
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = []
        for pairs in arguments.pairs:
            print(f"{pairs:,} pairs", file=sys.stderr)
            rows.append(measure_dataset(Path(temporary_directory) / str(pairs), pairs, pairs <= arguments.stock_up_to))
        updates = measure_updates(Path(temporary_directory), arguments.updates)
    throughputs = [row["loader_tokens_per_second"] for row in rows if not row["sparse"]]
    compared = next((row for row in rows if row["pairs"] == COMPARED_PAIR_COUNT and row["stock"]), None)
    results = {
        "stores": rows,
        "updates": updates,
        "loader_tokens_per_second": min(throughputs, default=None),
        "ratio": compared and compared["stock"]["first_batch_seconds"] / compared["ours"]["first_batch_seconds"],
    }
    print(format_tables(results))
    if arguments.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
