"""The CPU backend: one CTranslate2 model for each target language, built on demand and cached on disk."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import ctranslate2
import numpy as np

from mmnmt.checkpoint.stored import StoredModel
from mmnmt.data.batching import batch_equal_lengths
from mmnmt.errors import UserError
from mmnmt.storage.directory_cache import DirectoryCache
from mmnmt.vocab.vocabulary import BOS, PAD, UNK

if TYPE_CHECKING:
    from mmnmt.inference.conversion import Converter

CONVERSION_VERSION = 1  # increment it when conversion.py's output changes, so that cached targets are rebuilt
DEFAULT_COMPUTE_TYPE = "int8"
MAX_LOADED_TARGETS = 4
BATCH_TOKENS = 2560  # source tokens times the beam size


class SearchOptions(TypedDict):
    """Keywords of CTranslate2's `translate_batch`."""

    max_input_length: int
    suppress_sequences: list[list[str]]


def build_search_options(model: StoredModel) -> SearchOptions:
    """Return the options that every call needs for `model`. By default CTranslate2 truncates long input silently."""
    vocabulary = model.vocabulary
    suppressed_ids = (
        [] if model.config.use_shortlist else [BOS, PAD, UNK, *map(vocabulary.get_tag_id, vocabulary.languages)]
    )
    return {"max_input_length": 0, "suppress_sequences": [[vocabulary.pieces[id_]] for id_ in suppressed_ids]}


class CTranslate2Backend:
    """A `Backend` without images, which decodes in `compute_type` on `thread_count` cores."""

    def __init__(self, model: StoredModel, compute_type: str | None, thread_count: int) -> None:
        self.model, self.compute_type, self.thread_count = model, compute_type or DEFAULT_COMPUTE_TYPE, thread_count
        supported = sorted(ctranslate2.get_supported_compute_types("cpu"))
        if self.compute_type not in supported:
            raise UserError(f"compute type on this CPU must be one of {', '.join(supported)}, got {compute_type!r}")
        self.options = dict(build_search_options(model))
        self._is_int8 = self.compute_type.startswith("int8")
        self._piece_ids = {piece: id_ for id_, piece in enumerate(model.vocabulary.pieces)}
        self._cache = DirectoryCache()
        self._loaded: dict[str, ctranslate2.Translator] = {}  # the most recently used is last
        self._lock = threading.Lock()

    def generate(
        self,
        sources: Sequence[Sequence[int]],
        language: str,
        beam_size: int,
        max_lengths: np.ndarray,
        images: Sequence[np.ndarray] = (),
    ) -> list[list[int]]:
        """See `Backend`. Sources of equal length must have equal `max_lengths`."""
        engine, pieces = self.get_engine(language), self.model.vocabulary.pieces
        outputs: list[list[int]] = [[] for _ in sources]

        def decode_batch(indices: list[int]) -> None:
            options = {"beam_size": beam_size, "max_decoding_length": int(max_lengths[indices[0]]), **self.options}
            results = engine.translate_batch([[pieces[id_] for id_ in sources[index]] for index in indices], **options)
            for index, result in zip(indices, results, strict=True):
                outputs[index] = [self._piece_ids[piece] for piece in result.hypotheses[0]]

        max_sentences = -(-len(sources) // self.thread_count)  # leaves work for every core
        batches = batch_equal_lengths(np.array(list(map(len, sources))), BATCH_TOKENS // beam_size, max_sentences)
        # Unlike CTranslate2's own queue, the pool drops the waiting batches on Ctrl-C.
        with ThreadPoolExecutor(engine.num_translators) as pool:
            list(pool.map(decode_batch, (batch.tolist() for batch in batches)))
        return outputs

    def get_engine(self, language: str) -> ctranslate2.Translator:
        """Return the CTranslate2 model that translates into `language`, loading or building it if needed."""
        with self._lock:
            engine = self._loaded.pop(language, None)
            if engine is None:
                if len(self._loaded) == MAX_LOADED_TARGETS:
                    del self._loaded[next(iter(self._loaded))]
                engine = self._load_engine(language)
            self._loaded[language] = engine
            return engine

    def _load_engine(self, language: str) -> ctranslate2.Translator:
        # One core for each batch. Threads within a batch synchronize at every small product, which can cost more than
        # they save.
        def load_directory(directory: Path) -> ctranslate2.Translator:
            threads = {"inter_threads": self.thread_count, "intra_threads": 1}
            return ctranslate2.Translator(str(directory), "cpu", compute_type=self.compute_type, **threads)

        inputs = (self.model.fingerprint, language, self._is_int8, CONVERSION_VERSION, ctranslate2.__version__)
        key = hashlib.sha256(repr(inputs).encode()).hexdigest()
        return self._cache.load_or_build(
            key, lambda directory: self._converter.write_model(language, directory), load_directory
        )

    @cached_property
    def _converter(self) -> "Converter":
        from mmnmt.inference.conversion import Converter  # imports torch, which a cached target does not need

        return Converter(self.model, self._is_int8)
