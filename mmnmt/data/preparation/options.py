"""The configuration of `prepare`. `mmnmt prepare --help` imports this module, so it must have no slow imports."""

from dataclasses import dataclass
from pathlib import Path

OPTIONAL_FILTERS = ("empty", "identical", "ratio", "leaked", "duplicate")  # the filters that `keep` can disable


@dataclass(frozen=True)
class Options:
    """Each field is the `mmnmt prepare` flag of the same name."""

    vocab_size: int | None = None  # None: depends on the corpus size
    vocab_temperature: float = 5.0
    vocab_sentences: int = 2_000_000
    vocab_type: str = "bpe"
    character_coverage: float = 0.9995
    spm: Path | None = None
    output_set_size: int = 8192  # the maximum shortlist size
    pairs: str | None = None
    max_length: int = 256
    max_ratio: float = 9.0
    keep: tuple[str, ...] = ()
    check_language: bool = False
    valid_size: int = 500
    workers: int | None = None  # None: `count_available_cores()`
