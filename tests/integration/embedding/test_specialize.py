import numpy as np
import pytest
from safetensors.numpy import load_file

from mmnmt import Embedder, Translator, UserError
from mmnmt.embedding import scores
from mmnmt.embedding.reader import IntentExample
from mmnmt.embedding.settings import Settings
from mmnmt.embedding.specialize import specialize
from tests.integration.embedding.toy_intents import generate_sentences, write_sentence_transformer

LABELED, UNLABELED = generate_sentences("en", 64, seed=1), {"ru": generate_sentences("ru", 32, seed=2)[0]}


def compute_accuracy(model, language):
    texts, labels = generate_sentences(language, 100, seed=3)
    return np.mean(
        [best.intent == label for (best,), label in zip(Embedder(model).predict(texts), labels, strict=True)]
    )


def compute_cross_lingual_accuracy(model):
    examples = [
        IntentExample(text, label, code, str(index))
        for code in ("en", "ru")
        for index, (text, label) in enumerate(zip(*generate_sentences(code, 100, seed=3), strict=True))
    ]
    test_set = scores.TestSet.from_examples(examples)
    return scores.compute_scores(test_set, Embedder(model).embed(test_set.texts), None, "", "")["cross_lingual"]


def test_specialize_transfers_intents_to_unlabeled_language(specialized_model, pretrained_model):
    assert compute_accuracy(specialized_model, "en") > 0.95 and compute_accuracy(specialized_model, "ru") > 0.9
    assert (
        compute_cross_lingual_accuracy(pretrained_model) < 0.65
        and compute_cross_lingual_accuracy(specialized_model) > 0.9
    )


def test_specialize_without_unlabeled_text_learns_only_english(pretrained_model, tmp_path):
    specialize(
        pretrained_model, *generate_sentences("en", 192, seed=1), {}, tmp_path, Settings(epochs=20, learning_rate=5e-3)
    )
    assert compute_accuracy(tmp_path, "en") > 0.95 and compute_accuracy(tmp_path, "ru") < 0.8


def test_specialize_updates_only_tuned_layers_deterministically(pretrained_model, tmp_path):
    for name in ("one", "two"):
        settings = Settings(epochs=2, layers=2, tuned_layers=1)
        specialize(pretrained_model, *LABELED, UNLABELED, tmp_path / name, settings)
    before, one, two = (
        load_file(directory / "model.safetensors") for directory in (pretrained_model, *tmp_path.glob("[ot]*"))
    )
    changed = {name for name in one if not np.array_equal(one[name], before[name])}
    assert changed == {name for name in before if "layer.1." in name}
    assert not any("layer.2." in name for name in one)
    assert all(np.array_equal(one[name], two[name]) for name in one)


def test_specialized_translation_encoder_classifies_but_cannot_translate(translation_model, tmp_path):
    specialize(translation_model, *generate_sentences("en", 100, seed=3), {}, tmp_path / "out", Settings(epochs=25))
    assert compute_accuracy(tmp_path / "out", "en") > 0.9
    with pytest.raises(UserError, match="is not supported by this model"):
        Translator(tmp_path / "out" / "encoder").translate(["x"], to="en")


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("mpnet", {"norm": 0}), ("bert", {"intent_part": False, "centre_weight": 0, "layers": 3, "tuned_layers": 0})],
)
def test_specialize_saves_sentence_transformers_format(tmp_path, kind, settings):
    from sentence_transformers import SentenceTransformer

    model = write_sentence_transformer(tmp_path / "model", kind, dense=True)
    specialize(model, *LABELED, UNLABELED, tmp_path / "out", Settings(epochs=2, **settings))
    embeddings = Embedder(tmp_path / "out", compute_type="float32").embed(LABELED[0])
    assert embeddings.shape[1] == 16 + 3 * settings.get("intent_part", True)
    assert embeddings == pytest.approx(SentenceTransformer(str(tmp_path / "out")).encode(LABELED[0]), abs=1e-5)
    before, after = (load_file(directory / "model.safetensors") for directory in (model, tmp_path / "out"))
    assert all(np.array_equal(before[name], after[name]) for name in before) == ("tuned_layers" in settings)


@pytest.mark.parametrize(
    ("labels", "unlabeled", "settings", "message"),
    [
        ("aaa", {}, {}, "every sentence has the label 'a'; at least 2 intents"),
        ("abc", {}, {}, "every label is unique"),
        (["a", None, "b"], {}, {}, "the label of sentence 2 is empty"),
        ("ab", {}, {}, "3 sentences but 2 labels"),
        ("aab", {"de": ["x"]}, {}, "language 'de' has 1 unlabeled sentence"),
        ("aab", {}, {"layers": 4}, "--layers must be at most 3, .* got 4"),
        ("aab", {}, {"centre_weight": -1}, "--centre-weight must be finite and at least 0, got -1"),
        ("aab", {}, {"epochs": 8, "learning_rate": 1e30}, "lower --learning-rate"),
    ],
)
def test_specialize_rejects_invalid_input_without_writing_output(
    pretrained_model, tmp_path, labels, unlabeled, settings, message
):
    with pytest.raises(UserError, match=message):
        specialize(pretrained_model, LABELED[0][:3], list(labels), unlabeled, tmp_path / "out", Settings(**settings))
    assert not any(tmp_path.iterdir())


def test_specialize_rejects_specialized_encoder_and_existing_output(specialized_model, pretrained_model, tmp_path):
    with pytest.raises(UserError, match="already specialized"):
        specialize(specialized_model, *LABELED, UNLABELED, tmp_path / "out")
    with pytest.raises(UserError, match="exists"):
        specialize(pretrained_model, *LABELED, UNLABELED, specialized_model)
