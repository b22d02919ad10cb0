"""Permanent and scoped monkeypatches, for the parts of fairseq that a subclass cannot override."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    """Replaces the attribute `name` of `owner` by `function`, which receives the original before the arguments."""

    owner: Any
    name: str
    function: Callable[..., Any]

    def apply(self) -> Callable[[], None]:
        """Install the patch, and return a function that reverts it."""
        original, descriptor = getattr(self.owner, self.name), vars(self.owner)[self.name]

        @functools.wraps(original, updated=())
        def call_replacement(*args: Any, **kwargs: Any) -> Any:
            return self.function(original, *args, **kwargs)

        setattr(self.owner, self.name, call_replacement)
        return lambda: setattr(self.owner, self.name, descriptor)


def patch_attribute(owner: Any, name: str) -> Callable[[Callable[..., Any]], Patch]:
    """Return a decorator that turns a function into a `Patch` of `owner.name`, without applying it."""
    return lambda function: Patch(owner, name, function)


@contextmanager
def apply_patches(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply `patches` for the duration of the context."""
    with ExitStack() as stack:
        for patch in patches:
            stack.callback(patch.apply())
        yield
