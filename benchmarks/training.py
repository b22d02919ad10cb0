"""Target tokens per second and peak memory of `fairseq-train` on a CPU, against upstream fairseq and Eole.

python -m benchmarks.training CORPUS --json

All systems train a model of the same size on the same token ids. `benchmarks.gpu` is the counterpart for a GPU.
In the output, "ours" is mmnmt and "stock" is upstream fairseq.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import eole_baseline
from benchmarks.upstream import build_mmnmt_flags, build_upstream_flags, parse_log_value, prepare_datasets
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import DEFAULT_TEMPERATURE, Mixture, count_target_tokens
from mmnmt.data.prepare import Options
from mmnmt.nn.config import ARCHITECTURES, Architecture
from mmnmt.nn.hardware import select_compute_dtype

VOCAB_SIZES = {"small": 16_000, "base": 64_000, "big": 64_000, "deep": 64_000}
# Upstream's --max-tokens and --update-freq.
BATCH_SIZES = {"small": (4096, 1), "base": (4096, 1), "big": (4096, 1), "deep": (1024, 4)}
WARM_UP_UPDATES = 3
ABLATIONS = {
    "full output layer": ["--full-output-layer"],
    "no language-specific parts": ["--no-language-norm", "--no-language-projection"],
    "muon": ["--optimizer", "muon"],
}


def time_command(
    command: Sequence[object],
    parse_tokens: Callable[[str], float | None],
    warm_up_lines: int,
    updates_per_line: int = 1,
) -> dict[str, float]:
    """Run `command`, and time it by the arrival of its log lines after the first `warm_up_lines`.

    `parse_tokens` returns a line's mean tokens per update, or None for any other line.
    """
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout is not None
    lines = [(time.perf_counter(), line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("training failed:\n" + "".join(line[:400] for _, line in lines[-40:]))
    logs = [(arrival, tokens, line) for arrival, line in lines if (tokens := parse_tokens(line))]
    timed_logs = logs[warm_up_lines:]
    token_count = updates_per_line * sum(tokens for _, tokens, _ in timed_logs)
    peak_gib = usage.ru_maxrss / 2**20
    if "gb_free" in timed_logs[0][2]:
        free_gib = min(parse_log_value(line, "gb_free") or 0 for _, _, line in timed_logs)
        peak_gib = torch.cuda.get_device_properties(0).total_memory / 2**30 - free_gib
    return {
        "tokens_per_second": round(token_count / (timed_logs[-1][0] - logs[warm_up_lines - 1][0])),
        "tokens_per_update": round(token_count / updates_per_line / len(timed_logs)),
        "peak_gib": round(peak_gib, 2),
        "seconds_to_first_log": round(logs[0][0] - start, 1),
    }


def time_fairseq(
    arguments: Sequence[object],
    warm_up_count: int,
    update_count: int,
    log_interval: int,
    module: str = "fairseq_cli.train",
) -> dict[str, float]:
    """Time the updates from `warm_up_count` to `update_count`, both multiples of `log_interval`, in one process."""
    flags = ["--max-update", update_count, "--log-interval", log_interval, "--log-format", "json"]
    flags += ["--disable-validation", "--distributed-world-size", 1]
    command = [sys.executable, "-u", "-m", module, *arguments, *flags]
    return time_command(command, partial(parse_log_value, name="wpb"), warm_up_count // log_interval, log_interval)


def time_on_cpu(flags: Sequence[object], update_count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        common = ["--cpu", "--lr", 1e-4, "--dropout", 0.1, "--save-dir", directory, "--no-save"]
        return time_fairseq([*flags, *common], WARM_UP_UPDATES, WARM_UP_UPDATES + update_count, 1)


def time_eole(
    python: Path, dataset: BinarizedDataset, size: str, precision: str, update_count: int
) -> dict[str, float]:
    text, batch = dataset.directory.with_name(f"eole{VOCAB_SIZES[size]}"), BATCH_SIZES[size]
    if not text.exists():
        eole_baseline.write_text(dataset, text)
    with tempfile.TemporaryDirectory() as directory:
        architecture, total_count = ARCHITECTURES[f"mmnmt_{size}"], WARM_UP_UPDATES + update_count
        config = eole_baseline.write_config(text, Path(directory), architecture, batch, total_count, precision)
        command = [python, "-u", "-m", "eole.bin.main", "train", "-config", config]
        return time_command(
            command, lambda line: (eole_baseline.parse_token_count(line) or 0) * batch[1], WARM_UP_UPDATES
        )


def count_flops_per_token(
    dataset: BinarizedDataset, architecture: Architecture, temperature: float = DEFAULT_TEMPERATURE
) -> float:
    """Return the FLOPs of the model's weight matrices, forward and backward, per sampled target token."""
    directions = dataset.get_split("train").directions
    pair_counts = np.array([direction.pair.record_count for direction in directions])
    weights = Mixture(pair_counts, temperature).compute_probabilities(0) / pair_counts
    targets = weights * [count_target_tokens(direction) for direction in directions]
    sources = weights * [
        sum(bucket.token_counts[direction.source_side] + 2 * bucket.record_count for bucket in direction.pair.buckets)
        for direction in directions
    ]
    shortlist_size = np.average(
        [len(dataset.vocabulary.get_shortlist(direction.target)) for direction in directions], weights=targets
    )
    square, ffn = architecture.embed_dim**2, 2 * architecture.embed_dim * architecture.ffn_dim
    per_source = architecture.encoder_layers * (4 * square + ffn) + (2 * architecture.decoder_layers + 1) * square
    per_target = architecture.decoder_layers * (6 * square + ffn) + architecture.embed_dim * shortlist_size
    return float(6 * (per_source * sources.sum() / targets.sum() + per_target))


