"""Create the SentencePiece model: train it on weighted word counts, or convert an existing one."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from mmnmt.errors import UserError
from mmnmt.vocab.vocabulary import ASCII_PIECES, BOS, BYTE_PIECES, EOS, PAD, SPACE_MARK, UNK, format_tag

Piece = ModelProto.SentencePiece
SPECIAL_PIECES = {"<s>": Piece.CONTROL, "<pad>": Piece.CONTROL, "</s>": Piece.CONTROL, "<unk>": Piece.UNKNOWN}
DEFAULT_VOCAB_SIZES = {5_000_000: 64_000, 1_000_000: 32_000, 100_000: 16_000, 0: 8_000}  # by minimum pair count
TRAINER_SEPARATORS = re.compile(f"[\t\r\0{SPACE_MARK}\u2585]")  # reserved by the SentencePiece trainer


def get_default_vocab_size(pair_count: int) -> int:
    return next(size for min_pair_count, size in DEFAULT_VOCAB_SIZES.items() if pair_count >= min_pair_count)


def train_model(
    word_counts: Mapping[str, float],
    languages: Sequence[str],
    vocab_size: int,
    exact_size: bool,
    model_type: str,
    character_coverage: float,
) -> bytes:
    """Train and serialize a `bpe` or `unigram` model of `vocab_size` pieces, including the tags of `languages`.

    If `word_counts` yields fewer pieces, the model is smaller; with `exact_size`, that is a `UserError`.
    """
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=_format_tsv_rows(word_counts),
            input_format="tsv",
            model_writer=model,
            model_type=model_type,
            vocab_size=max(vocab_size - len(languages), 300),
            hard_vocab_limit=False,
            character_coverage=character_coverage,
            required_chars="".join(ASCII_PIECES),
            byte_fallback=True,
            split_digits=True,  # so that every number consists of trained pieces
            normalization_rule_name="identity",
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
            num_threads=16,  # fixed, because the summation order affects the model
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if match := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"{vocab_size} pieces are too few for this corpus's characters; set --vocab-size well above "
                f"{int(match[1]) + len(languages)}, or lower --character-coverage"
            ) from None
        raise UserError(f"SentencePiece failed: {error}") from None
    proto = parse_model(model.getvalue(), "the trained model")
    actual_size = len(proto.pieces) + len(languages)
    if exact_size and actual_size < vocab_size:
        raise UserError(f"this corpus is too small for {vocab_size} pieces; set --vocab-size to {actual_size} or less")
    return convert_model(proto, languages)


def _format_tsv_rows(word_counts: Mapping[str, float]) -> Iterator[str]:
    yield from (f"{character}\t1" for character in ASCII_PIECES[1:])
    for word, weight in word_counts.items():
        count = max(1, round(weight))
        yield from (f"{part}\t{count}" for part in TRAINER_SEPARATORS.split(word) if part)


def parse_model(model: bytes, name: str) -> ModelProto:
    """Deserialize a SentencePiece `model`. Raises `UserError`, which cites `name`, if it is invalid or unsupported."""
    try:
        proto = ModelProto.FromString(model)
    except DecodeError:
        proto = ModelProto()
    if not proto.pieces:
        raise UserError(f"{name} is not a SentencePiece model; pass the .model file that spm_train wrote")
    if proto.trainer_spec.treat_whitespace_as_suffix:
        raise UserError(f"{name} uses treat_whitespace_as_suffix, which is not supported; omit --spm to train a model")
    return proto


def convert_model(original: ModelProto, languages: Sequence[str]) -> bytes:
    """Return `original` serialized in the layout that `Vocabulary` requires, with normalization disabled.

    The id order is fairseq's special symbols, the tags of `languages`, the bytes, and the pieces of `original`.
    Tags are control symbols, which SentencePiece never matches in text.
    """
    reserved = (
        SPECIAL_PIECES
        | {format_tag(code): Piece.CONTROL for code in languages}
        | dict.fromkeys(BYTE_PIECES, Piece.BYTE)
    )
    pieces = {
        piece.piece: piece
        for piece in original.pieces
        if piece.type not in (Piece.CONTROL, Piece.UNKNOWN) and piece.piece not in reserved and "\n" not in piece.piece
    }
    min_score = min((piece.score for piece in pieces.values()), default=0.0)
    for character in ASCII_PIECES:
        if character not in pieces or pieces[character].type == Piece.UNUSED:
            pieces[character] = Piece(piece=character, score=min_score)
    proto = ModelProto(pieces=[*(Piece(piece=text, type=type_) for text, type_ in reserved.items()), *pieces.values()])
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    trainer.model_type, trainer.vocab_size = original.trainer_spec.model_type, len(proto.pieces)
    trainer.bos_id, trainer.pad_id, trainer.eos_id, trainer.unk_id = BOS, PAD, EOS, UNK
    trainer.byte_fallback = True
    normalizer.name, normalizer.remove_extra_whitespaces = "identity", False
    return proto.SerializeToString()
