import pytest

from mmnmt.launch.recipe import read_recipe
from mmnmt.nn.config import ARCHITECTURES
from tests.support import runs
from tests.support.recipes import (
    RECIPE_DIRECTORY,
    REDUCED_SIZE_FLAGS,
    list_script_commands,
    run_script_command,
    train_recipe,
)

# Recipes with --objectives need monolingual text or images, and are tested in tests/integration/visual.
SUPERVISED_RECIPES = sorted(path for path in RECIPE_DIRECTORY.glob("*.yaml") if "--objectives" not in read_recipe(path))


@pytest.mark.parametrize("recipe", SUPERVISED_RECIPES, ids=lambda path: path.stem)
def test_recipe_trains_one_update_at_reduced_size(toy_data, tmp_path, recipe):
    flags = read_recipe(recipe)
    overrides = [*REDUCED_SIZE_FLAGS, "--max-update", "1", "--disable-validation"]
    if "--backtranslation-start" in flags:
        overrides += ["--backtranslation-start", "0", "--backtranslation-languages", "de,fr"]
    train_recipe(recipe.stem, toy_data, tmp_path, overrides)
    config = runs.load_checkpoint(tmp_path)["task_state"]["config"]
    layer_count = flags.get("--encoder-layers", [ARCHITECTURES[flags["--arch"][0]].encoder_layers])[0]
    assert (runs.read_update_count(tmp_path), config["width"], config["encoder_layers"]) == (1, 32, int(layer_count))


@pytest.mark.parametrize(
    ("script", "variant"), [("opus100.sh", "opus100-6"), ("massive.sh", "massive-400m"), ("bilingual.sh", "de-en")]
)
def test_pipeline_script_writes_report(toy_corpus, tmp_path, script, variant):
    work_directory = tmp_path / "my work"
    work_directory.mkdir()
    overrides = """--encoder-layers 1 --decoder-layers 1 --max-update 5 --save-interval-updates 1 --no-valid-scores
        --best-checkpoint-metric loss"""
    arguments = work_directory, variant, *REDUCED_SIZE_FLAGS, *overrides.split()

    download, prepare, train, export, evaluate = list_script_commands(script, tmp_path, *arguments)
    assert download == ["download", "opus100", "--out", str(work_directory / "corpus")]
    (work_directory / "corpus").symlink_to(toy_corpus)
    for command in ([*prepare, "--vocab-size", "400", "--workers", "1"], train, export, [*evaluate, "--beam", "1"]):
        run_script_command(command)
    assert len(list(work_directory.glob("*/report/report.html"))) == 1
    assert [command[0] for command in list_script_commands(script, tmp_path, *arguments)] == ["train"]
