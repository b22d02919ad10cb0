"""Exports plain CTranslate2 models, which are served without mmnmt."""

import json
from collections.abc import Sequence
from pathlib import Path

from mmnmt.checkpoint.stored import MAX_POSITIONS, StoredModel
from mmnmt.inference.conversion import Converter
from mmnmt.inference.ctranslate2_backend import build_search_options
from mmnmt.inference.translator import DEFAULT_BEAM_SIZE
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.vocab.vocabulary import MODEL_FILE


def export_ctranslate2(
    model: StoredModel, target_languages: Sequence[str], output_directory: Path, int8: bool = True
) -> None:
    """Write one CTranslate2 model for each of `target_languages` into the new `output_directory`.

    Each subdirectory also holds the SentencePiece model and, in `options.json`, the arguments for `translate_batch`.
    """
    languages = sorted({model.resolve_target_language(code) for code in target_languages})
    # CTranslate2's own defaults are a beam size of 2, and silent truncation after 256 tokens.
    options = {"beam_size": DEFAULT_BEAM_SIZE, "max_decoding_length": MAX_POSITIONS, **build_search_options(model)}
    with create_directory_atomically(output_directory) as directory:
        converter = Converter(model, int8)
        for language in languages:
            (directory / language).mkdir()
            converter.write_model(language, directory / language)
            (directory / language / MODEL_FILE).write_bytes(model.vocabulary.model)
            (directory / language / "options.json").write_text(json.dumps(options) + "\n")
