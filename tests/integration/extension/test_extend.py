import json
import shlex
import shutil
from unittest import mock

import numpy as np
import pytest
import torch

from mmnmt import Translator, UserError
from mmnmt.checkpoint.stored import open_model
from mmnmt.checkpoint.weights import load_transformer
from mmnmt.cli.main import dispatch_command
from mmnmt.data.dataset import BinarizedDataset, write_manifest
from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.data.preparation.options import Options
from mmnmt.data.summary import iter_stored_text
from mmnmt.extension.data import append_parent_data
from mmnmt.extension.extend import extend
from mmnmt.extension.options import Extension
from tests.support import recipes, runs, toy

TEST_MEANINGS = toy.sample_meanings(20, "test")


def make_sentences(language, meanings=TEST_MEANINGS):
    return [toy.render_sentence(meaning, language) for meaning in meanings]


def extend_model(parent, corpus, run_directory, **config):
    return extend(parent, [corpus], run_directory, Extension(**config), Options(workers=1))


def train_recipe(directory, updates, flags=""):
    """Train with the recipe that `extend` wrote, for `updates` small updates."""
    arguments = f"--max-update {updates} --tokens-per-update 512 --max-tokens 512 {flags}"
    recipes.train_recipe(
        directory / "recipe.yaml", directory / "data", directory, f"{arguments} --precision fp32 --cpu".split()
    )


def compute_accuracy(directory, source, target):
    outputs = Translator(directory, compute_type="float32").translate(make_sentences(source), target, source)
    return np.mean([actual == expected for actual, expected in zip(outputs, make_sentences(target), strict=True)])


def assert_parent_weights_unchanged(parent, child):
    before, after = open_model(parent).load_weights(), open_model(child).load_weights()
    assert before.keys() == after.keys()
    assert {name for name in before if after[name].shape != before[name].shape} == {
        name for name in before if name == "embedding.weight" or name.endswith(".differences")
    }
    for name, weight in before.items():
        assert torch.equal(after[name][: len(weight)].view(torch.int32), weight.view(torch.int32)), name


def assert_parent_outputs_unchanged(parent, child):
    models = [open_model(parent), open_model(child)]
    lines = [*make_sentences("de"), "γάτα katze ψάρι", "Σ 12 €"]  # the new script must also be tokenized as before
    for source, target in (("de", "en"), ("en", "ru"), ("de", "fr")):
        ids = [model.vocabulary.encode(lines, source) for model in models]
        assert ids[0] == ids[1]
        target_index = models[0].vocabulary.languages.index(target)
        references = RaggedTokens.from_sequences(models[0].vocabulary.encode(lines, target))
        examples = Examples(RaggedTokens.from_sequences(ids[0]), references, np.full(len(lines), target_index))
        with torch.no_grad():
            losses = [model(model.pack_examples(examples))[1] for model in map(load_transformer, models)]
        assert torch.equal(*losses)
        assert Translator(parent).translate(lines, target, source) == Translator(child).translate(lines, target, source)


def test_grow_preserves_parent_weights_outputs_and_data(toy_run, toy_data, extended_run):
    assert_parent_weights_unchanged(toy_run, extended_run)
    assert_parent_outputs_unchanged(toy_run, extended_run)
    old, new = BinarizedDataset(toy_data), BinarizedDataset(extended_run / "data")
    assert new.vocabulary.pieces[: len(old.vocabulary)] == old.vocabulary.pieces
    assert new.vocabulary.languages == (*old.vocabulary.languages, "el")
    for split, direction in (("train", "ru-en"), ("train", "en-de"), ("valid", "de-fr"), ("test", "fr-en")):
        assert list(iter_stored_text(new, split, direction)) == list(iter_stored_text(old, split, direction))


def test_grow_adds_pieces_for_unseen_script(toy_data, extended_run):
    size, dataset = len(BinarizedDataset(toy_data).vocabulary), BinarizedDataset(extended_run / "data")
    vocabulary = dataset.vocabulary
    for word in toy.WORDS["el"]:
        (ids,) = vocabulary.encode([word], "el")
        assert len(ids) == 1 and ids[0] >= size
    lines = [*make_sentences("el"), "Ωμέγα, 42 漢 😀"]
    assert vocabulary.decode(vocabulary.encode(lines, "el")) == lines
    assert [source for source, _ in iter_stored_text(dataset, "test", "el-en")] == make_sentences("el")


