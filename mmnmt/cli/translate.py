"""`mmnmt translate`: standard input to standard output, one line for each line."""

import argparse
import signal
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mmnmt.errors import UserError

if TYPE_CHECKING:
    import numpy as np

    from mmnmt.nn.config import ModelConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a run directory, a checkpoint or an export")
    add("--to", required=True, metavar="LANGUAGE", help="the target language, as any common language code")
    add("--from", dest="source", metavar="LANGUAGE", help="the source language, for segmentation and tokenization")
    add("--pivot", metavar="LANGUAGE", help="translate into this language first, and from it into the target")
    add("--glossary", type=Path, metavar="FILE", help="a CSV or TSV file of source terms and their target terms")
    add("--no-protect", action="store_true", help="do not protect tags, URLs, placeholders, emoji and numbers")
    add("--features", type=Path, help="image features, for a model that was trained with images")
    add("--images", type=Path, metavar="LIST", help="a file that names each input line's image; blank for none")
    add("--beam", type=int, default=4, metavar="N", help="beam size; 1 is greedy search (default: 4)")
    add("--device", default="cpu", help="cpu, cuda, cuda:N, or auto for a GPU if there is one (default: cpu)")
    add("--compute-type", metavar="TYPE", help="such as float32 (default: int8 on a CPU, float16 on a GPU)")
    add("--threads", type=int, metavar="N", help="CPU threads (default: all available cores)")


def run_command(arguments: argparse.Namespace) -> None:
    # Python's own handler would wait for the running batches, and abort with a traceback on a second Ctrl-C.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    if (arguments.features is None) != (arguments.images is None):
        raise UserError("--features and --images go together; give both or neither")

    from mmnmt.inference.glossary_file import read_glossary
    from mmnmt.inference.line_reader import read_line_batches
    from mmnmt.inference.translator import Translator

    translator = Translator(arguments.model, arguments.device, arguments.compute_type, arguments.threads)
    translate = partial(
        translator.translate,
        to=arguments.to,
        source=arguments.source,
        pivot=arguments.pivot,
        beam=arguments.beam,
        protect=not arguments.no_protect,
    )
    translate([])  # reports an invalid language before waiting for input
    glossary = arguments.glossary and read_glossary(arguments.glossary, arguments.source, arguments.to)
    images = arguments.images and _read_images(arguments.features, arguments.images, translator.model.config)
    line_count = 0
    for lines in read_line_batches(sys.stdin.fileno(), "standard input"):
        line_count += len(lines)
        if images is not None and line_count > len(images):
            raise UserError(f"the input has over {len(images)} lines; list an image for each in {arguments.images}")
        outputs = translate(lines, images=images and images[line_count - len(lines) : line_count], glossary=glossary)
        sys.stdout.buffer.write("".join(line + "\n" for line in outputs).encode())
        sys.stdout.buffer.flush()
    if images and line_count < len(images):
        raise UserError(
            f"the input had {line_count} lines but {arguments.images} has {len(images)}; list an image for each"
        )


def _read_images(features_directory: Path, list_path: Path, config: "ModelConfig") -> "list[np.ndarray | None]":
    from mmnmt.corpus.bitext import read_image_names
    from mmnmt.visual.store import Features

    features = Features(features_directory)
    config.check_image_feature_dim(features.feature_dim)
    return features.images(list(read_image_names(list_path)))
