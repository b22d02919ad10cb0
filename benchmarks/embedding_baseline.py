"""The sentence-transformers baselines: its trainer with a triplet loss, and its `encode`."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.embedding_data import TrainingData
from mmnmt.embedding.embedder import Embedder
from mmnmt.nn.hardware import supports_bf16
from mmnmt.storage.atomic import create_directory_atomically

BATCH_SIZES = (16, 32, 64)  # the baseline is `encode` at the fastest of these


def fine_tune_baseline(encoder: str, data: TrainingData, output_directory: Path) -> None:
    """Fine-tune all layers of `encoder` for two epochs, the default of `specialize`, into `output_directory`.

    The word embeddings stay frozen: that is faster, and the English ones would drift from those of other languages.
    """
    from datasets import Dataset
    from sentence_transformers import (
        DefaultBatchSampler,
        SentenceTransformer,
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import losses

    model: Any = SentenceTransformer(encoder, device="cpu")
    model[0].auto_model.get_input_embeddings().requires_grad_(False)
    labels = np.unique(data.labels, return_inverse=True)[1]
    loss = losses.BatchHardSoftMarginTripletLoss(model, losses.BatchHardTripletLossDistanceFunction.cosine_distance)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        create_directory_atomically(output_directory) as directory,
        redirect_stdout(sys.stderr),
    ):
        training_arguments = SentenceTransformerTrainingArguments(
            temporary_directory,
            num_train_epochs=2,
            per_device_train_batch_size=32,
            learning_rate=1e-4,
            warmup_steps=0.1,
            batch_sampler=lambda _, **options: DefaultBatchSampler(_sample_positive_pairs(labels), **options),
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            bf16=supports_bf16(torch.device("cpu")),
        )
        dataset = Dataset.from_dict({"sentence": data.sentences, "label": labels.tolist()})
        SentenceTransformerTrainer(model, training_arguments, train_dataset=dataset, loss=loss).train()
        model.save(str(directory), create_model_card=False)


def _sample_positive_pairs(labels: np.ndarray) -> list[int]:
    """Return shuffled pairs of indices with equal `labels`, flattened.

    The library's `group_by_label` sampler ends each epoch with batches of frequent intents only.
    """
    rng = np.random.default_rng(0)
    by_label = np.lexsort((rng.random(len(labels)), labels))[: len(labels) // 2 * 2]
    return rng.permutation(by_label.reshape(-1, 2)).ravel().tolist()


def compare_speed(encoder: str, lines: list[str]) -> dict[str, Any]:
    """Return the sentences per second of `encode` and `Embedder` on `lines`, with tokenization but without loading."""
    from sentence_transformers import SentenceTransformer

    def measure_throughput(embed: Callable[[list[str]], np.ndarray]) -> tuple[float, np.ndarray]:
        embed(lines[:32])  # warmup
        start = time.perf_counter()
        embeddings = embed(lines)
        return round(len(lines) / (time.perf_counter() - start), 1), embeddings

    encode = partial(SentenceTransformer(encoder, device="cpu").encode, normalize_embeddings=True)
    baselines = {
        size: measure_throughput(partial(encode, batch_size=size, show_progress_bar=False)) for size in BATCH_SIZES
    }
    baseline_speed, expected = max(baselines.values(), key=lambda result: result[0])
    summary: dict[str, Any] = {
        "sentences": len(lines),
        "peer_by_batch_size": {size: baselines[size][0] for size in baselines},
    }
    for name, compute_type in (("float32", "float32"), ("default", None)):
        speed, embeddings = measure_throughput(Embedder(encoder, compute_type=compute_type).embed)
        cosines = (embeddings * expected).sum(1)
        summary[name] = {"speed": speed, "mean_cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}
    return summary | {
        "float32_ratio": summary["float32"]["speed"] / baseline_speed,
        "ratio": summary["default"]["speed"] / baseline_speed,
    }
