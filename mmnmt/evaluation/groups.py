"""Assigns translation directions to reporting groups: by resource level, into or from English, and zero-shot."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from mmnmt.corpus.languages import get_base_language

RESOURCE_LEVELS = ("high", "mid", "low")
SUPERVISED, ZERO_SHOT = "supervised", "zero_shot"

type PairCounts = Mapping[tuple[str, str], int]  # trained (source, target) -> training sentence pairs


def count_pairs_by_language(pair_counts: PairCounts) -> dict[str, int]:
    """Return the number of training pairs that contain each language. A corpus trained both ways counts once."""
    undirected_counts = {frozenset(direction): count for direction, count in pair_counts.items()}
    totals: Counter[str] = Counter()
    for languages, count in undirected_counts.items():
        totals.update(dict.fromkeys(sorted(languages), count))
    return dict(totals)


def find_central_language(pair_counts: PairCounts) -> str | None:
    """Return the code of English or, without English, of the only language in every direction; otherwise None."""
    totals = count_pairs_by_language(pair_counts)
    if english_codes := [language for language in totals if get_base_language(language) == "en"]:
        return max(english_codes, key=totals.__getitem__)
    candidates = [language for language in totals if all(language in direction for direction in pair_counts)]
    return candidates[0] if len(candidates) == 1 else None


def assign_resource_levels(pair_counts: PairCounts) -> dict[str, str]:
    """Map each language except the central one to "high" (top quartile by pairs), "low" (bottom quartile) or "mid".

    Languages with equal counts get the same level. If all counts are equal, the result is empty.
    """
    totals = count_pairs_by_language(pair_counts)
    totals.pop(find_central_language(pair_counts) or "", None)
    if len(set(totals.values())) < 2:
        return {}
    quartile_size = max(1, len(totals) // 4)
    levels = {}
    for language, count in totals.items():
        rank = sum(1 if other > count else 0.5 if other == count else 0 for other in totals.values())
        levels[language] = "high" if rank <= quartile_size else "low" if len(totals) - rank <= quartile_size else "mid"
    return levels


def assign_groups(pair_counts: PairCounts, directions: Iterable[tuple[str, str]]) -> dict[tuple[str, str], list[str]]:
    """Map each `(source, target)` of `directions` to the names of its groups.

    A direction that is not in `pair_counts` belongs to "zero_shot" only. A trained direction belongs to "supervised",
    to the resource level of its lower-resource language and, with English on one side, to "into_english" or
    "from_english" and a combined group such as "high_into_english". Another central language gives names such as
    "into_fra". Monolingual entries of `pair_counts` are ignored.
    """
    pair_counts = {(source, target): count for (source, target), count in pair_counts.items() if source != target}
    central, levels = find_central_language(pair_counts), assign_resource_levels(pair_counts)
    central_name = "english" if central and get_base_language(central) == "en" else central

    def list_groups(source: str, target: str) -> list[str]:
        if (source, target) not in pair_counts:
            return [ZERO_SHOT]
        lowest = sorted((levels[code] for code in (source, target) if code in levels), key=RESOURCE_LEVELS.index)[-1:]
        sides = [f"into_{central_name}"] if target == central else [f"from_{central_name}"] if source == central else []
        return [SUPERVISED, *lowest, *sides, *(f"{level}_{side}" for level in lowest for side in sides)]

    return {(source, target): list_groups(source, target) for source, target in directions}


def get_primary_group(groups: Sequence[str]) -> str:
    """Return the group under which a direction with these `groups` is displayed: its resource level, if it has one."""
    return groups[1] if len(groups) > 1 else groups[0]


def sort_groups(groups: Iterable[str]) -> list[str]:
    """Return the distinct `groups` in display order: supervised, into and from the central language, zero-shot.

    Each is followed by its resource levels.
    """

    def get_sort_key(name: str) -> tuple[int, int]:
        prefix = name.partition("_")[0]
        section = 3 if name == ZERO_SHOT else 2 if "from_" in name else 1 if "into_" in name else 0
        return section, RESOURCE_LEVELS.index(prefix) if prefix in RESOURCE_LEVELS else -1

    return sorted(set(groups), key=get_sort_key)
