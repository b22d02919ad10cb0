"""Preprocess raw corpora into a binarized dataset. The same corpora and options give the same bytes."""

from collections.abc import Iterable
from pathlib import Path

from mmnmt.corpus.discovery import find_bitexts, find_monolingual
from mmnmt.data.dataset import BinarizedDataset, write_manifest
from mmnmt.data.preparation.options import Options
from mmnmt.data.preparation.staging import select_bitexts, stage_corpus
from mmnmt.errors import UserError
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.vocab.training import convert_model, parse_model


def prepare(
    corpora: Iterable[Path | str],
    out: Path | str,
    options: Options = Options(),  # noqa: B008
    monolingual: Iterable[Path | str] = (),
) -> BinarizedDataset:
    """Filter, tokenize and binarize the parallel `corpora` and the `monolingual` text, and return the dataset.

    Each input is a file, a file name prefix or a directory. The output directory `out` is created atomically.
    """
    existing_model = parse_model(Path(options.spm).read_bytes(), str(options.spm)) if options.spm else None
    corpora, texts = list(corpora), find_monolingual(monolingual)
    if not (corpora or texts):
        raise UserError("there is nothing to prepare; pass a corpus, or monolingual text with --monolingual")
    bitexts = select_bitexts([*(find_bitexts(corpora, exclude=texts) if corpora else ()), *texts], options.pairs)
    with create_directory_atomically(Path(out)) as directory, stage_corpus(bitexts, directory, options) as corpus:
        model = (
            convert_model(existing_model, sorted(corpus.sentence_counts)) if existing_model else corpus.train_model()
        )
        write_manifest(directory, corpus.write_splits(corpus.build_vocabulary(model)))
    return BinarizedDataset(Path(out))
