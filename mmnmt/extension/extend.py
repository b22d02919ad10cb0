"""`mmnmt extend`: write a run directory at update 0, with the extended model, its dataset and a fine-tuning recipe."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from mmnmt.checkpoint.stored import StoredModel, open_model, write_initial_checkpoint
from mmnmt.corpus.discovery import find_bitexts
from mmnmt.data.dataset import BinarizedDataset, get_token_dtype, write_manifest
from mmnmt.data.mixture import count_target_tokens
from mmnmt.data.preparation.options import Options
from mmnmt.data.preparation.staging import StagedCorpus, select_bitexts, stage_corpus
from mmnmt.errors import UserError
from mmnmt.extension.data import (
    DATA_DIRECTORY,
    ExtensionSummary,
    append_parent_data,
    find_parent_dataset,
    read_held_out_sentences,
    reject_duplicate_corpus,
    summarize_extension,
)
from mmnmt.extension.initialization import find_closest_language, initialize_weights, parse_related_languages
from mmnmt.extension.options import DEFAULT_OLD_SHARE, Extension
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.vocab.extension import extend_model
from mmnmt.vocab.shortlists import select_shortlists
from mmnmt.vocab.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

RECIPE_FILE = "recipe.yaml"
MAX_PIECES_PER_LANGUAGE, MIN_PIECE_FREQUENCY = 4000, 10  # limits on new pieces without --new-pieces
MIN_UPDATES, MAX_UPDATES = 200, 10_000
MIN_TOKENS_PER_UPDATE, MAX_MICRO_BATCH_TOKENS = 2048, 8192


class FineTuningSchedule(NamedTuple):
    epochs: int  # over the new corpus
    lr_times_embed_dim: float  # the learning rate is this value divided by `embed_dim`
    adamw_lr_scale: float  # learning rate of the embeddings, relative to the base learning rate
    new_lr_scale: float | None  # learning rate of the new embeddings, relative to the pretrained ones
    min_dropout: float


# `grow` uses a low learning rate against catastrophic forgetting. `adapt` has no old languages to preserve.
SCHEDULES = {"grow": FineTuningSchedule(4, 0.25, 0.25, 20, 0.0), "adapt": FineTuningSchedule(12, 0.6, 1.5, None, 0.1)}


def extend(
    model: Path | str,
    corpora: Iterable[Path | str],
    out: Path | str,
    how: Extension = Extension(),  # noqa: B008
    options: Options = Options(),  # noqa: B008
) -> ExtensionSummary:
    """Extend a trained model with the languages or the domain of `corpora`, and return a summary of the changes.

    Args:
        model: The parent: a run directory, a checkpoint or an export. It is not modified.
        corpora: Files or directories of parallel text.
        out: The run directory to create, atomically.
        how: The extension mode and the initialization of the new parameters.
        options: The preprocessing configuration, as for `prepare`.
    """
    parent, is_grow_mode = open_model(model), how.mode == "grow"
    parent_languages, parent_dataset = parent.vocabulary.languages, find_parent_dataset(parent, how.data)
    old_share = _validate_config(how, parent, parent_dataset)
    sources = select_bitexts(find_bitexts(corpora), options.pairs, parent_languages)
    held_out = read_held_out_sentences(parent_dataset) if parent_dataset else ()
    with create_directory_atomically(Path(out)) as directory:
        data_directory = directory / DATA_DIRECTORY
        with stage_corpus(
            sources, data_directory, options, parent_languages if is_grow_mode else (), held_out
        ) as corpus:
            new_languages = [
                language for language in sorted(corpus.sentence_counts) if language not in parent_languages
            ]
            related_languages = _select_related_languages(new_languages, corpus, parent, how)
            if is_grow_mode:
                vocabulary = _extend_vocabulary(parent.vocabulary, corpus, related_languages, how.new_pieces)
            else:
                vocabulary = corpus.build_vocabulary(corpus.train_model())
            splits = corpus.write_splits(vocabulary)
        if is_grow_mode and parent_dataset:
            reject_duplicate_corpus(splits["train"], parent_dataset)
            splits = append_parent_data(
                splits, parent_dataset, parent, data_directory, get_token_dtype(len(vocabulary))
            )
        write_manifest(data_directory, splits)
        dataset = BinarizedDataset(data_directory)
        weights = initialize_weights(parent, dataset, related_languages, how.new_rows)
        config = replace(parent.config, vocab_size=len(vocabulary), num_languages=len(vocabulary.languages))
        languages = set(vocabulary.languages)  # `adapt` drops languages, and with them their trained directions
        directions = [entry for entry in parent.directions if {entry["source"], entry["target"]} <= languages]
        write_initial_checkpoint(directory, vocabulary, config, weights, directions, parent.fairseq_settings)
        recipe = _build_recipe(parent, dataset, old_share, how.frozen)
        (directory / RECIPE_FILE).write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
        return summarize_extension(parent.vocabulary, dataset, parent_dataset, related_languages)


def _validate_config(config: Extension, parent: StoredModel, parent_dataset: BinarizedDataset | None) -> float | None:
    """Reject conflicting settings. Returns the effective `old_share`, or None if no parent data will be included."""
    if parent.config.image_feature_dim:
        raise UserError(f"{parent.path} is a multimodal model; only text-only models can be extended")
    if config.mode == "adapt":
        flags = {"--old-share": config.old_share, "--frozen": config.frozen or None, "--new-pieces": config.new_pieces}
        if flag := next((flag for flag, value in flags.items() if value is not None), None):
            raise UserError(f"--mode adapt replaces the vocabulary and the data; use --mode grow, or remove {flag}")
        return None
    if config.frozen and config.old_share:
        raise UserError(
            "--frozen does not train the parent's languages, so it needs no parent data; remove --old-share"
        )
    old_share = 0.0 if config.frozen else DEFAULT_OLD_SHARE if config.old_share is None else config.old_share
    if not 0 <= old_share < 1:
        raise UserError(f"--old-share must be in [0, 1), got {old_share}")
    if old_share and parent_dataset is None:
        raise UserError(
            f"cannot find the training data of {parent.path}, which prevents catastrophic forgetting; "
            "pass its directory as --data, or use --frozen"
        )
    return old_share if parent_dataset else None


def _select_related_languages(
    new_languages: Sequence[str], corpus: StagedCorpus, parent: StoredModel, config: Extension
) -> dict[str, str]:
    """Map each new language to the parent language that initializes it: that of `--like`, or else the closest."""
    if not new_languages:
        reason = f"the model already supports {', '.join(sorted(corpus.sentence_counts))}"
        if config.frozen:
            raise UserError(f"{reason}, and --frozen trains only new languages; remove it for domain adaptation")
        logger.info("%s, so the corpus is treated as a new domain", reason)
    explicit = parse_related_languages(config.like, new_languages, parent)
    return {
        language: explicit.get(language) or find_closest_language(corpus.count_words([language]), parent)
        for language in new_languages
    }


def _extend_vocabulary(
    old: Vocabulary, corpus: StagedCorpus, related_languages: Mapping[str, str], max_new_pieces: int | None
) -> Vocabulary:
    """Append pieces learned from `corpus`, for the new languages only, or for all languages of a new domain."""
    options, languages = corpus.options, list(related_languages) or sorted(corpus.sentence_counts)
    default_limits = MAX_PIECES_PER_LANGUAGE * len(languages), MIN_PIECE_FREQUENCY
    limits = default_limits if max_new_pieces is None else (max_new_pieces, 2)
    model = extend_model(
        old.model, corpus.count_words(languages), list(related_languages), *limits, options.character_coverage
    )
    language_vocab_sizes = {code: old.get_vocab_size(code) for code in old.languages if code not in languages}
    sizes = language_vocab_sizes, (len(old), len(old.languages))
    shortlists = {
        code: old.get_shortlist(related_languages.get(code, code)) for code in (*old.languages, *related_languages)
    }
    provisional = Vocabulary(model, shortlists, *sizes, old.normalization)
    counts, copies = corpus.tokenize_text(provisional)
    additions = select_shortlists(
        provisional, {code: counts[code] for code in languages}, copies, options.output_set_size
    )
    shortlists = shortlists | {code: np.union1d(shortlists[code], token_ids) for code, token_ids in additions.items()}
    return Vocabulary(model, shortlists, *sizes, old.normalization)


def _build_recipe(
    parent: StoredModel, dataset: BinarizedDataset, old_share: float | None, frozen: bool
) -> dict[str, object]:
    """Return the fine-tuning recipe: the parent's architecture, and a schedule proportional to the new corpus.

    `old_share` is None if `dataset` contains no parent data.
    """
    config, directions = parent.config, dataset.get_split("train").directions
    new_directions = [direction for direction in directions if not direction.pair.from_parent]
    # A parent that was trained in one direction only, such as into English, keeps that restriction on its own data.
    selected_names = {f"{entry['source']}-{entry['target']}" for entry in parent.directions}
    selected_names |= {direction.name for direction in new_directions}
    all_names = {direction.name for direction in directions}
    schedule = SCHEDULES["grow" if dataset.vocabulary.parent_sizes else "adapt"]
    token_count = schedule.epochs * sum(map(count_target_tokens, new_directions)) / (1 - (old_share or 0))
    update_count = min(max(round(token_count / MIN_TOKENS_PER_UPDATE), MIN_UPDATES), MAX_UPDATES)
    tokens_per_update = MIN_TOKENS_PER_UPDATE * max(1, round(token_count / update_count / MIN_TOKENS_PER_UPDATE))
    valid_names = {entry.name for entry in dataset.splits["valid"].directions} if "valid" in dataset.splits else set()
    valid_directions = [direction.name for direction in new_directions if direction.name in valid_names]
    flags = {
        "arch": "mmnmt_base",
        "encoder-layers": config.encoder_layers,
        "decoder-layers": config.decoder_layers,
        "width": config.embed_dim,
        "feed-forward-width": config.ffn_dim,
        "heads": config.num_heads,
        "attention-width": config.attention_dim,
        "no-language-norm": not config.language_norm,
        "no-language-projection": not config.language_projection,
        "full-output-layer": not config.use_shortlist,
        "dropout": max(config.dropout, schedule.min_dropout),
        "label-smoothing": 0.1,
        "directions": ",".join(sorted(all_names & selected_names))
        if old_share and all_names - selected_names
        else None,
        "sampling-temperature": parent.fairseq_settings.get("task", {}).get("sampling_temperature"),
        "targets-per-update": 16,
        "old-share": old_share,
        "only-new": frozen,
        "tokens-per-update": tokens_per_update,
        "max-tokens": min(tokens_per_update, MAX_MICRO_BATCH_TOKENS),
        "max-update": update_count,
        "optimizer": "muon",
        "lr": float(f"{schedule.lr_times_embed_dim / config.embed_dim:.2g}"),
        "adamw-lr-scale": schedule.adamw_lr_scale,
        "new-lr-scale": schedule.new_lr_scale,
        "muon-momentum": 0.85,
        "adam-betas": "(0.8, 0.999)",
        "weight-decay": 0 if frozen else None,
        "lr-scheduler": "polynomial_decay",
        "warmup-updates": update_count // 40,
        "disable-validation": not valid_directions,
        "valid-directions": ",".join(valid_directions) or None,
        "best-checkpoint-metric": "chrf",
        "validate-interval": MAX_UPDATES,
        "save-interval": MAX_UPDATES,
        "save-interval-updates": -(-update_count // 4),
        "keep-interval-updates": 2,
        "no-epoch-checkpoints": True,
        "log-format": "simple",
        "log-interval": 50,
    }
    return {name: value for name, value in flags.items() if value is not None and value is not False}
