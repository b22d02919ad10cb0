"""The bundled visual pivoting scripts and recipes, run end to end on a synthetic corpus."""

import gzip
import json

import pytest

from mmnmt import Translator
from mmnmt.cli.main import dispatch_command
from mmnmt.errors import UserError
from mmnmt.evaluation.evaluate import evaluate_model
from tests.support import runs, toy
from tests.support.recipes import REDUCED_SIZE_FLAGS, list_script_commands, run_script_command, train_recipe
from tests.support.sentences import write_lines

TRAINING_FLAGS = """--cpu --precision fp32 --encoder-layers 1 --decoder-layers 1 --width 48 --feed-forward-width 96
    --heads 2 --dropout 0 --lr 1e-2 --warmup-updates 10 --max-update 150 --total-num-update 150 --valid-sentences 60
    --tokens-per-update 256 --max-tokens 256 --save-interval-updates 75"""


def list_pipeline_commands(synthetic_corpus, work_directory):
    return list_script_commands(
        "visual.sh",
        work_directory,
        work_directory,
        synthetic_corpus / "text",
        synthetic_corpus / "features",
        synthetic_corpus / "pairs",
        *TRAINING_FLAGS.split(),
    )


@pytest.fixture(scope="session")
def work_directory(build_once, synthetic_corpus):
    return build_once(
        "visual work",
        lambda directory: list(map(run_script_command, list_pipeline_commands(synthetic_corpus, directory))),
    )


def test_visual_pivoting_learns_without_parallel_text(synthetic_corpus, work_directory, tmp_path):
    baseline = evaluate_model(
        Translator(work_directory / "pretrained"), [str(synthetic_corpus / "pairs")], tmp_path, beam_size=1
    )
    baseline_bleu = baseline["summary"]["zero_shot_bleu"]
    for report in ("report", "report-images"):
        scores = json.loads((work_directory / report / "scores.json").read_text())
        assert (
            min(direction["bleu"] for direction in scores["directions"].values()) > baseline_bleu + 20
            and len(scores["directions"]) == 2
        )
    assert scores["features"] and (work_directory / "report-images" / "report.html").is_file()


def test_best_checkpoint_has_highest_round_trip_bleu(work_directory):
    history = [json.loads(line) for line in (work_directory / "run" / "history.jsonl").read_text().splitlines()]
    means = {
        line["update"]: sum(line["directions"][f"{code}:round_trip"]["bleu"] for code in ("qaa", "qab")) / 2
        for line in history
    }
    best = runs.load_checkpoint(work_directory / "run", "checkpoint_best.pt")
    assert (
        runs.read_update_count(work_directory / "run", "checkpoint_best.pt") == max(means, key=means.get)
        and len(means) == 2
    )
    assert best["extra_state"]["best"] == pytest.approx(max(means.values()), abs=0.01)


def test_script_skips_completed_stages(synthetic_corpus, work_directory):
    modification_time = (work_directory / "run" / "checkpoint_last.pt").stat().st_mtime_ns
    commands = list_pipeline_commands(synthetic_corpus, work_directory)
    assert [command[0] for command in commands] == ["train"] * 3
    run_script_command(commands[-1])
    assert (work_directory / "run" / "checkpoint_last.pt").stat().st_mtime_ns == modification_time


def test_translate_pairs_lines_with_images(synthetic_corpus, work_directory, tmp_path):
    """A captioning model ignores the source, so its output identifies the image that it received."""
    names = (work_directory / "captions" / "captions.images").read_text().splitlines()[:8]
    flags = (
        "--to",
        "qab",
        "--beam",
        1,
        "--features",
        synthetic_corpus / "features",
        "--images",
        write_lines(tmp_path / "list", names),
    )
    result = toy.run_command("mmnmt", "translate", work_directory / "captioner", *flags, stdin="x\n" * 7, check=False)
    captions = (work_directory / "captions" / "captions.qab").read_text().splitlines()
    assert sum(map(str.__eq__, result.stdout.splitlines(), captions)) >= 4 and len(set(captions[:7])) > 4
    assert result.returncode == 1 and "had 7 lines but" in result.stderr


def test_commands_report_missing_objective_or_images(synthetic_corpus, work_directory, tmp_path):
    features = "--features", str(synthetic_corpus / "features"), "--out", str(tmp_path / "out")
    with pytest.raises(UserError, match="--objectives captions"):
        dispatch_command(["visual", "captions", str(work_directory / "run"), *features])
    for code in ("qaa", "qab"):
        write_lines(tmp_path / "tests" / f"test.{code}", ["word"])
    with pytest.raises(UserError, match="no image list"):
        dispatch_command(["evaluate", str(work_directory / "run"), str(tmp_path / "tests"), *features])
    write_lines(tmp_path / "tests" / "test.images", ["missing.jpg"])
    with pytest.raises(UserError, match=r"lacks 1 image: missing\.jpg"):
        dispatch_command(["evaluate", str(work_directory / "run"), str(tmp_path / "tests"), *features])


@pytest.mark.parametrize("recipe", ["unsupervised-text", "visual-supervised"])
def test_recipe_trains_one_update(synthetic_corpus, tmp_path, recipe):
    images = ["--features", str(synthetic_corpus / "features")] * recipe.startswith("visual")
    train_recipe(recipe, synthetic_corpus / "data", tmp_path, [*REDUCED_SIZE_FLAGS, *images, "--max-update", "1"])
    assert runs.read_update_count(tmp_path, "checkpoint_best.pt") == 1


@pytest.mark.parametrize("is_official_layout", [False, True])
def test_multi30k_script_assigns_disjoint_images_to_languages(tmp_path, is_official_layout):
    corpus, work_directory = tmp_path / "multi 30k", tmp_path / "my work"
    for split, name in {"train": "train", "valid": "val", "test": "test_2016_flickr"}.items():
        image_list = corpus / (f"data/task1/image_splits/{name}.txt" if is_official_layout else f"images/{split}.txt")
        write_lines(image_list, [f"{split}{row}" for row in range(5)])
        for code in ("de", "en"):
            path = write_lines(
                corpus / (f"data/task1/raw/{name}.{code}.gz" if is_official_layout else f"{split}.{code}"),
                [f"{code} {split}{row}" for row in range(5)],
            )
            path.write_bytes(gzip.compress(path.read_bytes()) if is_official_layout else path.read_bytes())
    features, prepare, *_ = list_script_commands("multi30k.sh", tmp_path, work_directory, corpus, "flickr30k")
    text = work_directory / "corpus" / "text"
    assert (
        prepare[:3] == ["prepare", "--monolingual", str(text)]
        and sum(argument.endswith(".images") for argument in features) == 5
    )
    images = {code: (text / f"train.{code}.images").read_text().split() for code in ("de", "en")}
    assert images == {"de": ["train1", "train3"], "en": ["train0", "train2", "train4"]}
    assert all((text / f"train.{code}").read_text().split()[1::2] == names for code, names in images.items())
