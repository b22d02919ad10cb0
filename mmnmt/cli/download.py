"""`mmnmt download`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", choices=["opus100"], help="OPUS-100 from the Hugging Face hub, as parquet")
    parser.add_argument("--out", required=True, type=Path, metavar="CORPUS", help="the output directory to create")
    parser.add_argument("--languages", default="", help="only the pairs among these, such as en,de,fr (default: all)")


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.corpus.download import download_corpus

    files = download_corpus(arguments.corpus, arguments.out, arguments.languages.replace(",", " ").split())
    print(f"{arguments.out}: {len(files)} files of {len({file.parent for file in files})} language pairs")
