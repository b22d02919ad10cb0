"""Conversion of recipes, which are YAML files of command-line flags, to commands."""

import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import yaml

from mmnmt.errors import UserError, format_flag
from mmnmt.storage.resources import PACKAGE_DIRECTORY, find_yaml

type Flags = dict[str, list[str]]  # flag -> values, as in {"--lr": ["0.001"], "--cpu": []}

# A command-line flag from one of these groups removes the recipe's flags of the same group.
MUTUALLY_EXCLUSIVE_FLAGS = (
    {"--tokens-per-update", "--update-freq"},
    {"--precision", "--bf16", "--fp16", "--amp", "--memory-efficient-bf16", "--memory-efficient-fp16"},
)
TRUE_VALUES, FALSE_VALUES = (["true"], ["True"]), (["false"], ["False"])


def read_yaml_mapping(path: Path) -> dict:
    """Return the top-level mapping of the YAML file `path`, with every scalar as a string.

    YAML's implicit typing would parse `no`, the language code of Norwegian, as false.
    """
    try:
        mapping = yaml.load(path.read_text(encoding="utf-8"), yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(mapping, dict):
        raise UserError(f"{path} must hold lines of the form `name: value` (a YAML mapping)")
    return mapping


def read_recipe(path: Path) -> Flags:
    """Return the flags in the recipe file `path`. A YAML list becomes one comma-separated value."""
    flags = {}
    for name, value in read_yaml_mapping(path).items():
        if isinstance(value, list) and all(isinstance(element, str) for element in value):
            value = ",".join(value)
        if not isinstance(value, str) or not value:
            raise UserError(f"{path}: {name} requires a command-line value or `true`, got {value!r}")
        flags[format_flag(name.lstrip("-"))] = [value]
    return flags


def read_recipe_arguments(path: Path) -> list[str]:
    """Return the recipe file `path` as an argument list for `argparse`, such as `["--vocab-size", "8000"]`."""
    return format_flags(_resolve_booleans(read_recipe(path)))


def parse_flags(arguments: Sequence[str]) -> Flags:
    """Group the command-line `arguments` by flag. The last occurrence of a repeated flag takes precedence."""
    flags: Flags = {}
    values = None
    for argument in arguments:
        if re.match(r"--?[a-zA-Z]", argument):
            name, separator, value = argument.partition("=")
            flags[name] = values = [value] if separator else []
        elif values is not None:
            values.append(argument)
        elif argument != "--":
            raise UserError(f"unexpected positional argument {argument!r}; flags start with -- and follow RECIPE")
    return flags


def format_flags(flags: Flags) -> list[str]:
    """Return `flags` as an argument list. A value with a leading dash is joined by `=`, as argparse requires."""
    return [
        argument
        for name, values in flags.items()
        for argument in ([f"{name}={values[0]}"] if len(values) == 1 and values[0][:1] == "-" else [name, *values])
    ]


def build_training_flags(recipe: str, run_directory: Path, arguments: Sequence[str]) -> Flags:
    """Return the fairseq-train flags of `recipe` (a path or a bundled name), overridden by command-line `arguments`."""
    flags, overrides = read_recipe(find_yaml(recipe, "recipes")), parse_flags(arguments)
    if "--save-dir" in flags or "--save-dir" in overrides:
        raise UserError("--save-dir is not allowed: --out sets the run directory")
    for group in MUTUALLY_EXCLUSIVE_FLAGS:
        if group & _resolve_booleans(overrides).keys():
            flags = {name: values for name, values in flags.items() if name not in group}
    # The recipe's decay horizon belongs to its own --max-update: updates beyond it would have a learning rate of 0.
    if "--total-num-update" in flags and _resolve_booleans(overrides).get("--max-update") not in (None, ["0"]):
        flags["--total-num-update"] = overrides["--max-update"]
    defaults = {"--user-dir": [str(PACKAGE_DIRECTORY)], "--task": ["mmnmt"], "--criterion": ["mmnmt"]}
    return _resolve_booleans(defaults | flags | overrides | {"--save-dir": [str(run_directory.absolute())]})


def build_training_command(data_directory: Path, flags: Flags) -> list[str]:
    """Return the argument list that runs this Python environment's fairseq-train, whether or not it is activated."""
    if not data_directory.is_dir():
        raise UserError(f"--data {data_directory} is not a directory; create it with `mmnmt prepare`")
    script = shutil.which("fairseq-train", path=sysconfig.get_path("scripts"))
    program = [script] if script else [sys.executable, "-P", "-m", "fairseq_cli.train"]
    return [*program, str(data_directory.absolute()), *format_flags(flags)]


def _resolve_booleans(flags: Flags) -> Flags:
    """Drop the flags whose value is `false`, and the value of those whose value is `true`."""
    return {
        name: [] if values in TRUE_VALUES else values for name, values in flags.items() if values not in FALSE_VALUES
    }
