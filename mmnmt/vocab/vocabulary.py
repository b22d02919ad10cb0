"""Lossless tokenization and detokenization. Token ids are those of the SentencePiece model."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from mmnmt.corpus.languages import find_language
from mmnmt.errors import UserError
from mmnmt.text.normalization import BYTE_ORDER_MARK, NORMALIZATION, normalize_text

BOS, PAD, EOS, UNK = 0, 1, 2, 3  # as in fairseq's Dictionary
SPACE_MARK = "\u2581"
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
ASCII_PIECES = [SPACE_MARK, *map(chr, range(ord("!"), ord("~") + 1))]
MODEL_FILE, LANGUAGES_FILE = "sentencepiece.model", "vocabulary.json"
MIN_BATCH_WORDS = 32  # a batch call starts a thread, which costs as much as this many single calls
MAX_CACHED_SEGMENTERS = 32  # each uses over a megabyte


def format_tag(language: str) -> str:
    """Return the piece of the language tag: `__de__` for `de`."""
    return f"__{language}__"


class ShortlistSegmenter(dict[int, tuple[int, ...]]):
    """Maps a token id to the shortest sequence of `shortlist` ids with the same text, computed on first access.

    `surfaces` is the text of each id. An entry depends only on the text of the pieces, so extending the vocabulary
    does not change it.
    """

    def __init__(self, surfaces: Sequence[bytes], shortlist: np.ndarray, byte_ids: Sequence[int]) -> None:
        allowed_ids = shortlist.tolist()
        super().__init__({id_: (id_,) for id_ in allowed_ids})
        self.surfaces = surfaces
        byte_id_set = set(byte_ids)
        self.ids_by_text = {surfaces[id_]: id_ for id_ in byte_ids}
        self.ids_by_text.update({surfaces[id_]: id_ for id_ in allowed_ids if id_ not in byte_id_set})  # a, not <0x61>

    def __missing__(self, id_: int) -> tuple[int, ...]:
        text = self.surfaces[id_]
        best: list[tuple[int, ...]] = [()]  # the shortest segmentation of each prefix of `text`
        for end in range(1, len(text) + 1):
            starts = (start for start in range(end) if text[start:end] in self.ids_by_text)
            best.append(min(((*best[start], self.ids_by_text[text[start:end]]) for start in starts), key=len))
        self[id_] = best[-1]
        return best[-1]

    def resegment_ids(self, ids: Sequence[int]) -> list[int]:
        """Return `ids` with each id outside the shortlist replaced by its segmentation."""
        return [part for id_ in ids for part in self[id_]]


class Vocabulary:
    """A serialized SentencePiece `model`, with a tag and a target vocabulary shortlist for each language.

    The order of `shortlists` defines the order of `languages`, and so the rows of language-specific parameters.
    In an extended vocabulary, `parent_sizes` is the parent's (piece count, language count), and
    `language_vocab_sizes` lists the languages that keep an earlier piece count. `normalization` names the Unicode
    normalization of the training text; it is None for release 0.1.0, which applied none.
    """

    def __init__(
        self,
        model: bytes,
        shortlists: Mapping[str, Sequence[int] | np.ndarray],
        language_vocab_sizes: Mapping[str, int] | None = None,
        parent_sizes: Sequence[int] | None = None,
        normalization: str | None = None,
    ) -> None:
        if normalization not in (None, NORMALIZATION):
            raise UserError(f"the vocabulary has the unsupported normalization {normalization!r}; upgrade mmnmt")
        self.model, self.parent_sizes, self.normalization = model, parent_sizes, normalization
        self.languages = tuple(shortlists)
        self._shortlists = {code: np.sort(np.asarray(ids, dtype=np.int64)) for code, ids in shortlists.items()}
        self._processor = SentencePieceProcessor(model_proto=model)
        self._vocab_sizes = {code: size for code, size in (language_vocab_sizes or {}).items() if size < len(self)}
        self._processors = {len(self): self._processor}  # by vocabulary size
        self.get_segmenter = lru_cache(MAX_CACHED_SEGMENTERS)(self._create_segmenter)

    def __reduce__(self) -> tuple:
        return Vocabulary, (self.model, self._shortlists, self._vocab_sizes, self.parent_sizes, self.normalization)

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    @cached_property
    def pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(len(self))))

    @cached_property
    def byte_ids(self) -> list[int]:
        return self._processor.piece_to_id(BYTE_PIECES)

    @cached_property
    def common_ids(self) -> np.ndarray:
        """EOS, the byte pieces and the ASCII pieces. Every shortlist contains them, so it can encode any text."""
        return np.array([EOS, *self.byte_ids, *self._processor.piece_to_id(ASCII_PIECES)])

    @cached_property
    def checksum(self) -> str:
        """Identifies the meaning of the token ids. That does not depend on `normalization`, so it is left out."""
        return hashlib.sha256(self.model + self._serialize_metadata()).hexdigest()[:16]

    def resolve_language(self, code: str) -> str:
        """Return the entry of `languages` that matches `code`. Raises `UserError` if none or several do."""
        return find_language(code, self.languages)

    def get_tag_id(self, language: str) -> int:
        return self._processor.piece_to_id(format_tag(self.resolve_language(language)))

    def get_shortlist(self, language: str) -> np.ndarray:
        """Return the sorted token ids [shortlist_size] that text in `language` is segmented into."""
        return self._shortlists[self.resolve_language(language)]

    def get_vocab_size(self, language: str) -> int:
        """Return how many leading pieces tokenize `language`. Pieces appended after those do not affect it."""
        return self._vocab_sizes.get(self.resolve_language(language), len(self))

    def get_allowed_token_ids(self, use_shortlist: bool) -> list[np.ndarray]:
        """Return the token ids that the output layer scores, for each of `languages`.

        Without `use_shortlist`, languages with the same vocabulary size share one array object.
        """
        if use_shortlist:
            return list(self._shortlists.values())
        sizes = list(map(self.get_vocab_size, self.languages))
        return list(map({size: np.arange(size) for size in set(sizes)}.__getitem__, sizes))

    def _create_segmenter(self, language: str) -> ShortlistSegmenter:
        return ShortlistSegmenter(self._surfaces, self.get_shortlist(language), self.byte_ids)

    def normalize_source(self, text: str) -> str:
        """Return `text` normalized like the training text.

        Without a recorded normalization, that text may have been decomposed. Then the form with fewer tokens is the
        one that the vocabulary was trained on.
        """
        normalized = normalize_text(text)
        if self.normalization or normalized == text:
            return normalized
        forms = text.replace(BYTE_ORDER_MARK, ""), normalized
        original_ids, normalized_ids = self.encode(forms)
        return forms[len(normalized_ids) < len(original_ids)]

    def encode(self, lines: Iterable[str], language: str | None = None) -> list[list[int]]:
        """Return the token ids of each line, without tag or EOS. With `language`, all are in its shortlist.

        Words are tokenized independently, so `prepare` can cache each word's ids and concatenate them.
        """
        vocab_size = len(self) if language is None else self.get_vocab_size(language)
        split_lines = [line.split(" ") if line else [] for line in lines]
        words = list(set(chain.from_iterable(split_lines)))
        encoded = [
            ids if word and SPACE_MARK not in word else self.encode_word(word, vocab_size)
            for word, ids in zip(words, self._encode_batch(words, vocab_size), strict=True)
        ]
        if language is not None:
            encoded = list(map(self.get_segmenter(language).resegment_ids, encoded))
        get_ids = dict(zip(words, encoded, strict=True)).__getitem__
        return [list(chain.from_iterable(map(get_ids, line_words))) for line_words in split_lines]

    def _encode_batch(self, words: list[str], vocab_size: int) -> list[list[int]]:
        processor = self._get_processor(vocab_size)
        if len(words) < MIN_BATCH_WORDS:
            return list(map(processor.encode, words))
        return processor.encode(words, num_threads=1)

    def encode_word(self, word: str, vocab_size: int) -> list[int]:
        """Return the token ids of a space followed by `word`, all below `vocab_size`."""
        processor = self._get_processor(vocab_size)
        first, *others = word.split(SPACE_MARK)  # SentencePiece would treat a literal U+2581 as a space
        ids = processor.encode(first) if first else [processor.piece_to_id(SPACE_MARK)]
        for part in others:
            ids += [self.byte_ids[byte] for byte in SPACE_MARK.encode()] + self._encode_without_prefix(processor, part)
        return ids

    def tokenize_piece(self, piece: str) -> list[int]:
        """Return the token ids for the text of `piece`, which belongs to another vocabulary."""
        return self._encode_without_prefix(self._processor, piece.replace(SPACE_MARK, " "))

    def _encode_without_prefix(self, processor: SentencePieceProcessor, text: str) -> list[int]:
        # SentencePiece prepends a space. No piece contains a line feed, so one separates that space from `text`.
        ids = processor.encode("\n" + text)
        return ids[ids.index(self.byte_ids[ord("\n")]) + 1 :]

    def _get_processor(self, vocab_size: int) -> SentencePieceProcessor:
        """Return the cached processor with only the first `vocab_size` pieces."""
        if vocab_size in self._processors:
            return self._processors[vocab_size]
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

        proto = ModelProto.FromString(self.model)
        del proto.pieces[vocab_size:]
        return self._processors.setdefault(vocab_size, SentencePieceProcessor(model_proto=proto.SerializeToString()))

    def decode(self, sentences: Iterable[Sequence[int] | np.ndarray]) -> list[str]:
        """Return the text of each id sequence. Tags and special ids are omitted; invalid UTF-8 becomes U+FFFD."""
        joined = (b"".join([self._surfaces[id_] for id_ in ids]) for ids in sentences)
        return [text.decode("utf-8", "replace").removeprefix(" ") for text in joined]

    @cached_property
    def _surfaces(self) -> list[bytes]:
        """The text of each token id."""
        surfaces = [piece.replace(SPACE_MARK, " ").encode() for piece in self.pieces]
        for id_ in np.flatnonzero(self._processor.is_control(list(range(len(self))))).tolist():
            surfaces[id_] = b""
        surfaces[UNK] = b""
        for byte, id_ in enumerate(self.byte_ids):
            surfaces[id_] = bytes([byte])
        return surfaces

    def to_files(self) -> dict[str, bytes]:
        """Serialize the vocabulary as {file name: content}."""
        recorded = {"normalization": self.normalization} if self.normalization else {}
        return {MODEL_FILE: self.model, LANGUAGES_FILE: self._serialize_metadata(**recorded)}

    def _serialize_metadata(self, **extra_keys: str) -> bytes:
        languages = [{"code": code, "output_set": ids.tolist()} for code, ids in self._shortlists.items()]
        extension = {"known_pieces": self._vocab_sizes, "inherited": self.parent_sizes} if self.parent_sizes else {}
        return json.dumps({"languages": languages, **extension, **extra_keys}, separators=(",", ":")).encode()

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Vocabulary":
        """Deserialize the result of `to_files`."""
        metadata = json.loads(files[LANGUAGES_FILE])
        shortlists = {entry["code"]: entry["output_set"] for entry in metadata["languages"]}
        return cls(files[MODEL_FILE], shortlists, *map(metadata.get, ("known_pieces", "inherited", "normalization")))

    def save(self, directory: Path) -> None:
        """Write `MODEL_FILE` and `LANGUAGES_FILE` into the existing `directory`."""
        for name, content in self.to_files().items():
            Path(directory, name).write_bytes(content)

    @classmethod
    def load(cls, directory: Path) -> "Vocabulary":
        """Read the vocabulary of prepared data or of an export. Raises `UserError` if it is missing or corrupt."""
        try:
            return cls.from_files({name: Path(directory, name).read_bytes() for name in (MODEL_FILE, LANGUAGES_FILE)})
        except (FileNotFoundError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(f"the vocabulary in {directory} is missing or corrupt ({error}); copy it again") from None
