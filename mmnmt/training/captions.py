"""Generated captions, read for the visual losses."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mmnmt.corpus.discovery import find_monolingual
from mmnmt.data.examples import RaggedTokens
from mmnmt.errors import UserError
from mmnmt.visual.store import format_image_names
from mmnmt.vocab.vocabulary import Vocabulary


class Captions:
    """The tokenized captions in `directory` of the images `names`, in memory."""

    def __init__(self, directory: Path, names: Sequence[str], vocabulary: Vocabulary) -> None:
        by_language: dict[str, dict[str, str]] = {}
        for text in find_monolingual([directory]):
            captions = by_language.setdefault(vocabulary.resolve_language(text.languages[0]), {})
            captions.update((name, line) for line, name in text.read_pairs_with_images())
        if len(by_language) < 2:
            raise UserError(f"{directory} has captions in only one language; make them with `mmnmt visual captions`")
        encoded = []
        for language, captions in by_language.items():
            if missing := [name for name in names if name not in captions]:
                raise UserError(
                    f"{directory} has no {language} captions for {format_image_names(missing)}; caption all the images"
                )
            encoded += vocabulary.encode([captions[name] for name in names], language)
        self.languages = np.array([vocabulary.languages.index(language) for language in by_language])
        self.image_count, self.sentences = len(names), RaggedTokens.from_sequences(encoded)
        self.is_complete = self.sentences.lengths.reshape(len(by_language), -1).min(0) > 0  # no caption is blank

    def get_sentences(self, language_indices: np.ndarray, image_indices: np.ndarray) -> RaggedTokens:
        """Return the caption of each of `image_indices` in its entry of `language_indices`, which index `languages`."""
        return self.sentences[language_indices * self.image_count + image_indices]
