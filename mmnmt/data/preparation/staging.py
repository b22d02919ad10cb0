"""The pipeline of `prepare` and `extend`: select bitexts, read and filter them, then tokenize and binarize them."""

import logging
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from mmnmt.corpus.bitext import Bitext
from mmnmt.corpus.languages import (
    ANY_LANGUAGE,
    can_identify_language,
    find_matching_languages,
    is_same_variety,
    normalize_language_code,
    parse_direction_pattern,
)
from mmnmt.data.dataset import LanguagePairIndex
from mmnmt.data.preparation.binarization import count_drops, write_split
from mmnmt.data.preparation.chunks import (
    Chunk,
    group_by_language_pair,
    hash_lines,
    mark_wrong_language,
    split_into_chunks,
)
from mmnmt.data.preparation.deduplication import (
    collect_sentence_hashes,
    create_validation_sets,
    mark_duplicates,
    mark_leaks,
)
from mmnmt.data.preparation.options import Options
from mmnmt.data.preparation.tokenization import sample_word_counts, tokenize_chunks
from mmnmt.data.preparation.workers import WorkerPool
from mmnmt.data.summary import format_drop_counts
from mmnmt.errors import UserError
from mmnmt.text.normalization import NORMALIZATION, normalize_text
from mmnmt.vocab.shortlists import select_shortlists
from mmnmt.vocab.training import get_default_vocab_size, train_model
from mmnmt.vocab.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

CHUNK_DIRECTORY = "chunks"


def select_bitexts(
    bitexts: Sequence[Bitext], patterns: str | None, parent_languages: Sequence[str] = ()
) -> list[Bitext]:
    """Return `bitexts` with one code per language, without the training pairs that `patterns` (`--pairs`) excludes.

    A language takes its code in `parent_languages`, or else its shortest code in the training files.
    """
    if parent_languages:
        bitexts = [_rename_languages(bitext, partial(_find_parent_code, parent_languages)) for bitext in bitexts]
    codes = sorted(
        {code for bitext in bitexts for code in bitext.languages}, key=lambda code: (len(code), code.isupper(), code)
    )
    train_codes = {code for bitext in bitexts if bitext.split == "train" for code in bitext.languages}
    if not train_codes:
        raise UserError("the corpus has only validation and test sets; add training files, such as train.de-en.de")
    preferred_codes = {normalize_language_code(code): code for code in reversed(codes) if code in train_codes}
    languages = sorted(preferred_codes.values())
    for first, second in combinations(languages, 2):
        if is_same_variety(first, second):
            logger.warning("%s and %s are treated as two languages; to merge them, use one code", first, second)
    new_codes = {
        code: preferred_codes.get(normalize_language_code(code)) or _find_same_variety(code, languages)
        for code in codes
    }
    renamed = [_rename_languages(bitext, new_codes.__getitem__) for bitext in bitexts]
    for bitext in renamed:
        if len({*bitext.languages}) < len(bitext.languages):
            raise UserError(f"both sides of {bitext.files[0]} are {bitext.languages[0]}; use two different codes")
    return renamed if not patterns or patterns == "*-*" else _filter_by_patterns(renamed, patterns, languages)


def _rename_languages(bitext: Bitext, get_new_code: Callable[[str], str]) -> Bitext:
    return replace(bitext, languages=tuple(map(get_new_code, bitext.languages)))


def _find_parent_code(parent_languages: Sequence[str], code: str) -> str:
    """Return the parent model's code for `code`. Another variety, such as `pt-BR` beside `pt`, keeps its own code."""
    matches = find_matching_languages(code, parent_languages)
    if len(matches) > 1:
        raise UserError(f"the model has {' and '.join(matches)}, and {code} could be either; rename the corpus's files")
    return matches[0] if matches and is_same_variety(code, matches[0]) else code


def _find_same_variety(code: str, languages: Sequence[str]) -> str:
    """Return the only one of `languages` of the same variety as `code` (`zh_TW` for `zho_Hant`), or else `code`."""
    matches = [language for language in languages if is_same_variety(code, language)]
    return matches[0] if len(matches) == 1 else code


