"""The preprocessing flags that `prepare` and `extend` share."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from mmnmt.data.preparation.options import OPTIONAL_FILTERS, Options

VOCAB_TRAINER_OPTIONS = ("vocab_size", "vocab_temperature", "vocab_sentences", "vocab_type", "character_coverage")


def add_data_flags(parser: argparse.ArgumentParser, allow_spm: bool = True) -> None:
    """Add a flag for each field of `Options`; `--spm` only with `allow_spm`. Omitted flags set no attribute."""

    def add_flag(flag: str, help_text: str, **kwargs: Any) -> None:
        default = getattr(Options, flag[2:].replace("-", "_"))
        help_text += f" (default: {default})" if default else ""
        group.add_argument(flag, default=argparse.SUPPRESS, help=help_text, **kwargs)

    positive_int = {"type": create_range_parser(int, 1), "metavar": "N"}
    group = parser.add_argument_group("vocabulary")
    add_flag(
        "--vocab-size", "number of pieces, including tags (default: 8000 to 64000, by corpus size)", **positive_int
    )
    add_flag(
        "--vocab-temperature",
        "language sampling temperature: 1 is proportional, 100 almost uniform",
        type=create_range_parser(float, 1),
        metavar="T",
    )
    add_flag("--vocab-sentences", "maximum number of sentences to train the vocabulary on", **positive_int)
    add_flag("--vocab-type", "SentencePiece model type", choices=("bpe", "unigram"))
    add_flag(
        "--character-coverage",
        "fraction of characters that get a piece; the rest use byte fallback",
        type=create_range_parser(float, 0.98, 1),
        metavar="FRACTION",
    )
    if allow_spm:
        add_flag("--spm", "use this SentencePiece model instead of training one", type=Path, metavar="FILE")
    add_flag(
        "--output-set-size",
        "maximum size of each language's target vocabulary shortlist",
        type=create_range_parser(int, 1000),
        metavar="N",
    )
    group = parser.add_argument_group("corpus")
    add_flag("--pairs", "keep only these training language pairs, such as 'en-*,de-fr' (default: all)")
    add_flag("--max-length", "drop pairs with more tokens than this on either side", **positive_int)
    add_flag(
        "--max-ratio", "drop pairs whose length ratio exceeds this", type=create_range_parser(float, 1), metavar="R"
    )
    add_flag(
        "--keep",
        f"comma-separated filters to disable: {', '.join(OPTIONAL_FILTERS)} or all",
        type=_parse_filter_names,
        metavar="NAMES",
    )
    add_flag("--check-language", "drop pairs that language ID assigns to another language", action="store_true")
    add_flag(
        "--valid-size",
        "maximum number of pairs to hold out for a language pair without a validation set",
        type=create_range_parser(int, 0),
        metavar="N",
    )
    add_flag("--workers", "number of processes (default: OMP_NUM_THREADS, or else one per core)", **positive_int)


def get_explicit_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `Options` that the command line sets."""
    return {field.name: getattr(arguments, field.name) for field in fields(Options) if field.name in arguments}


def create_range_parser(number_type: type, minimum: float, maximum: float = math.inf) -> Callable[[str], float]:
    """Return an argparse `type` that parses a `number_type` in [minimum, maximum]."""

    def parse_number(text: str) -> float:
        if not minimum <= (value := number_type(text)) <= maximum:
            valid_range = f"at least {minimum}" if maximum == math.inf else f"in [{minimum}, {maximum}]"
            raise argparse.ArgumentTypeError(f"must be {valid_range}, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse reports "invalid int value"
    return parse_number


def _parse_filter_names(text: str) -> tuple[str, ...]:
    names = OPTIONAL_FILTERS if text == "all" else tuple(name.strip() for name in text.split(","))
    if not set(names) <= set(OPTIONAL_FILTERS):
        raise argparse.ArgumentTypeError(f"invalid filter in {text!r}; choose from: {', '.join(OPTIONAL_FILTERS)}, all")
    return names
