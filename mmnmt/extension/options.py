"""The configuration of `extend`. `mmnmt extend --help` imports this module, so it must not import torch."""

from dataclasses import dataclass
from pathlib import Path

MODES = ("grow", "adapt")
EMBEDDING_INIT_METHODS = ("aligned", "parts", "random")
DEFAULT_OLD_SHARE = 0.75


@dataclass(frozen=True)
class Extension:
    """Each field corresponds to the `mmnmt extend` flag of the same name."""

    mode: str = "grow"  # "grow" appends to the parent's vocabulary and data; "adapt" replaces both
    data: Path | None = None  # the parent's data directory; None uses the path recorded by its run
    old_share: float | None = None  # fraction of pairs sampled from the parent's data; None uses `DEFAULT_OLD_SHARE`
    frozen: bool = False  # train only the parameters of the new pieces and languages
    new_pieces: int | None = None  # maximum number of pieces to append; None derives it from the corpus
    like: str | None = None  # related languages to initialize from, as "it" or "ro=it,is=da"
    new_rows: str = "aligned"  # initialization of the new embeddings, one of `EMBEDDING_INIT_METHODS`
