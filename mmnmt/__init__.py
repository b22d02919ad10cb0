"""Massively multilingual translation, as fairseq plugins.

fairseq imports this module and then everything in `tasks/` and `models/`, so nothing heavy is imported here.
"""

from typing import TYPE_CHECKING, Any

from mmnmt.errors import UserError

if TYPE_CHECKING:
    from mmnmt.embedding.embedder import Embedder
    from mmnmt.inference.translator import Translator

__version__ = "0.2.0"
__all__ = ["Embedder", "Translator", "UserError", "__version__"]


def __getattr__(name: str) -> Any:
    if name == "Translator":
        from mmnmt.inference.translator import Translator

        return Translator
    if name == "Embedder":
        from mmnmt.embedding.embedder import Embedder

        return Embedder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
