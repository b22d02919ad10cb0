"""The exception that commands report without a traceback, and the formatting of lists and flags in messages."""

from collections.abc import Sequence


class UserError(Exception):
    """An error that the user can correct. The message is one line that names the cause and the fix."""


def format_truncated_list(items: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `items` and count the rest, as in `a, b and 3 more`."""
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count:,} more" if len(items) > max_count else "")


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`, such as `--max-tokens` for `max_tokens`."""
    return "--" + name.replace("_", "-")
