"""The one reader of the JSON manifests that describe stored directories."""

from pathlib import Path

import msgspec

from mmnmt.errors import UserError


class _Versioned(msgspec.Struct):
    format: int


def check_format_version(path: Path, version: int, max_version: int) -> None:
    """Raise `UserError` if `path` was stored in a format `version` above `max_version`."""
    if version > max_version:
        raise UserError(f"{path} has format {version}, newer than the supported format {max_version}; upgrade mmnmt")


def read_manifest[Schema](path: Path, schema: type[Schema], max_version: int, hint: str) -> Schema:
    """Read the JSON file `path` and validate it against `schema`: a dataclass, `TypedDict` or `msgspec.Struct`.

    Raises `UserError` if its `format` is above `max_version`, or if it is missing, truncated or does not match
    `schema`. In the latter cases the message ends with `hint`, which says how to get a valid file.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        check_format_version(path, msgspec.json.decode(text, type=_Versioned).format, max_version)
        return msgspec.json.decode(text, type=schema)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); {hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is corrupt ({error}); {hint}") from None
