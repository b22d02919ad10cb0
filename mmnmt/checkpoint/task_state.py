"""A checkpoint's `task_state`: the directions that it lists, and the compatibility checks of a resume."""

from mmnmt.checkpoint.records import DirectionStats, TaskState
from mmnmt.checkpoint.serialization import check_task_state
from mmnmt.data.objectives import Objective
from mmnmt.data.sampler import BatchSampler, SamplerState
from mmnmt.errors import UserError, format_truncated_list
from mmnmt.nn.config import DROPOUT_FLAGS, ModelConfig
from mmnmt.vocab.vocabulary import Vocabulary

MAX_LISTED_DIFFERENCES = 4


def list_directions(
    sampler: BatchSampler, state: SamplerState, parent_directions: list[DirectionStats]
) -> list[DirectionStats]:
    """Return the statistics of `sampler`'s directions in `state`, then the other `parent_directions` with `share` 0.

    `parent_directions` are those of the checkpoint that training started from.
    """
    entries: dict[tuple[str, str], DirectionStats] = {}
    rows = zip(
        sampler.directions,
        sampler.compute_direction_probabilities(state.update),
        sampler.count_sampled_pairs(state),
        strict=True,
    )
    for direction, probability, sampled_count in rows:
        # After adding a domain, a direction occurs twice: with the parent's text and with the new text.
        entry = entries.setdefault(
            (direction.source, direction.target),
            DirectionStats(source=direction.source, target=direction.target, pairs=0, checksum="", share=0.0, seen=0),
        )
        entry["pairs"] += direction.pair.record_count
        entry["checksum"] += direction.pair.checksum
        entry["share"] += float(probability)
        entry["seen"] += int(sampled_count)
        if direction.pair.is_monolingual and direction.pair.has_images and sampler.monolingual:
            entry["captioned"] = bool(sampler.monolingual.objective_fractions[Objective.captions])
    for entry in parent_directions:
        entries.setdefault((entry["source"], entry["target"]), {**entry, "share": 0.0, "seen": 0})
    return list(entries.values())


def get_pair_counts(state: TaskState) -> dict[tuple[str, str], int]:
    """Return the number of sentence pairs of each (source, target) direction in `state`."""
    return {(entry["source"], entry["target"]): entry["pairs"] for entry in state["directions"]}


def check_vocabulary(saved: TaskState, vocabulary: Vocabulary, data_directory: str) -> None:
    """Raise `UserError` unless `saved` has the `vocabulary` of `data_directory`."""
    check_task_state("the checkpoint", saved)
    if saved["vocabulary"] == vocabulary.to_files():
        return
    saved_vocabulary = Vocabulary.from_files(saved["vocabulary"])
    if len(saved_vocabulary) != len(vocabulary):
        difference = f"{len(saved_vocabulary)} pieces, not {len(vocabulary)}"
    elif saved_vocabulary.languages != vocabulary.languages:
        languages = sorted({*saved_vocabulary.languages} ^ {*vocabulary.languages})
        difference = f"other languages: {', '.join(languages) or 'reordered'}"
    else:
        difference = "other pieces" if saved_vocabulary.pieces != vocabulary.pieces else "other shortlists"
    raise UserError(
        f"the checkpoint has another vocabulary than {data_directory} ({difference}); use the data it was trained on"
    )


def check_model(saved: TaskState, current: TaskState, new_optimizer: bool) -> None:
    """Raise `UserError` if the model flags differ in anything but dropout, which a resume may change.

    With `new_optimizer`, that is without the saved optimizer state, image parameters may be added to a text-only model.
    """
    expected, actual = (ModelConfig.from_stored(state["config"]).to_options() for state in (saved, current))
    if actual["--object-width"] and not expected["--object-width"]:
        if not new_optimizer:
            raise UserError("the checkpoint's model is text-only; start a new run from it with --finetune-from-model")
        expected["--object-width"] = actual["--object-width"]
    for flag, value in actual.items():
        if flag not in DROPOUT_FLAGS and expected[flag] != value:
            raise UserError(f"the checkpoint's model has {flag} {expected[flag]}, not {value}; keep its flags")


def check_data(saved: TaskState, current: TaskState) -> None:
    """Raise `UserError` if the sampled directions or their text differ, which invalidates the sampler's state."""
    expected, actual = (
        {f"{entry['source']}-{entry['target']}": entry for entry in state["directions"] if entry["share"]}
        for state in (saved, current)
    )
    differences = [f"{name} is missing" for name in expected if name not in actual]
    for name, entry in actual.items():
        if name not in expected:
            differences.append(f"{name} is new")
        elif expected[name]["pairs"] != entry["pairs"]:
            differences.append(f"{name} has {entry['pairs']} pairs, not {expected[name]['pairs']}")
        elif expected[name]["checksum"] != entry["checksum"]:
            differences.append(f"{name} has other text")
    if differences:
        summary = format_truncated_list(differences, MAX_LISTED_DIFFERENCES)
        raise UserError(f"the run was trained on other data ({summary}); add --reset-dataloader if that is intended")
