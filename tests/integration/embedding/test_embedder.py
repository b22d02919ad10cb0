import logging
import shutil
import sys

import numpy as np
import pytest

from mmnmt import Embedder, UserError
from tests.integration.embedding.toy_intents import INTENTS, generate_sentences, write_sentence_transformer

ENGLISH = generate_sentences("en", 300, seed=5)[0]
LINES = [*ENGLISH, "", " ".join(ENGLISH), "unknown words", ENGLISH[0]]  # several batches; one line is truncated


def compute_reference_embeddings(directory):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(directory), device="cpu").encode(LINES, normalize_embeddings=True)


@pytest.mark.parametrize(
    ("options", "expected_compute_type"),
    [
        ({}, "int8"),
        ({"kind": "xlm-roberta", "pooling": "cls", "dense": True}, "int8"),
        ({"pooling": "max"}, "float32"),
        ({"kind": "mpnet"}, "float32"),
    ],
)
def test_embeddings_match_sentence_transformers(tmp_path, options, expected_compute_type):
    directory = write_sentence_transformer(tmp_path / "model", **options)
    expected, embedder = compute_reference_embeddings(directory), Embedder(directory)
    assert Embedder(directory, compute_type="float32").embed(LINES) == pytest.approx(expected, abs=1e-5)
    assert embedder.compute_type == expected_compute_type
    assert embedder.embed(LINES) == pytest.approx(expected, abs=0.04)
    assert embedder.embed([]).shape == (0, expected.shape[1])


@pytest.mark.parametrize(
    ("model", "compute_type"),
    [("pretrained_model", "int8"), ("pretrained_model", "float32"), ("translation_model", None)],
)
def test_embed_warns_of_truncated_lines(request, caplog, model, compute_type):
    embedder = Embedder(request.getfixturevalue(model), compute_type=compute_type)
    embedder.embed(ENGLISH)
    assert "maximum length" not in caplog.text
    embedder.embed(LINES)
    assert "1 line(s) reach the maximum length" in caplog.text


def test_large_quantization_error_falls_back_to_float32(tmp_path, caplog):
    directory = write_sentence_transformer(tmp_path / "model", outlier=True)
    with caplog.at_level(logging.INFO, "mmnmt"):
        assert Embedder(directory).compute_type == "float32"
    assert "below 0.99" in caplog.text
    with pytest.raises(UserError, match="cannot run in int8"):
        Embedder(directory, compute_type="int8")


def test_int8_embedding_is_independent_of_batch(pretrained_model):
    embedder = Embedder(pretrained_model)
    assert embedder.embed(LINES)[7] == pytest.approx(embedder.embed(LINES[7:8])[0], abs=1e-6)


def test_modified_model_invalidates_int8_cache(tmp_path):
    first = Embedder(write_sentence_transformer(tmp_path / "model")).embed(LINES)
    second = Embedder(write_sentence_transformer(tmp_path / "model", pooling="cls")).embed(LINES)
    assert (
        second == pytest.approx(compute_reference_embeddings(tmp_path / "model"), abs=0.04)
        and abs(first - second).max() > 0.1
    )


@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_sentence_transformers_reproduces_specialized_embeddings(specialized_model, tmp_path):
    moved = shutil.copytree(specialized_model, tmp_path / "moved")
    assert Embedder(moved, compute_type="float32").embed(LINES) == pytest.approx(
        compute_reference_embeddings(moved), abs=1e-5
    )


def test_predictions_are_sorted_and_match_embedding_prefix(specialized_model):
    embedder = Embedder(specialized_model)
    (ranked, blank), prefix = embedder.predict([ENGLISH[0], " "], top=9), embedder.embed(ENGLISH[:1])[0, :3]
    probabilities = [prediction.probability for prediction in ranked]
    assert probabilities == sorted(probabilities, reverse=True) and blank == []
    assert dict(ranked) == pytest.approx(dict(zip(INTENTS, prefix / prefix.sum(), strict=True)), abs=1e-5)


def test_translation_encoder_embedding_is_independent_of_batch(translation_model):
    embedder = Embedder(translation_model)
    embeddings = embedder.embed(LINES)
    assert embeddings[[3, 300]] == pytest.approx(
        np.vstack([embedder.embed([LINES[index]]) for index in (3, 300)]), abs=1e-5
    )


def test_embedder_rejects_invalid_input(pretrained_model, translation_model, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="has no intent classifier"):
        Embedder(pretrained_model).predict(["x"])
    with pytest.raises(TypeError, match="list of strings"):
        Embedder(pretrained_model).embed("x")
    with pytest.raises(UserError, match="int8 requires"):
        Embedder(translation_model, compute_type="int8")
    with pytest.raises(UserError, match="does not exist"):
        Embedder(tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(UserError, match=r"pip install 'mmnmt\[embedding\]'"):
        Embedder(pretrained_model, compute_type="float32")