def test_printed_command_learns_new_language_without_forgetting(toy_run, greek_corpus, tmp_path, capsys):
    run_directory = tmp_path / "with greek"
    dispatch_command(
        ["extend", str(toy_run), str(greek_corpus), "--mode", "grow", "--out", str(run_directory), "--workers", "1"]
    )
    printed = capsys.readouterr().out
    assert "440 kept" in printed and "0 dropped" in printed and "0.0% of sentences with --from" in printed
    overrides = "--max-update 150 --tokens-per-update 512 --max-tokens 512 --dropout 0"
    toy.run_command(*shlex.split(printed.splitlines()[-1]), *overrides.split(), "--save-interval-updates", 150)
    assert (
        min(compute_accuracy(run_directory, *pair) for pair in (("el", "en"), ("en", "el"), ("de", "en"), ("en", "fr")))
        >= 0.8
    )
    assert runs.load_checkpoint(run_directory)["cfg"]["lr_scheduler"]["total_num_update"] == 150
    directions = open_model(run_directory).directions
    greek = sum(entry["seen"] for entry in directions if "el" in (entry["source"], entry["target"]))
    assert greek / sum(entry["seen"] for entry in directions) == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("optimizer", ["muon", "adam --adamw-lr-scale false --muon-momentum false"])
def test_frozen_training_updates_only_new_parameters(toy_run, greek_corpus, tmp_path, optimizer):
    extend_model(toy_run, greek_corpus, tmp_path / "run", frozen=True)
    initial = {name: weight.clone() for name, weight in open_model(tmp_path / "run").load_weights().items()}
    train_recipe(tmp_path / "run", 5, f"--optimizer {optimizer} --disable-validation")
    train_recipe(tmp_path / "run", 10, f"--optimizer {optimizer} --disable-validation")
    assert_parent_weights_unchanged(toy_run, tmp_path / "run")
    assert_parent_outputs_unchanged(toy_run, tmp_path / "run")
    trained = open_model(tmp_path / "run").load_weights()
    for name in ("embedding.weight", "projection.differences", "decoder_norm.differences"):
        assert not torch.equal(trained[name][-1], initial[name][-1])


def test_new_lr_scale_applies_only_to_new_embeddings(extended_run, tmp_path):
    initial, steps = open_model(extended_run).load_weights()["embedding.weight"], []
    for scale in (1, 8):
        run = shutil.copytree(extended_run, tmp_path / str(scale))
        train_recipe(
            run,
            1,
            f"--new-lr-scale {scale} --warmup-updates 0 --lr-scheduler fixed --total-num-update false "
            "--disable-validation",
        )
        steps.append(open_model(run).load_weights()["embedding.weight"] - initial)
    assert torch.equal(steps[1][:440], steps[0][:440]) and steps[0][440:].abs().max() > 1e-4
    assert torch.allclose(steps[1][440:], 8 * steps[0][440:], atol=1e-6)


def test_frozen_training_rejects_weight_decay(toy_run, greek_corpus, tmp_path):
    extend_model(toy_run, greek_corpus, tmp_path / "run", frozen=True)
    with pytest.raises((SystemExit, UserError), match="weight decay"):
        train_recipe(tmp_path / "run", 1, "--weight-decay 0.1")


def test_full_output_layer_masks_new_pieces_for_parent_languages(toy_data, greek_corpus, tmp_path):
    parent = runs.run_training(toy_data, tmp_path / "parent", 2, "--full-output-layer")
    extend_model(parent, greek_corpus, tmp_path / "run")
    assert_parent_outputs_unchanged(parent, tmp_path / "run")


