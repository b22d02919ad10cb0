import pytest

from mmnmt.data.preparation.options import Options
from mmnmt.extension.extend import extend
from mmnmt.extension.options import Extension
from tests.support import toy


@pytest.fixture(scope="session")
def greek_corpus(build_once):
    def write_corpus(directory):
        toy.write_parallel_files(
            directory, "train", ("el", "eng"), toy.sample_meanings(300, "el")
        )  # the model uses the code "en"
        for split in ("valid", "test"):
            toy.write_parallel_files(directory, split, ("el", "eng"), toy.sample_meanings(20, split))

    return build_once("greek_corpus", write_corpus)


@pytest.fixture(scope="session")
def extended_run(build_once, toy_run, greek_corpus):
    """`toy_run` extended with Greek in grow mode. Tests must not modify it."""
    return build_once(
        "extended_run", lambda directory: extend(toy_run, [greek_corpus], directory, Extension(), Options(workers=1))
    )
