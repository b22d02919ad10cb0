"""`mmnmt embed`: writes the embeddings of lines to a `.npy` file, or their predicted intents to standard output."""

import argparse
import logging
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)


def add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu", help="inference device (default: cpu)")
    add("--compute-type", choices=["int8", "float32"], help="precision (default: int8 on a CPU, if supported)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a specialized model, or any encoder that `specialize` accepts")
    add("text", nargs="?", type=Path, metavar="TEXT", help="one sentence per line (default: standard input)")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--out", type=Path, metavar="FILE", help="new .npy file, with one float32 embedding per line")
    add("--intents", type=int, metavar="N", help="print the top N intents of each line and their probabilities")
    add_backend_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    output_path = arguments.out
    if output_path and output_path.exists():
        raise UserError(f"{output_path} already exists; choose another --out, or remove it first")

    from tqdm import tqdm

    from mmnmt.embedding.embedder import Embedder, write_embeddings
    from mmnmt.text.tsv import format_tsv_row

    batches = _read_batches(arguments.text)
    embedder = Embedder(arguments.model, arguments.device, arguments.compute_type)
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        embeddings = map(embedder.embed, tqdm(batches, "embedding", unit=" batches", disable=None, leave=False))
        row_count = write_embeddings(output_path, embedder.embed([]).shape[1], embeddings)
        logger.info("Wrote %d embeddings to %s", row_count, output_path)
        return
    embedder.predict([], arguments.intents)  # validates the model and --intents before blocking on input
    for lines in batches:
        for predictions in embedder.predict(lines, arguments.intents):
            cells = (cell for intent, probability in predictions for cell in (intent, f"{probability:.4f}"))
            sys.stdout.buffer.write(format_tsv_row(cells).encode())
        sys.stdout.buffer.flush()


def _read_batches(path: Path | None) -> Iterator[list[str]]:
    """Return batches of lines from `path`, or from standard input if `path` is None."""
    from mmnmt.corpus.lines import read_lines
    from mmnmt.embedding.reader import is_table
    from mmnmt.inference.line_reader import MAX_BATCH_LINES, read_line_batches

    if path is None:
        return read_line_batches(sys.stdin.fileno(), "standard input")
    if is_table(path):
        raise UserError(f"{path} is a table; TEXT must be plain text with one sentence per line and no header")
    lines = read_lines(path)
    return iter(lambda: list(islice(lines, MAX_BATCH_LINES)), [])
