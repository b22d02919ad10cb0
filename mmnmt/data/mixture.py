"""Direction patterns, and each direction's sampling probability: by temperature, by UniMax or by explicit weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mmnmt.corpus.languages import ANY_LANGUAGE, parse_direction_pattern
from mmnmt.data.dataset import Direction
from mmnmt.errors import UserError

DEFAULT_TEMPERATURE = 5.0


class HasDirection(Protocol):
    @property
    def source(self) -> str: ...
    @property
    def target(self) -> str: ...


def _match_directions(directions: Sequence[HasDirection], pattern: str, languages: Sequence[str]) -> np.ndarray:
    """Return the mask of the `directions` that match `pattern`: `de-en`, `en-*`, `*-en` or `*-*`. Raise if none."""
    source, target = parse_direction_pattern(pattern, languages)
    mask = np.array(
        [source in (ANY_LANGUAGE, pair.source) and target in (ANY_LANGUAGE, pair.target) for pair in directions]
    )
    if not mask.any():
        examples = ", ".join(f"{direction.source}-{direction.target}" for direction in directions[:6])
        raise UserError(f"{pattern.strip()} matches none of the {len(directions)} directions, such as {examples}")
    return mask


def select_directions[DirectionT: HasDirection](
    directions: Sequence[DirectionT], spec: str | None, languages: Sequence[str]
) -> list[DirectionT]:
    """Return the `directions` that match a pattern of the comma-separated `spec`, or all if `spec` is empty.

    The order of `directions` is kept. Language codes in `spec` are resolved against `languages`.
    """
    if not spec:
        return list(directions)
    mask = np.any([_match_directions(directions, pattern, languages) for pattern in spec.split(",")], axis=0)
    return [direction for direction, is_match in zip(directions, mask, strict=True) if is_match]


def parse_weights(spec: str, default: float | None = None) -> list[tuple[str, float]]:
    """Parse a list such as `a=2,b` into (name, weight) entries. A name without `=` gets `default`, if there is one."""
    entries = []
    for entry in spec.split(","):
        name, separator, text = entry.strip().partition("=")
        try:
            weight = float(text) if separator or default is None else default
        except ValueError:
            weight = np.nan
        if not 0 < weight < np.inf:
            raise UserError(f"{entry!r} in {spec!r} requires a finite positive weight, as in {name}=2")
        entries.append((name, weight))
    return entries


def count_target_tokens(direction: Direction) -> int:
    """Return the number of target tokens in `direction`, including one EOS for each sentence."""
    return sum(bucket.token_counts[direction.target_side] + bucket.record_count for bucket in direction.pair.buckets)


def compute_sampling_probabilities(sizes: np.ndarray, temperature: float) -> np.ndarray:
    """Return probabilities proportional to `sizes ** (1 / temperature)`, with the shape of `sizes`. Size 0 gives 0."""
    if not temperature > 0:
        raise UserError(f"temperature must be above 0, got {temperature}; 1 is proportional, 100 almost uniform")
    sizes = np.asarray(sizes, dtype=np.float64)
    weights = np.where(sizes > 0, (sizes / sizes.max()) ** (1 / temperature), 0.0)  # scaled first to avoid overflow
    return weights / weights.sum()


def compute_unimax_fractions(sizes: np.ndarray, budget: float, max_epochs: float) -> np.ndarray:
    """Return each corpus's fraction of `budget` under UniMax (Chung et al. 2023).

    That is the most uniform allocation in which no corpus gets more than `max_epochs` times its size. `sizes` is in the
    unit of `budget`, and it and the result have shape [corpus_count].
    """
    allocated = np.zeros(len(sizes))
    for allocated_count, index in enumerate(np.argsort(sizes, kind="stable")):
        allocated[index] = min((budget - allocated.sum()) / (len(sizes) - allocated_count), max_epochs * sizes[index])
    return allocated / allocated.sum()


@dataclass(frozen=True)
class Mixture:
    """Sampling probabilities proportional to `sizes ** (1 / temperature)`, where `sizes` has shape [direction_count].

    The temperature is annealed linearly from `initial_temperature`, if set, over `temperature_updates` updates.
    """

    sizes: np.ndarray
    temperature: float = DEFAULT_TEMPERATURE
    initial_temperature: float | None = None
    temperature_updates: int = 0
    parent_mask: np.ndarray | None = (
        None  # mask of the parent's directions, whose probabilities sum to `parent_probability`
    )
    parent_probability: float = 0.0

    def compute_probabilities(self, update: int) -> np.ndarray:
        """Return the directions' sampling probabilities at `update`, of shape [direction_count]."""
        temperature = self.temperature
        if self.initial_temperature is not None and update < self.temperature_updates:
            remaining = 1 - update / self.temperature_updates
            temperature += (self.initial_temperature - self.temperature) * remaining
        probabilities = compute_sampling_probabilities(self.sizes, temperature)
        if self.parent_mask is None:
            return probabilities
        parent_total = probabilities[self.parent_mask].sum()
        return probabilities * np.where(
            self.parent_mask, self.parent_probability / parent_total, (1 - self.parent_probability) / (1 - parent_total)
        )

    @classmethod
    def from_weights(cls, directions: Sequence[Direction], spec: str, languages: Sequence[str]) -> "Mixture":
        """Build a mixture from the weights in `spec`, such as `*-*=1,en-de=3`. Later patterns take precedence."""
        weights = np.full(len(directions), np.nan)
        for pattern, weight in parse_weights(spec):
            weights[_match_directions(directions, pattern, languages)] = weight
        if np.isnan(weights).any():
            missing = directions[int(np.isnan(weights).argmax())].name
            raise UserError(f"{missing} has no weight; start --sampling-weights with '*-*=1', or change --directions")
        return cls(weights, temperature=1)

    @classmethod
    def from_unimax(cls, directions: Sequence[Direction], max_epochs: float, budget_tokens: int) -> "Mixture":
        """Build the UniMax mixture of a run of `budget_tokens` target tokens. Raise if the data is too small for it."""
        tokens = np.array([count_target_tokens(direction) for direction in directions], np.float64)
        if budget_tokens > max_epochs * tokens.sum():
            epochs = budget_tokens / tokens.sum()
            raise UserError(
                f"this run takes {epochs:.3g} epochs of all data; raise --unimax-passes or lower --max-update"
            )
        pair_counts = np.array([direction.pair.record_count for direction in directions])
        return cls(compute_unimax_fractions(tokens, budget_tokens, max_epochs) * pair_counts / tokens, temperature=1)
