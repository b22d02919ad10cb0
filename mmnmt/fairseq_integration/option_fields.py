"""Declares the options of a fairseq config dataclass."""

from dataclasses import field
from typing import Any


def define_option(default: object, help_text: str, **metadata: str) -> Any:
    """Return the dataclass field of an option. `metadata` has further keys that fairseq reads."""
    return field(default=default, metadata={"help": help_text, **metadata})
