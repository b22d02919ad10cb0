"""Preprocessing time and memory: `mmnmt prepare` against `spm_encode` and `fairseq-preprocess`.

    python -m benchmarks.prepare CORPUS [--sizes 1000000 10000000] --json

The input is synthesized from the corpus's largest language pairs: each line concatenates two sentence pairs. One line
in four gets a random word, because the vocabulary of real corpora keeps growing and a word cache would otherwise have
an advantage. Both pipelines use the same cores and the same SentencePiece model, whose training is timed separately.
Only mmnmt filters the pairs. In the output, "ours" is mmnmt and "stock" is upstream fairseq.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from mmnmt.corpus.discovery import find_bitexts
from mmnmt.data.dataset import BinarizedDataset

PairsByLanguages = dict[tuple[str, ...], list[tuple[str, ...]]]

LANGUAGE_PAIR_COUNT = 4
NEW_WORD_PROBABILITY = 0.25  # per line; about one word in fifty
# pip does not install the spm_encode program. This is its encoder, in the version that mmnmt uses, called in batches.
SPM_ENCODE = """
import itertools, sys, sentencepiece
processor = sentencepiece.SentencePieceProcessor(sys.argv[1])
with open(sys.argv[2], encoding="utf-8", newline="\\n") as lines, open(sys.argv[3], "w", encoding="utf-8") as file:
    while batch := [line[:-1] for line in itertools.islice(lines, 10000)]:
        file.writelines(" ".join(pieces) + "\\n" for pieces in processor.encode(batch, out_type=str, num_threads=1))
"""
# One process for all language pairs, so that fairseq's imports count once.
FAIRSEQ_PREPROCESS = """
import json, sys
from fairseq_cli.preprocess import cli_main
for flags in json.loads(sys.argv[1]):
    sys.argv[1:] = flags
    cli_main()
"""


def read_largest_pairs(corpus: Path) -> PairsByLanguages:
    pairs_by_languages: PairsByLanguages = {}
    for bitext in find_bitexts([corpus]):
        if bitext.split == "train":
            pairs_by_languages.setdefault(bitext.languages, []).extend(bitext.read_pairs())
    return dict(sorted(pairs_by_languages.items(), key=lambda entry: -len(entry[1]))[:LANGUAGE_PAIR_COUNT])


def write_synthetic_corpus(pairs_by_languages: PairsByLanguages, pair_count: int, directory: Path) -> None:
    directory.mkdir()
    rng = random.Random(0)
    for languages, pairs in pairs_by_languages.items():
        first, second = (directory / f"train.{'-'.join(languages)}.{code}" for code in languages)
        with first.open("w", encoding="utf-8") as first_file, second.open("w", encoding="utf-8") as second_file:
            for _ in range(pair_count // len(pairs_by_languages)):
                start, end = rng.choices(pairs, k=2)
                is_new = rng.random() < NEW_WORD_PROBABILITY
                word = "".join(rng.choices("aeioubdgklmnrst", k=8)) + " " if is_new else ""
                first_file.write(f"{start[0]} {word}{end[0]}\n")
                second_file.write(f"{start[1]} {word}{end[1]}\n")


def measure_commands(commands: Sequence[Sequence[object]], concurrency: int = 1) -> tuple[float, float]:
    """Run `commands`. Return the elapsed seconds and the peak total proportional set size of their processes in MB."""

    def run_command(command: Sequence[object]) -> None:
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if result.returncode:
            raise RuntimeError(result.stderr)
        end_times.append(time.perf_counter())

    start, peak_memory = time.perf_counter(), 0
    end_times: list[float] = []
    with ThreadPoolExecutor(concurrency) as pool:
        futures = [pool.submit(run_command, command) for command in commands]
        while not all(future.done() for future in futures):
            with suppress(psutil.Error):
                peak_memory = max(
                    peak_memory, sum(child.memory_full_info().pss for child in psutil.Process().children(True))
                )
            time.sleep(0.25)
        for future in futures:
            future.result()
    return max(end_times) - start, peak_memory / 1e6


def measure_fairseq(
    pairs_by_languages: PairsByLanguages, corpus_directory: Path, model: Path, output_directory: Path, core_count: int
) -> dict[str, float]:
    output_directory.mkdir()
    encode_seconds, encode_peak = measure_commands(
        [
            [sys.executable, "-c", SPM_ENCODE, model, file, output_directory / file.name]
            for file in sorted(corpus_directory.iterdir(), key=lambda file: -file.stat().st_size)
        ],
        core_count,
    )
    dictionary = output_directory / "dict.txt"
    dictionary.write_text(
        "".join(f"{piece} 1\n" for piece in BinarizedDataset(model.parent).vocabulary.pieces[4:]), "utf-8"
    )
    common_flags = ["--srcdict", str(dictionary), "--joined-dictionary", "--workers", str(core_count)]
    flags = [
        [
            "-s",
            a,
            "-t",
            b,
            "--trainpref",
            f"{output_directory}/train.{a}-{b}",
            "--destdir",
            f"{output_directory}/{a}-{b}",
            *common_flags,
        ]
        for a, b in pairs_by_languages
    ]
    seconds, peak_memory = measure_commands([[sys.executable, "-c", FAIRSEQ_PREPROCESS, json.dumps(flags)]])
    return {
        "encode_seconds": encode_seconds,
        "seconds": encode_seconds + seconds,
        "peak_mb": max(encode_peak, peak_memory),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000_000, 10_000_000], help="sentence pairs")
    parser.add_argument("--vocab-size", type=int, default=16000)
    parser.add_argument("--stock-up-to", type=float, default=math.inf, metavar="PAIRS", help="skip fairseq above this")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    core_count, pairs_by_languages = len(os.sched_getaffinity(0)), read_largest_pairs(arguments.corpus)
    prepare = [sys.executable, "-m", "mmnmt", "prepare", "--workers", core_count]
    runs = []
    for pair_count in arguments.sizes:
        with tempfile.TemporaryDirectory() as name:
            corpus_directory, model_directory, data_directory = (
                Path(name, part) for part in ("corpus", "model", "data")
            )
            write_synthetic_corpus(pairs_by_languages, pair_count, corpus_directory)
            with_training = measure_commands(
                [[*prepare, corpus_directory, "--out", model_directory, "--vocab-size", arguments.vocab_size]]
            )
            model = model_directory / "sentencepiece.model"
            seconds, peak_memory = measure_commands(
                [[*prepare, corpus_directory, "--out", data_directory, "--spm", model]]
            )
            run = {
                "pairs": pair_count,
                "ours": {"seconds": seconds, "peak_mb": peak_memory},
                "ours_with_vocabulary_training": {"seconds": with_training[0], "peak_mb": with_training[1]},
            }
            if pair_count <= arguments.stock_up_to:
                baseline = measure_fairseq(
                    pairs_by_languages, corpus_directory, model, Path(name, "upstream"), core_count
                )
                run |= {"stock": baseline, "ratio": round(baseline["seconds"] / seconds, 2)}
        runs.append(run)
        print(run, file=sys.stderr, flush=True)
    ratio = min((run["ratio"] for run in runs if "ratio" in run), default=None)
    print(json.dumps({"cores": core_count, "runs": runs, "ratio": ratio}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
