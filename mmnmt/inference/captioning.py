"""Generated captions: one for each image in each language, kept as an ordinary multi-way corpus with an image list.

A captioner is the translation model with an empty source.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from mmnmt.checkpoint.stored import StoredModel
from mmnmt.checkpoint.weights import load_transformer
from mmnmt.corpus.bitext import IMAGE_LIST_SUFFIX
from mmnmt.data.examples import RaggedTokens
from mmnmt.errors import UserError
from mmnmt.generation.length import CAPTION_LENGTH, compute_max_lengths
from mmnmt.generation.search import Searcher
from mmnmt.nn.hardware import resolve_device
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.text.segmentation import join_sentences
from mmnmt.visual.store import Features

IMAGES_PER_BATCH = 1024


def write_captions(
    model: StoredModel, features: Features, codes: Sequence[str], output_directory: Path, device: str
) -> None:
    """Caption all images of `features` greedily, in the languages `codes` or else in all that `model` can caption."""
    model.config.check_image_feature_dim(features.feature_dim)
    supported = sorted({direction["target"] for direction in model.directions if direction.get("captioned")})
    languages = sorted({model.vocabulary.resolve_language(code) for code in codes}) or supported
    if not languages or not {*languages} <= {*supported}:
        hint = f"choose from: {', '.join(supported)}" if supported else "train it with --objectives captions"
        raise UserError(f"{model.path} was not trained to write these captions; {hint}")
    searcher = Searcher(load_transformer(model).to(resolve_device(device)))
    with create_directory_atomically(output_directory) as directory:
        _write_lines(directory / f"captions{IMAGE_LIST_SUFFIX}", features.names)
        for language in languages:
            lines, target = [], model.vocabulary.languages.index(language)
            for start in tqdm(range(0, len(features.names), IMAGES_PER_BATCH), language, disable=None):
                rows = np.arange(start, min(start + IMAGES_PER_BATCH, len(features.names)))
                targets, max_lengths = (
                    np.full(len(rows), target),
                    compute_max_lengths(np.full(len(rows), CAPTION_LENGTH)),
                )
                outputs = searcher.generate(
                    RaggedTokens.create_empty(len(rows)), targets, max_lengths, images=features.read_batch(rows)
                )
                # A caption that reaches the maximum length repeats itself, and is left blank.
                lines += model.vocabulary.decode(ids if len(ids) < max_lengths[0] else [] for ids in outputs.tolist())
            captions = [join_sentences([line.replace("\ufffd", "")]) for line in lines]  # from invalid UTF-8
            _write_lines(directory / f"captions.{language}", captions)


def _write_lines(path: Path, lines: Sequence[str]) -> None:
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
