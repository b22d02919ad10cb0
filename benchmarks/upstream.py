"""The upstream fairseq baseline: multilingual training on the same token ids as mmnmt."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mmnmt.data.dataset import MANIFEST_FILE, BinarizedDataset, Direction
from mmnmt.data.prepare import Options, prepare
from mmnmt.nn.config import Architecture
from mmnmt.storage.resources import PACKAGE_DIRECTORY
from mmnmt.vocab.vocabulary import EOS, UNK


def prepare_datasets(corpus: Path, config: Options, work_directory: Path) -> tuple[BinarizedDataset, Path]:
    """Return the mmnmt dataset and the upstream data-bin of `corpus`, reusing those in `work_directory`."""
    directory, data_bin = (work_directory / f"{name}{config.vocab_size}" for name in ("mmnmt", "upstream"))
    dataset = (
        BinarizedDataset(directory) if (directory / MANIFEST_FILE).exists() else prepare([corpus], directory, config)
    )
    if not data_bin.exists():
        write_data_bin(dataset, data_bin)
    return dataset, data_bin


def write_data_bin(dataset: BinarizedDataset, directory: Path) -> None:
    """Write `dataset` as `fairseq-preprocess` would. Language tags match fairseq's, so one dictionary suffices."""
    from fairseq.data.indexed_dataset import MMapIndexedDatasetBuilder

    directory.mkdir()
    vocabulary = dataset.vocabulary
    tags = {vocabulary.get_tag_id(language) for language in vocabulary.languages}
    symbols = [piece if token_id in tags else f"p{token_id}" for token_id, piece in enumerate(vocabulary.pieces)]
    (directory / "dict.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols[UNK + 1 :]), encoding="utf-8")
    for name, split in dataset.splits.items():
        for pair in split.pairs:
            sentences = list(split.iter_sentences(Direction(pair, 0)))
            for side, language in enumerate(pair.languages):
                stem = directory / f"{name}.{'-'.join(pair.languages)}.{language}"
                builder = MMapIndexedDatasetBuilder(f"{stem}.bin", dtype=split.dtype.type)
                for sides in sentences:
                    builder.add_item(torch.from_numpy(np.append(sides[side].astype(np.int64), EOS)))
                builder.finalize(f"{stem}.idx")


def build_mmnmt_flags(dataset: BinarizedDataset, architecture: str) -> list[object]:
    return [
        dataset.directory,
        "--user-dir",
        PACKAGE_DIRECTORY,
        "--task",
        "mmnmt",
        "--arch",
        architecture,
        "--criterion",
        "mmnmt",
    ]


def build_upstream_flags(data_bin: Path, directions: Sequence[Direction], architecture: Architecture) -> list[object]:
    """Return `fairseq-train` flags for the same model, without language-specific layers, and the same sampling."""
    languages = sorted({language for direction in directions for language in direction.pair.languages})
    flags: list[object] = [
        data_bin, "--task", "translation_multi_simple_epoch", "--fixed-dictionary", data_bin / "dict.txt",
        "--langs", ",".join(languages), "--lang-pairs", ",".join(direction.name for direction in directions),
        "--encoder-langtok", "tgt", "--sampling-method", "temperature", "--sampling-temperature", 5,
        "--arch", "transformer", "--share-all-embeddings", "--optimizer", "adam", "--adam-betas", "(0.9, 0.98)",
        "--criterion", "label_smoothed_cross_entropy", "--label-smoothing", 0.1,
        "--encoder-layers", architecture.encoder_layers, "--decoder-layers", architecture.decoder_layers,
    ]  # fmt: skip
    for side in ("encoder", "decoder"):
        flags += [f"--{side}-normalize-before", f"--{side}-embed-dim", architecture.embed_dim]
        flags += [f"--{side}-ffn-embed-dim", architecture.ffn_dim]
        flags += [f"--{side}-attention-heads", architecture.num_heads]
    return flags


def parse_log_value(line: str, name: str) -> float | None:
    """Return the value `name` in a `line` of `--log-format json`, or None if the line does not report an update."""
    return float(json.loads(line[line.index("{") :])[name]) if "| train_inner |" in line else None
