"""The Eole baseline: training on the same token ids as mmnmt. Eole runs in a separate environment."""

import json
import re
from pathlib import Path

import numpy as np

from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.mixture import Mixture
from mmnmt.nn.config import Architecture
from mmnmt.vocab.vocabulary import UNK

PAIR_COUNT = 50_000
REPORT_PATTERN = re.compile(r"Step +\d+.*bsz: *\d+/ *(\d+)/")


def write_text(dataset: BinarizedDataset, directory: Path) -> None:
    """Write a temperature-sampled corpus of token ids to `directory`, so that Eole neither samples nor tokenizes."""
    directory.mkdir()
    split, rng, rows = dataset.get_split("train"), np.random.default_rng(0), []
    probabilities = Mixture(
        np.array([direction.pair.record_count for direction in split.directions])
    ).compute_probabilities(0)
    for direction, count in zip(split.directions, rng.multinomial(PAIR_COUNT, probabilities), strict=True):
        sentences, tag = list(split.iter_sentences(direction)), dataset.vocabulary.get_tag_id(direction.target)
        rows += [([tag, *sentences[row][0]], sentences[row][1]) for row in rng.integers(len(sentences), size=count)]
    order = rng.permutation(len(rows))
    for side, name in enumerate(("source", "target")):
        (directory / name).write_text("".join(" ".join(map(str, rows[row][side])) + "\n" for row in order))
    (directory / "vocabulary").write_text(
        "".join(f"{token_id}\t1\n" for token_id in range(UNK + 1, len(dataset.vocabulary)))
    )


def write_config(
    text_directory: Path,
    run_directory: Path,
    architecture: Architecture,
    batch: tuple[int, int],
    update_count: int,
    precision: str,
) -> Path:
    """Write Eole's configuration and return its path. `batch` is (padded tokens per micro-batch, update frequency)."""
    training = {
        "model_path": str(run_directory / "model"), "train_steps": update_count, "save_checkpoint_steps": 0,
        "num_workers": 0,
        "batch_type": "tokens", "normalization": "tokens", "batch_size": batch[0], "accum_count": [batch[1]],
        "bucket_size": PAIR_COUNT, "optim": "adam", "adam_beta2": 0.98, "learning_rate": 1e-4, "max_grad_norm": 0,
        "dropout": [0.1], "attention_dropout": [0.0], "label_smoothing": 0.1, "compute_dtype": precision,
        "self_attn_backend": "pytorch", "param_init_method": "xavier_uniform", "log_attention_entropy": False,
    }  # fmt: skip
    model = {
        "architecture": "transformer", "hidden_size": architecture.embed_dim, "heads": architecture.num_heads,
        "encoder": {"layers": architecture.encoder_layers}, "decoder": {"layers": architecture.decoder_layers},
        "transformer_ff": architecture.ffn_dim, "share_embeddings": True, "share_decoder_embeddings": True,
        "embeddings": {"word_vec_size": architecture.embed_dim, "position_encoding_type": "SinusoidalConcat"},
    }  # fmt: skip
    config = {
        "data": {"mixed": {"path_src": str(text_directory / "source"), "path_tgt": str(text_directory / "target")}},
        "src_vocab": str(text_directory / "vocabulary"), "src_vocab_size": 10**6, "share_vocab": True,
        "report_every": 1, "seed": 1, "training": training, "model": model,
    }  # fmt: skip
    (run_directory / "config.yaml").write_text(json.dumps(config))
    return run_directory / "config.yaml"


def parse_token_count(line: str) -> float | None:
    """Return the target tokens per micro-batch in a log `line`, or None if the line does not report an update."""
    return float(match[1]) if (match := REPORT_PATTERN.search(line)) else None