def _filter_by_patterns(bitexts: Sequence[Bitext], patterns: str, languages: Sequence[str]) -> list[Bitext]:
    """Keep the training pairs that match `patterns`, monolingual text, and held-out sets, which may be zero-shot."""
    train_pairs = {frozenset(bitext.languages) for bitext in bitexts if bitext.split == "train"}
    bilingual_pairs = {pair for pair in train_pairs if len(pair) == 2}
    selected = train_pairs - bilingual_pairs
    for pattern in patterns.split(","):
        required = set(parse_direction_pattern(pattern, languages)) - {ANY_LANGUAGE}
        if not (matches := {pair for pair in bilingual_pairs if required <= pair}):
            raise UserError(f"the corpus has no training data for {pattern}; remove it from --pairs")
        selected |= matches
    return [bitext for bitext in bitexts if bitext.split != "train" or frozenset(bitext.languages) in selected]


@dataclass(frozen=True)
class StagedCorpus:
    """A filtered corpus in chunks. Call the methods in their order of definition: tokenization deletes the text."""

    directory: Path  # of the dataset that is being written
    options: Options
    workers: WorkerPool
    chunks: list[Chunk]
    sentence_counts: dict[str, int]  # training sentences, by language

    def count_words(self, languages: Collection[str]) -> dict[str, float]:
        """Return the word counts of the training text in `languages`, weighted by the vocabulary temperature."""
        chunks = [chunk for chunk in self.chunks if chunk.split == "train"]
        return sample_word_counts(
            chunks, {code: self.sentence_counts[code] for code in languages}, self.options, self.workers
        )

    def train_model(self) -> bytes:
        """Train a SentencePiece model on all languages, and return it serialized."""
        options, languages = self.options, sorted(self.sentence_counts)
        word_counts = self.count_words(self.sentence_counts)
        vocab_size = options.vocab_size or get_default_vocab_size(sum(self.sentence_counts.values()) // 2)
        logger.info(
            "training the vocabulary on %s distinct words in %d languages", f"{len(word_counts):,}", len(languages)
        )
        arguments = vocab_size, options.vocab_size is not None, options.vocab_type, options.character_coverage
        # In a worker, because the SentencePiece trainer does not respond to SIGINT.
        return self.workers.executor.submit(train_model, word_counts, languages, *arguments).result()

    def tokenize_text(self, vocabulary: Vocabulary) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Tokenize all chunks, ignoring shortlists. Return the piece and copy counts that `select_shortlists` takes."""
        return tokenize_chunks(self.chunks, vocabulary, self.directory / CHUNK_DIRECTORY, self.workers)

    def build_vocabulary(self, model: bytes) -> Vocabulary:
        """Tokenize all chunks with the SentencePiece `model`, and return it with a shortlist for every language."""
        base = Vocabulary(model, dict.fromkeys(sorted(self.sentence_counts), ()))
        shortlists = select_shortlists(base, *self.tokenize_text(base), self.options.output_set_size)
        return Vocabulary(model, shortlists, normalization=NORMALIZATION)

    def write_splits(self, vocabulary: Vocabulary) -> dict[str, list[LanguagePairIndex]]:
        """Write `vocabulary` and the files of every split. Return the indexes that `write_manifest` takes."""
        vocabulary.save(self.directory)
        splits = {}
        for split in ("train", "valid", "test"):
            if chunks_by_pair := group_by_language_pair(self.chunks, split):
                pairs = write_split(self.directory, split, chunks_by_pair, self.options.max_length, self.workers)
                splits[split] = _remove_empty_pairs(split, pairs)
        return splits


@contextmanager
def stage_corpus(
    bitexts: Sequence[Bitext],
    directory: Path,
    options: Options,
    parent_languages: Collection[str] = (),
    held_out_sentences: Iterable[str] = (),
) -> Iterator[StagedCorpus]:
    """Read and filter `bitexts` into temporary chunks under the dataset `directory`, which are deleted on success.

    Held-out sets in `parent_languages` are kept without training text in those languages. The leak filter treats
    `held_out_sentences` like the sentences of a test set.
    """
    (directory / CHUNK_DIRECTORY).mkdir(parents=True)
    with WorkerPool(options.workers) as workers:
        chunks = _read_and_filter(bitexts, directory / CHUNK_DIRECTORY, options, workers, held_out_sentences)
        chunks += create_validation_sets(chunks, options)
        yield StagedCorpus(directory, options, workers, *_remove_untrained_languages(chunks, parent_languages))
    shutil.rmtree(directory / CHUNK_DIRECTORY)


def _read_and_filter(
    bitexts: Sequence[Bitext], directory: Path, options: Options, workers: WorkerPool, held_out_sentences: Iterable[str]
) -> list[Chunk]:
    """Return `bitexts` as chunks in `directory`, with each training pair marked as kept or dropped."""
    logger.info("reading %d files", len({path for bitext in bitexts for path in bitext.files}))
    chunks = []
    results = workers.map(partial(split_into_chunks, directory, options), list(enumerate(bitexts)), "reading")
    for bitext, bitext_chunks in zip(bitexts, results, strict=True):
        if not bitext_chunks:
            logger.warning("%s contains no %s pairs", bitext.files[0], "-".join(bitext.languages))
        chunks += bitext_chunks
    train_chunks = group_by_language_pair(chunks, "train")
    if "leaked" not in options.keep:
        held_out_path = directory / "held_out.npy"
        hashes = collect_sentence_hashes([chunk for chunk in chunks if chunk.split != "train"])
        np.save(
            held_out_path, np.union1d(hashes, hash_lines(normalize_text(line).encode() for line in held_out_sentences))
        )
        list(workers.map(partial(mark_leaks, held_out_path), list(chain(*train_chunks.values())), "finding leaks"))
    if "duplicate" not in options.keep:
        list(workers.map(mark_duplicates, list(train_chunks.values()), "finding duplicates"))
    if options.check_language:
        if unsupported := sorted({code for pair in train_chunks for code in pair if not can_identify_language(code)}):
            logger.warning("--check-language skips languages without language ID support: %s", ", ".join(unsupported))
        list(workers.map(mark_wrong_language, list(chain(*train_chunks.values())), "checking languages"))
    return chunks


def _remove_untrained_languages(
    chunks: Sequence[Chunk], parent_languages: Collection[str]
) -> tuple[list[Chunk], dict[str, int]]:
    """Return the chunks whose languages have training text, and the training sentence count of each language."""
    sentence_counts: Counter[str] = Counter()
    total_drops: Counter[str] = Counter()
    for pair, pair_chunks in group_by_language_pair(chunks, "train").items():
        if kept_count := sum(int(chunk.load_keep_mask().sum()) for chunk in pair_chunks):
            sentence_counts.update(dict.fromkeys(pair, kept_count))
        else:
            drops = sum((count_drops(chunk.load_array("reasons")) for chunk in pair_chunks), Counter[str]())
            logger.warning("skipped train %s: every pair was dropped (%s)", "-".join(pair), format_drop_counts(drops))
            total_drops += drops
            chunks = [chunk for chunk in chunks if (chunk.split, chunk.languages) != ("train", pair)]
    if not sentence_counts:
        cause = (
            f"all were dropped ({format_drop_counts(total_drops)}); see --keep"
            if total_drops
            else "the training files are empty"
        )
        raise UserError(f"no training pairs: {cause}")
    if untrained := {code for chunk in chunks for code in chunk.languages} - {*sentence_counts, *parent_languages}:
        logger.warning("skipped the held-out sets of languages without training data: %s", ", ".join(sorted(untrained)))
    return [chunk for chunk in chunks if untrained.isdisjoint(chunk.languages)], dict(sentence_counts)


def _remove_empty_pairs(split: str, pairs: Sequence[LanguagePairIndex]) -> list[LanguagePairIndex]:
    if split == "train" and not any(pair.record_count for pair in pairs):
        raise UserError("no training pairs: all are too long; raise --max-length, or use one sentence per line")
    for pair in pairs:
        if not pair.record_count:
            logger.warning("skipped %s %s: every pair exceeds --max-length", split, "-".join(pair.languages))
    return [pair for pair in pairs if pair.record_count]