def test_recipe_keeps_parent_directions_and_sampling_temperature(toy_data, greek_corpus, tmp_path):
    parent = runs.run_training(toy_data, tmp_path / "parent", 1, "--directions de-en,ru-en --sampling-temperature 1")
    extend_model(parent, greek_corpus, tmp_path / "run")
    train_recipe(tmp_path / "run", 1, "--disable-validation")
    entries = {f"{entry['source']}-{entry['target']}": entry for entry in open_model(tmp_path / "run").directions}
    assert entries.keys() == {"de-en", "ru-en", "el-en", "en-el"}
    assert entries["de-en"]["share"] / entries["de-en"]["pairs"] == pytest.approx(
        entries["ru-en"]["share"] / entries["ru-en"]["pairs"]
    )


def test_new_embedding_init_methods(toy_run, greek_corpus, extended_run, tmp_path):
    parent = open_model(toy_run)
    old, trained = parent.vocabulary, parent.load_weights()
    rows = {"aligned": open_model(extended_run).load_weights()["embedding.weight"]}
    for init_method in ("parts", "random"):
        extend_model(toy_run, greek_corpus, tmp_path / init_method, new_rows=init_method, like="el=fr")
        rows[init_method] = open_model(tmp_path / init_method).load_weights()["embedding.weight"]
    child = open_model(tmp_path / "parts")
    ((cat,),), (parts,) = child.vocabulary.encode(["γάτα"]), old.encode(["γάτα"])
    assert torch.allclose(rows["parts"][cat], trained["embedding.weight"][parts].mean(0))
    assert not torch.allclose(rows["random"][cat], rows["parts"][cat], atol=0.01)
    nearest = int(torch.cosine_similarity(rows["aligned"][cat], trained["embedding.weight"]).argmax())
    assert nearest in old.encode(["cat"])[0]
    assert torch.equal(
        rows["parts"][child.vocabulary.get_tag_id("el")], trained["embedding.weight"][old.get_tag_id("fr")]
    )
    french = old.languages.index("fr")
    assert torch.equal(child.load_weights()["projection.differences"][-1], trained["projection.differences"][french])
    assert set(old.get_shortlist("fr")) < set(child.vocabulary.get_shortlist("el"))


def test_second_extension_finds_related_language(extended_run, tmp_path):
    toy.write_parallel_files(tmp_path / "corpus", "train", ("uk", "en"), toy.sample_meanings(200, "uk"))
    moved = shutil.copytree(extended_run, tmp_path / "moved")
    assert extend_model(moved, tmp_path / "corpus", tmp_path / "second").related_languages == {"uk": "ru"}
    assert_parent_weights_unchanged(extended_run, tmp_path / "second")
    first = BinarizedDataset(extended_run / "data").vocabulary
    second = BinarizedDataset(tmp_path / "second" / "data").vocabulary
    assert all(
        second.encode(make_sentences("uk"), code) == first.encode(make_sentences("uk"), code)
        for code in first.languages
    )
    train_recipe(tmp_path / "second", 2, "--disable-validation")


def test_new_domain_is_added_to_parent_data(toy_run, toy_data, tmp_path):
    rows = [[*row, "thrombozyt"] for row in toy.sample_meanings(200, "domain")]
    toy.write_parallel_files(tmp_path / "corpus", "train", ("de", "en"), rows + toy.sample_meanings(20, "test"))
    summary = extend_model(toy_run, tmp_path / "corpus", tmp_path / "run", old_share=0.25)
    assert not summary.related_languages and summary.tokens_per_sentence["de"][1] < summary.tokens_per_sentence["de"][0]
    dataset = BinarizedDataset(tmp_path / "run" / "data")
    assert len(dataset.vocabulary.encode(["thrombozyt"], "de")[0]) == 1
    new, old = (pair for pair in dataset.get_split("train").pairs if pair.languages == ("de", "en"))
    assert new.drop_counts["leaked"] == 20 and old.from_parent
    train_recipe(tmp_path / "run", 2, "--disable-validation")
    (entry,) = (entry for entry in open_model(tmp_path / "run").directions if entry["source"] == "de")
    assert entry["pairs"] == new.record_count + old.record_count and entry["share"] > 0.375


