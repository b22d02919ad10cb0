import pytest

from mmnmt.embedding.settings import Settings
from mmnmt.embedding.specialize import specialize
from tests.integration.embedding.toy_intents import generate_sentences, write_sentence_transformer
from tests.support.models import build_random_transformer, save_checkpoint


@pytest.fixture(scope="session")
def pretrained_model(build_once):
    return build_once("sentence_transformer", write_sentence_transformer)


@pytest.fixture(scope="session")
def translation_model(build_once):
    def build_model(directory):
        transformer = build_random_transformer()
        transformer.embedding.weight.normal_()  # token embeddings must dominate the positions, as in a trained model
        save_checkpoint(directory / "checkpoint_last.pt", transformer)

    return build_once("encoder_run", build_model)


@pytest.fixture(scope="session")
def specialized_model(build_once, pretrained_model):
    def build_model(directory):
        unlabeled = {"ru": generate_sentences("ru", 192, seed=2)[0]}
        settings = Settings(epochs=20, learning_rate=5e-3)
        specialize(pretrained_model, *generate_sentences("en", 192, seed=1), unlabeled, directory, settings)

    return build_once("specialized", build_model)
