"""`mmnmt inspect`."""

import argparse
import json
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DATA", help="an output directory of `mmnmt prepare`")
    parser.add_argument("--sampling-temperature", type=float, metavar="T", help="as in training (default: 5)")
    parser.add_argument("--directions", help="as in training, such as 'de-en,en-*' (default: all)")
    parser.add_argument("--verify", action="store_true", help="first read all data, and fail if a checksum differs")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print the statistics as JSON")
    output.add_argument(
        "--dump",
        nargs=2,
        metavar=("SPLIT", "DIRECTION"),
        help="print the stored pairs as source TAB target; a single language selects its monolingual text",
    )


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.data.dataset import BinarizedDataset
    from mmnmt.data.summary import compute_statistics, format_summary, format_tables, iter_stored_text
    from mmnmt.text.tsv import format_tsv_row

    dataset = BinarizedDataset(arguments.data)
    if arguments.verify:
        dataset.verify_checksums()
        print(f"{dataset.directory}: all checksums match", file=sys.stderr)
    if arguments.dump:
        for columns in iter_stored_text(dataset, *arguments.dump):
            sys.stdout.buffer.write(format_tsv_row(columns).encode())
        return
    statistics = compute_statistics(dataset, arguments.directions, arguments.sampling_temperature)
    print(json.dumps(statistics) if arguments.json else f"{format_tables(statistics)}\n\n{format_summary(dataset)}")
