import os

import pytest
import torch
from filelock import FileLock

from mmnmt.checkpoint.stored import export_model, open_model
from mmnmt.data.prepare import Options, prepare
from tests.support import models, toy

# Without a GPU, Triton's interpreter runs the kernels. Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def examples():
    return models.build_examples()


@pytest.fixture(scope="session", autouse=True)
def temporary_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that calls `write_directory(path)` once per `name` across xdist workers, and returns `path`."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def get_or_build(name, write_directory):
        with FileLock(shared_directory / f"{name}.lock"):
            if not (shared_directory / f"{name}.done").exists():
                write_directory(shared_directory / name)
                (shared_directory / f"{name}.done").touch()
        return shared_directory / name

    return get_or_build


@pytest.fixture(scope="session")
def random_export(tmp_path_factory):
    """An exported text-only model with random weights."""
    directory = tmp_path_factory.mktemp("random")
    checkpoint_path = models.save_checkpoint(directory / "checkpoint_last.pt", models.build_random_transformer())
    export_model(open_model(checkpoint_path), directory / "export")
    return directory / "export"


@pytest.fixture(scope="session")
def toy_corpus(build_once):
    return build_once("toy_corpus", toy.write_corpus)


@pytest.fixture(scope="session")
def toy_data(build_once, toy_corpus):
    """`toy_corpus`, binarized in this process so that unit tests can use it."""
    options = Options(vocab_size=440, workers=1)
    return build_once("toy_data", lambda output_directory: prepare([toy_corpus], output_directory, options))


@pytest.fixture(scope="session")
def toy_run(build_once, toy_data):
    """A run directory with a model trained to convergence on `toy_data`. Tests must not modify it."""
    flags = [*toy.get_training_flags(500), "--save-interval-updates", 250, "--best-checkpoint-metric", "chrf"]
    return build_once(
        "toy_run", lambda output_directory: toy.run_fairseq("train", toy_data, *flags, "--save-dir", output_directory)
    )
