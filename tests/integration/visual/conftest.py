import shutil

import pytest

from benchmarks.visual_synthetic import ConceptCounts, write_synthetic_corpus
from mmnmt.data.prepare import Options, prepare

CONCEPT_COUNTS = ConceptCounts(actor=5, object=5, action=4, color=3, location=3, count=2, time=2)


@pytest.fixture(scope="session")
def synthetic_corpus(build_once):
    """The directories of `write_synthetic_corpus`, plus `data` with its monolingual text and some sentence pairs."""

    def build_corpus(directory):
        write_synthetic_corpus(directory, CONCEPT_COUNTS, caption_count=600, pair_count=60, seed=1)
        (directory / "parallel").mkdir()
        for suffix in ("qaa", "qab", "images"):
            shutil.copyfile(directory / "pairs" / f"valid.{suffix}", directory / "parallel" / f"train.{suffix}")
            shutil.copyfile(directory / "pairs" / f"test.{suffix}", directory / "parallel" / f"valid.{suffix}")
        prepare([directory / "parallel"], directory / "data", Options(workers=1), [directory / "text"])

    return build_once("synthetic_corpus", build_corpus)
