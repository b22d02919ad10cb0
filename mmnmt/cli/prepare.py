"""`mmnmt prepare`."""

import argparse
from pathlib import Path

from mmnmt.cli.data_flags import VOCAB_TRAINER_OPTIONS, add_data_flags, get_explicit_options
from mmnmt.data.preparation.options import Options
from mmnmt.errors import UserError, format_flag
from mmnmt.storage.resources import find_yaml


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpora", nargs="*", type=Path, metavar="CORPUS", help="a corpus directory, file or prefix")
    parser.add_argument(
        "--monolingual",
        nargs="+",
        action="extend",
        default=[],
        metavar="TEXT",
        help="monolingual text: files like news.de, directories of them, or de=FILE",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DATA", help="the output directory to create")
    parser.add_argument(
        "--recipe", help="a YAML file of these flags, or a bundled recipe; the command line overrides it"
    )
    add_data_flags(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.data.prepare import prepare
    from mmnmt.data.summary import format_summary

    explicit_options = get_explicit_options(arguments)
    if "spm" in explicit_options and (unused := [name for name in VOCAB_TRAINER_OPTIONS if name in explicit_options]):
        raise UserError(f"{format_flag(unused[0])} has no effect with --spm; omit one of them")
    recipe_options = get_explicit_options(_parse_recipe(arguments.recipe)) if arguments.recipe else {}
    options = Options(**recipe_options | explicit_options)
    print(format_summary(prepare(arguments.corpora, arguments.out, options, arguments.monolingual)))


def _parse_recipe(name_or_path: str) -> argparse.Namespace:
    from mmnmt.launch.recipe import read_recipe_arguments

    path = find_yaml(name_or_path, "spm")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_data_flags(parser)
    try:
        arguments, unknown = parser.parse_known_args(read_recipe_arguments(path))
    except argparse.ArgumentError as error:
        raise UserError(f"{path}: {error}") from None
    if unknown:
        raise UserError(f"{path}: unknown flags {' '.join(unknown)}; see `mmnmt prepare --help`")
    return arguments
