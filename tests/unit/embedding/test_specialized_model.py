from dataclasses import asdict

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from mmnmt import UserError
from mmnmt.embedding.specialized_model import (
    Head,
    Manifest,
    SpecializedModel,
    fit_whitening_matrix,
    l2_normalize,
    load_specialized_model,
)

HEAD = Head(np.eye(5), np.zeros(5), True, 6 * np.eye(5)[:2], np.zeros(2), np.diag([0, 0, 6, 6, 6]))
MANIFEST = Manifest(intents=["a", "b"], target=None, origin="base", settings={"seed": 1}, format=1, normalised=True)


def test_whitening_equalizes_variances_and_removes_language_means():
    language_ids = np.arange(4000) % 2
    features = np.random.default_rng(0).normal(size=(4000, 4)) * [1, 2, 3, 1] + language_ids[:, None] * [0, 0, 0, 2]
    whitened = features @ fit_whitening_matrix(features, language_ids).T
    assert whitened[::2].mean(0) == pytest.approx(whitened[1::2].mean(0), abs=1e-6)
    assert whitened[:, :3].std(0) == pytest.approx(whitened[:, 0].std(), rel=0.1)


def test_low_confidence_embedding_is_nearest_to_high_confidence_one():
    features = l2_normalize(np.array([[0.55, 0.45, 0.1, 0, 0], [0.53, 0.47, 0, 0.1, 0], [1, 0, 0, 0, 0.1]]))
    embeddings = HEAD.compute_embeddings(features)
    assert features[0] @ features[1] > features[0] @ features[2]
    assert embeddings[0] @ embeddings[1] < embeddings[0] @ embeddings[2]


def test_save_and_load_round_trip_with_stored_tensor_keys(tmp_path):
    SpecializedModel(MANIFEST, HEAD).save(tmp_path)
    assert set(load_file(tmp_path / "head.safetensors")) == {"projection", "offset", "weight", "bias", "content"}
    np.testing.assert_equal(asdict(load_specialized_model(tmp_path)), asdict(SpecializedModel(MANIFEST, HEAD)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("specialized.json", b'{"format": 1, "inte', "specialized.json is corrupt"),
        ("specialized.json", b'{"format": 1, "intents": "ab"}', "specialized.json is corrupt .*intents"),
        ("specialized.json", b'{"format": 2}', "upgrade mmnmt"),
        ("head.safetensors", b"truncated", "head.safetensors is missing or corrupt"),
        ("head.safetensors", save({"bias": np.zeros(2)}), "head.safetensors is missing or corrupt"),
    ],
    ids=["truncated manifest", "wrong type", "newer format", "truncated head", "missing tensor"],
)
def test_load_rejects_invalid_files(tmp_path, name, content, message):
    SpecializedModel(MANIFEST, HEAD).save(tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_specialized_model(tmp_path)