def measure_matmul_flops(dtype: torch.dtype, size: int = 2048) -> float:
    """Return the FLOPs per second of the fastest of a few large matrix products."""
    left, right = torch.randn(2, size, size, dtype=dtype)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(4):
            torch.mm(left, right)
        seconds.append(time.perf_counter() - start)
    return 4 * 2 * size**3 / min(seconds)


def compare_systems(arguments: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    """Run the systems in turn, `arguments.rounds` times, and credit each with its fastest run."""
    size, update_count = arguments.size, arguments.updates
    dataset, data_bin = prepare_datasets(arguments.corpus, Options(vocab_size=VOCAB_SIZES[size]), work_directory)
    architecture, (max_tokens, update_freq) = ARCHITECTURES[f"mmnmt_{size}"], BATCH_SIZES[size]
    best_dtype = select_compute_dtype("auto", torch.device("cpu"))
    results: dict[str, Any] = {"size": size, "pieces": VOCAB_SIZES[size], "best_precision": str(best_dtype)}

    def time_mmnmt(*extra_flags: object) -> dict[str, float]:
        # Upstream's --max-tokens counts padding, so mmnmt gets the non-padding token count of upstream's updates.
        batch = ["--max-tokens", max_tokens, "--tokens-per-update", results["stock"]["tokens_per_update"]]
        return time_on_cpu(
            [*build_mmnmt_flags(dataset, f"mmnmt_{size}"), "--optimizer", "adamw", *batch, *extra_flags], update_count
        )

    upstream = build_upstream_flags(data_bin, dataset.get_split("train").directions, architecture)
    systems: dict[str, Callable[[], dict[str, float]]] = {
        "stock": partial(
            time_on_cpu, [*upstream, "--max-tokens", max_tokens, "--update-freq", update_freq], update_count
        ),
        "ours": partial(time_mmnmt, "--precision", "fp32"),  # upstream's only precision on a CPU
    }
    counterparts = {"stock": "ours"}  # for each baseline, mmnmt's run in the same precision
    if best_dtype != torch.float32:
        systems["ours_best"] = time_mmnmt
    for precision, counterpart in {"fp32": "ours", "bf16": "ours_best"}.items():
        if arguments.eole and counterpart in systems:
            systems[f"eole_{precision}"] = partial(time_eole, arguments.eole, dataset, size, precision, update_count)
            counterparts[f"eole_{precision}"] = counterpart
    if arguments.techniques:
        systems |= {f"ours, {name}": partial(time_mmnmt, *flags) for name, flags in ABLATIONS.items()}
    rates = dict.fromkeys(systems, 0.0)
    for name, time_system in [*systems.items()] * arguments.rounds:
        result = time_system()
        print(f"{size}, {name}: {result}", file=sys.stderr, flush=True)
        if result["tokens_per_second"] > rates[name]:
            results[name], rates[name] = result, result["tokens_per_second"]

    best_rate = rates.get("ours_best", rates["ours"])
    flops = best_rate * count_flops_per_token(dataset, architecture)
    results["device"] = f"{torch.get_num_threads()} CPU threads"
    results["share_of_measured_matrix_rate"] = round(flops / measure_matmul_flops(best_dtype), 3)
    peak_gib = max(results[name]["peak_gib"] for name in ("ours", "ours_best") if name in results)
    results["memory_ratio"] = round(peak_gib / results["stock"]["peak_gib"], 2)
    results["ratios"] = {name: round(rates[counterpart] / rates[name], 2) for name, counterpart in counterparts.items()}
    return {**results, "ratio_best": round(best_rate / rates["stock"], 2), "ratio": min(results["ratios"].values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a directory of raw parallel text")
    parser.add_argument("--size", choices=VOCAB_SIZES, default="base")
    parser.add_argument("--updates", type=int, default=8, help="timed updates of each run")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each system, of which the fastest counts")
    parser.add_argument("--techniques", action="store_true", help="also time mmnmt with one setting changed at a time")
    parser.add_argument("--eole", type=Path, metavar="PYTHON", help="also time Eole, which this Python has installed")
    parser.add_argument("--work", type=Path, help="keep the prepared data here, for the next run")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results = compare_systems(arguments, arguments.work or Path(directory))
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
