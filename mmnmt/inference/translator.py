"""The Python API for translating text."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import ctranslate2
import numpy as np

from mmnmt.checkpoint.stored import open_model
from mmnmt.corpus.languages import get_base_language
from mmnmt.cpu import count_available_cores
from mmnmt.errors import UserError
from mmnmt.inference.backend import Backend, translate_token_ids
from mmnmt.inference.ctranslate2_backend import CTranslate2Backend
from mmnmt.inference.glossary_file import read_glossary
from mmnmt.inference.segmentation import encode_with_splitting
from mmnmt.text.casing import is_all_caps, truecase_text, uppercase_text
from mmnmt.text.glossary import Glossary
from mmnmt.text.pipeline import Sentence, TranslateSentences, translate_lines
from mmnmt.text.segmentation import join_sentences

type LineImages = Sequence[np.ndarray | None]  # for each line, its image's [regions, image_feature_dim] or None
DEFAULT_BEAM_SIZE = 4
MAX_BEAM_SIZE = 100  # a step takes twice as many candidates, and a shortlist may have only the 352 common pieces


class Translator:
    """Translates with the run directory, checkpoint or export at `path`. Threads may share one instance.

    `device` is "cpu", "cuda", "cuda:N" or "auto", which takes a GPU if there is one and `compute_type` is not an
    integer type. `compute_type` defaults to "int8" on a CPU and "float16" on a GPU. `threads` is the number of CPU
    cores, by default all that the process may use.
    """

    def __init__(
        self, path: Path | str, device: str = "cpu", compute_type: str | None = None, threads: int | None = None
    ) -> None:
        if threads is not None and threads < 1:
            raise UserError(f"threads must be at least 1, got {threads}")
        self.model = open_model(path)
        self.languages = self.model.vocabulary.languages
        self.device = _select_device(compute_type) if device == "auto" else device
        self._thread_count = threads or count_available_cores()
        self.backend: Backend
        if self.device == "cpu":
            self.backend = CTranslate2Backend(self.model, compute_type, self._thread_count)
        else:
            from mmnmt.inference.torch_backend import TorchBackend

            self.backend = TorchBackend(self.model, self.device, compute_type)

    def translate(
        self,
        lines: Iterable[str],
        to: str,
        source: str | None = None,
        pivot: str | None = None,
        beam: int = DEFAULT_BEAM_SIZE,
        images: LineImages | None = None,
        protect: bool = True,
        glossary: Glossary | Mapping[str, str] | Path | str | None = None,
    ) -> list[str]:
        """Return the translation of each of `lines` into the language `to`, with `beam` as the beam size.

        The model is not told the `source` language. Giving it tokenizes the text as in training, selects the rules
        for sentence boundaries, and skips a `pivot` that is the same language. `images` has an entry for each line.
        With `protect`, tags, URLs, placeholders, emoji and segments without letters are copied, lost numbers are
        restored, and sentences in capitals are truecased. `glossary` maps source terms to target terms, or is a CSV or
        TSV file of them.
        """
        if isinstance(lines, str | bytes):
            raise TypeError("translate takes a list of lines; for a single one, write translate([line], ...)[0]")
        target = self.model.resolve_target_language(to)
        source = None if source is None else self.model.vocabulary.resolve_language(source)
        if isinstance(glossary, str | Path):
            glossary = read_glossary(Path(glossary), source, target)
        elif isinstance(glossary, Mapping):
            glossary = Glossary(glossary)
        if pivot is not None and self.model.resolve_target_language(pivot) not in (source, target):
            pivot = self.resolve_pivot(pivot)
            lines = self.translate_mixed(((line, source) for line in lines), pivot, beam, images, protect, glossary)
            source, glossary = pivot, glossary and glossary.identity  # the pivot text has the target terms already
        return self.translate_mixed(((line, source) for line in lines), target, beam, images, protect, glossary)

    def resolve_pivot(self, code: str) -> str:
        """Return the model's code for the pivot language `code`, which it must both generate and read."""
        pivot = self.model.resolve_target_language(code)
        if all(direction["source"] != pivot for direction in self.model.directions):
            raise UserError(f"pivot language {pivot!r} is not a source language of this model; choose another, or none")
        return pivot

    def translate_mixed(
        self,
        lines: Iterable[tuple[str, str | None]],
        to: str,
        beam_size: int = DEFAULT_BEAM_SIZE,
        images: LineImages | None = None,
        protect: bool = True,
        glossary: Glossary | None = None,
    ) -> list[str]:
        """Like `translate`, for (text, source language) `lines`. Lines of different languages share batches."""
        if not 1 <= beam_size <= MAX_BEAM_SIZE:
            raise UserError(f"beam size must be in [1, {MAX_BEAM_SIZE}], got {beam_size}")
        target, lines = self.model.resolve_target_language(to), list(lines)
        languages = [language for _, language in lines]
        base_languages = {language: language and get_base_language(language) for language in set(languages)}
        line_images = {} if images is None else self._index_images(images, len(lines))
        translate_sentences = partial(self._translate_sentences, languages, line_images, target, beam_size)
        return translate_lines(
            [(text, base_languages[language]) for text, language in lines],
            partial(self._translate_truecased, translate_sentences, languages, target)
            if protect
            else translate_sentences,
            self.model.vocabulary.normalize_source,
            protect,
            glossary,
        )

    def _translate_truecased(
        self, translate: TranslateSentences, languages: Sequence[str | None], target: str, sentences: Sequence[Sentence]
    ) -> list[str]:
        """Call `translate` with the all-caps `sentences` truecased, and convert their translations to capitals."""
        sentences = list(sentences)
        indices = [index for index, sentence in enumerate(sentences) if is_all_caps(sentence.text)]
        for index in indices:
            text, line_index = sentences[index]
            language = languages[line_index]
            encode = partial(self.model.vocabulary.encode, language=language)
            sentences[index] = Sentence(
                truecase_text(text, language and get_base_language(language), encode), line_index
            )
        outputs = translate(sentences)
        for index in indices:
            outputs[index] = uppercase_text(outputs[index], get_base_language(target))
        return outputs

    def _translate_sentences(
        self,
        languages: Sequence[str | None],
        line_images: Mapping[int, np.ndarray],
        target: str,
        beam_size: int,
        sentences: Sequence[Sentence],
    ) -> list[str]:
        """Translate plain `sentences`. `languages` and `line_images` are indexed by their `line_index`."""
        vocabulary, texts_by_language = self.model.vocabulary, defaultdict(list)
        for text, index in sentences:
            texts_by_language[languages[index]].append(text)
        encoded = {
            code: iter(encode_with_splitting(texts, vocabulary, code)) for code, texts in texts_by_language.items()
        }
        # Equal sentences are translated once, unless they have an image: then the key includes the line's index.
        keys = [
            [(tuple(ids), index if index in line_images else -1) for ids in next(encoded[languages[index]])]
            for _, index in sentences
        ]
        translations = dict.fromkeys((key for parts in keys for key in parts), "")
        for has_image in (False, True):
            if group := [key for key in translations if (key[1] >= 0) == has_image]:
                backend = self._image_backend if has_image else self.backend
                sources, group_images = (
                    [ids for ids, _ in group],
                    [line_images[index] for _, index in group if has_image],
                )
                outputs = translate_token_ids(backend, sources, target, beam_size, group_images)
                translations.update(zip(group, vocabulary.decode(outputs), strict=True))
        return [join_sentences(translations[key] for key in parts) for parts in keys]

    @cached_property
    def _image_backend(self) -> Backend:
        """CTranslate2 has no attention over image regions."""
        if self.device != "cpu":
            return self.backend
        import torch

        from mmnmt.inference.torch_backend import TorchBackend

        torch.set_num_threads(self._thread_count)
        return TorchBackend(self.model, "cpu")

    def _index_images(self, images: LineImages, line_count: int) -> dict[int, np.ndarray]:
        if len(images) != line_count:
            raise UserError(f"there are {line_count} lines but {len(images)} images; give None for a line without one")
        line_images = {index: image for index, image in enumerate(images) if image is not None}
        for image in line_images.values():
            if not (isinstance(image, np.ndarray) and image.ndim == 2 and len(image) and np.isfinite(image).all()):
                raise UserError("an image must be a finite array [regions, feature dim]; take it from Features.images")
            self.model.config.check_image_feature_dim(image.shape[1])
        return line_images


def _select_device(compute_type: str | None) -> str:
    # CTranslate2 asks the driver, so a machine without a GPU does not pay for importing torch.
    if (compute_type or "").startswith("int") or not ctranslate2.get_cuda_device_count():
        return "cpu"
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
