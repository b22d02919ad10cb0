"""Makes `import fairseq` succeed on current Python and torch.

The import fails before fairseq reads `--user-dir`, so a plugin cannot patch it. `setup.py` therefore installs this file
as the top-level module `_mmnmt_import_hook`, which every interpreter of the environment loads at start-up. It must
import nothing until fairseq is imported, and never the `mmnmt` package: fairseq skips a user directory whose package
is already in `sys.modules`.
"""

import sys

TYPE_CHECKING = False  # importing `typing` would add milliseconds to every start-up
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PATCHED_MODULES = ("fairseq.dataclass.configs", "fairseq.dataclass.utils", "fairseq.models.model_utils")


class FairseqFinder:
    """A meta path finder that wraps the execution of `PATCHED_MODULES`."""

    @staticmethod
    def find_spec(name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name not in PATCHED_MODULES:
            return None
        from functools import partial
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is not None:
            spec.loader.exec_module = partial(_execute_module, spec.loader.exec_module)
        return spec


def install_hook() -> None:
    """Put `FairseqFinder` first in `sys.meta_path`, once."""
    if FairseqFinder not in sys.meta_path:
        sys.meta_path.insert(0, FairseqFinder)


def _execute_module(original: "Callable[[ModuleType], None]", module: "ModuleType") -> None:
    """Run `original(module)` with substitutes for the names that Python 3.15 and torch 2.16 removed."""
    import dataclasses

    import torch.jit

    substitutes = [(dataclasses, "_MISSING_TYPE", type(dataclasses.MISSING)), (torch.jit, "script", lambda code: code)]
    missing = [(owner, name, value) for owner, name, value in substitutes if not hasattr(owner, name)]
    for owner, name, value in missing:
        setattr(owner, name, value)
    try:
        original(module)
    finally:
        for owner, name, _ in missing:
            delattr(owner, name)
    if module.__name__ == "fairseq.dataclass.utils":
        vars(module)["interpret_dc_type"] = _get_argument_type


def _get_argument_type(field_type: "Any") -> "Any":
    """Return the argparse type of a config field: `T` for `Optional[T]`, and `str` for `Any`.

    fairseq recognizes `Optional[T]` by its `repr`, which is `T | None` since Python 3.14.
    """
    from typing import Any, get_args

    if isinstance(field_type, str):
        raise RuntimeError(f"the type of a config field must not be a string, got {field_type!r}")
    if field_type is Any:
        return str
    return get_args(field_type)[0] if type(None) in get_args(field_type) else field_type
