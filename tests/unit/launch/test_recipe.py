import shlex

import pytest

from mmnmt.cli.main import dispatch_command
from mmnmt.errors import UserError
from mmnmt.launch.recipe import build_training_command, build_training_flags, read_recipe_arguments

RECIPE = """
arch: mmnmt_tiny
lr: 1e-3
directions: no-en
adam_betas: (0.9, 0.98)
tokens-per-update: 4M
bf16: true
max-update: 300
total-num-update: 300
checkpoint-activations: true
"""


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(RECIPE)
    return str(path)


def test_recipe_values_are_not_converted(recipe, tmp_path):
    flags = build_training_flags(recipe, tmp_path, [])
    assert (flags["--lr"], flags["--directions"], flags["--adam-betas"]) == (["1e-3"], ["no-en"], ["(0.9, 0.98)"])
    assert flags["--bf16"] == []


def test_read_recipe_arguments_converts_lists_booleans_and_negative_values(tmp_path):
    (tmp_path / "recipe.yaml").write_text("keep: [empty, ratio]\ncheck_language: true\ncpu: false\ndecay-rate: -1e-1")
    expected = ["--keep", "empty,ratio", "--check-language", "--decay-rate=-1e-1"]
    assert read_recipe_arguments(tmp_path / "recipe.yaml") == expected


@pytest.mark.parametrize(
    ("arguments", "expected", "removed"),
    [
        ("--lr 0.5", {"--lr": ["0.5"]}, []),
        ("--lr=0.5 --cpu", {"--lr": ["0.5"], "--cpu": []}, []),
        ("--decay-rate -0.8", {"--decay-rate": ["-0.8"]}, []),
        ("--checkpoint-activations false", {}, ["--checkpoint-activations"]),
        ("--update-freq 2", {"--update-freq": ["2"]}, ["--tokens-per-update"]),
        ("--fp16", {"--fp16": []}, ["--bf16"]),
        ("--max-update 900", {"--total-num-update": ["900"]}, []),
        ("--max-update 900 --total-num-update 1000", {"--total-num-update": ["1000"]}, []),
        ("--max-update 900 --total-num-update false", {}, ["--total-num-update"]),
        ("--max-update 0", {"--total-num-update": ["300"]}, []),
        ("--max-update false", {"--total-num-update": ["300"]}, ["--max-update"]),
        ("--fp16 false", {"--bf16": []}, ["--fp16"]),
        ("--criterion label_smoothed_cross_entropy", {"--criterion": ["label_smoothed_cross_entropy"]}, []),
    ],
)
def test_command_line_overrides_recipe(recipe, tmp_path, arguments, expected, removed):
    flags = build_training_flags(recipe, tmp_path, arguments.split())
    assert {name: flags[name] for name in expected} == expected
    assert not set(removed) & flags.keys()


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("- lr", [], "name: value"),
        ("lr: [1", [], "not valid YAML"),
        ("model:\n  width: 3", [], "model requires a command-line value"),
        ("lr:", [], "lr requires a command-line value"),
        ("lr: 1", ["--save-dir", "x"], "--out sets the run directory"),
        ("lr: 1", ["extra"], "unexpected positional argument 'extra'"),
    ],
)
def test_build_training_flags_rejects_invalid_input(tmp_path, text, arguments, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        build_training_flags(str(tmp_path / "recipe.yaml"), tmp_path, arguments)


def test_build_training_command_rejects_missing_data_directory(tmp_path):
    with pytest.raises(UserError, match="mmnmt prepare"):
        build_training_command(tmp_path / "missing", {})


def test_train_dry_run_prints_shell_quoted_command(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dispatch_command(["train", recipe, "--data", ".", "--out", "it's $here", "--dry-run"])
    command = shlex.split(capsys.readouterr().out)
    assert command[0].endswith("fairseq-train")
    assert command[command.index("--save-dir") + 1] == str(tmp_path / "it's $here")
    assert command[command.index("--adam-betas") + 1] == "(0.9, 0.98)"
