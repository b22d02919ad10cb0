"""`mmnmt extend`: add languages or a domain to a trained model."""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path

from mmnmt.cli.data_flags import add_data_flags, create_range_parser, get_explicit_options
from mmnmt.data.preparation.options import Options
from mmnmt.errors import UserError, format_flag
from mmnmt.extension.options import DEFAULT_OLD_SHARE, EMBEDDING_INIT_METHODS, MODES, Extension


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="RUN", help="the parent model: a run directory, a checkpoint or an export")
    add("corpora", nargs="+", type=Path, metavar="CORPUS", help="the new corpus: a directory or a file")
    add("--out", required=True, type=Path, metavar="DIR", help="the run directory to create")
    add(
        "--mode",
        choices=MODES,
        default=Extension.mode,
        help="grow keeps the parent's languages; adapt keeps only those of the corpus (default: %(default)s)",
    )
    add("--data", type=Path, help="the parent's data directory (default: the path recorded by its run)")
    add("--like", metavar="CODES", help="languages to initialize from, as 'it' or 'ro=it,is=da' (default: the closest)")
    add(
        "--new-rows",
        choices=EMBEDDING_INIT_METHODS,
        default=Extension.new_rows,
        help="initialization of new embeddings: the mean of the parent's subwords (parts), that mean averaged with "
        "word-aligned translations (aligned), or random (default: %(default)s)",
    )
    add = parser.add_argument_group("grow").add_argument
    add(
        "--old-share",
        type=float,
        metavar="SHARE",
        help=f"fraction of pairs sampled from the parent's data (default: {DEFAULT_OLD_SHARE})",
    )
    add("--frozen", action="store_true", help="freeze the pretrained parameters and train only the new ones")
    add(
        "--new-pieces",
        type=create_range_parser(int, 0),
        metavar="N",
        help="maximum number of pieces to append (default: by corpus size)",
    )
    add_data_flags(parser, allow_spm=False)


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.extension.data import DATA_DIRECTORY
    from mmnmt.extension.extend import RECIPE_FILE, extend

    config = Extension(**{field.name: getattr(arguments, field.name) for field in fields(Extension)})
    explicit_options, run_directory = get_explicit_options(arguments), arguments.out
    if config.mode == "grow" and (unused := sorted(explicit_options.keys() & {"vocab_size", "vocab_type"})):
        raise UserError(f"{format_flag(unused[0])} requires --mode adapt; --mode grow takes --new-pieces")
    summary = extend(arguments.model, arguments.corpora, run_directory, config, Options(**explicit_options))
    command = [
        "mmnmt",
        "train",
        run_directory / RECIPE_FILE,
        "--data",
        run_directory / DATA_DIRECTORY,
        "--out",
        run_directory,
    ]
    print(f"{summary}\n\nTrain it with:\n{shlex.join(map(str, command))}")