def test_adapt_keeps_embeddings_of_shared_pieces(toy_run, greek_corpus, tmp_path):
    summary = extend_model(toy_run, greek_corpus, tmp_path / "run", mode="adapt")
    parent, child = open_model(toy_run), open_model(tmp_path / "run")
    before, after = parent.load_weights(), child.load_weights()
    assert child.vocabulary.languages == ("el", "en")
    shared = set(parent.vocabulary.pieces) & set(child.vocabulary.pieces)
    assert (
        summary.kept_piece_count == len(shared)
        and summary.dropped_piece_count > 0
        and summary.added_piece_count > 0
        and summary.resegmented_fractions[1] > 0.5
    )
    for piece in shared:
        old, new = parent.vocabulary.pieces.index(piece), child.vocabulary.pieces.index(piece)
        assert torch.equal(after["embedding.weight"][new], before["embedding.weight"][old])
    english = parent.vocabulary.languages.index("en")
    assert torch.equal(after["encoder_norm.differences"][1], before["encoder_norm.differences"][english])
    train_recipe(tmp_path / "run", 2)
    assert json.loads((tmp_path / "run" / "history.jsonl").read_text().splitlines()[-1])["update"] == 2


def test_append_parent_data_converts_to_wider_dtype(toy_run, toy_data, tmp_path):
    old = BinarizedDataset(toy_data)
    splits = append_parent_data({}, old, open_model(toy_run), tmp_path, np.dtype("<u4"))
    write_manifest(tmp_path, splits)
    old.vocabulary.save(tmp_path)
    with mock.patch("mmnmt.data.dataset.get_token_dtype", lambda _: np.dtype("<u4")):
        assert list(iter_stored_text(BinarizedDataset(tmp_path), "train", "ru-en")) == list(
            iter_stored_text(old, "train", "ru-en")
        )


@pytest.mark.parametrize(
    ("corpus", "config", "message"),
    [
        ("toy_corpus", {}, "already trained on this text for de-en, en-fr, en-ru"),
        ("toy_corpus", {"frozen": True}, "already supports de, en, fr, ru, and --frozen"),
        ("greek_corpus", {"like": "de=fr"}, "names no new language: this corpus adds el"),
        ("greek_corpus", {"like": "sw"}, "unknown language 'sw'"),
        ("greek_corpus", {"old_share": 1.0}, r"must be in \[0, 1\), got 1.0"),
        ("greek_corpus", {"frozen": True, "old_share": 0.5}, "remove --old-share"),
        ("greek_corpus", {"mode": "adapt", "frozen": True}, "remove --frozen"),
    ],
)
def test_extend_rejects_invalid_config_without_output(toy_run, tmp_path, request, corpus, config, message):
    with pytest.raises(UserError, match=message):
        extend_model(toy_run, request.getfixturevalue(corpus), tmp_path / "run", **config)
    assert not list(tmp_path.iterdir())


def test_grow_requires_matching_parent_data(toy_run, toy_data, greek_corpus, extended_run, tmp_path):
    dispatch_command(["export", str(toy_run), "--out", str(tmp_path / "export")])
    with pytest.raises(UserError, match="pass its directory as --data"):
        extend_model(tmp_path / "export", greek_corpus, tmp_path / "run")
    with pytest.raises(UserError, match="different vocabulary"):
        extend_model(tmp_path / "export", greek_corpus, tmp_path / "run", data=extended_run / "data")
    extend_model(tmp_path / "export", greek_corpus, tmp_path / "run", data=toy_data)
    assert_parent_weights_unchanged(toy_run, tmp_path / "run")


def test_failed_extension_leaves_parent_unchanged(toy_run, toy_data, greek_corpus, tmp_path):
    def read_files():
        return {path: path.read_bytes() for directory in (toy_run, toy_data) for path in directory.iterdir()}

    before = read_files()
    with mock.patch("mmnmt.extension.extend.summarize_extension", side_effect=OSError), pytest.raises(OSError):
        extend_model(toy_run, greek_corpus, tmp_path / "run")
    with pytest.raises(UserError, match="exists already"):
        extend_model(toy_run, greek_corpus, toy_run)
    assert read_files() == before and not list(tmp_path.iterdir())
