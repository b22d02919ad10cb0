"""A tiny model must learn through the real fairseq-train, and fairseq's other commands must load it."""

import json
import re
import sys
from importlib import import_module

import pytest
import torch

from mmnmt.errors import UserError
from tests.support import runs, toy


@pytest.fixture(scope="module")
def toy_export(toy_run, tmp_path_factory):
    export_directory = tmp_path_factory.mktemp("export") / "model"
    toy.run_command("mmnmt", "export", toy_run, "--out", export_directory)
    return export_directory


@pytest.fixture
def run_fairseq(toy_data, monkeypatch, capsys):
    """Return a function that runs `fairseq-COMMAND` in this process, to save its imports, and returns its stdout."""

    def run_command(command, flags):
        argv = [command, str(toy_data), "--user-dir", "mmnmt", "--task", "mmnmt", "--cpu", *flags.split()]
        monkeypatch.setattr(sys, "argv", argv)
        import_module(f"fairseq_cli.{command}").cli_main()
        return capsys.readouterr().out

    return run_command


def read_history(run):
    return [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]


def parse_output(prefix, output):
    """Return the text of fairseq's output lines that start with `prefix`, in the order of the sentence IDs."""
    matches = re.findall(rf"^{prefix}-(\d+)\t(?:\S+\t)?(.*)$", output, re.MULTILINE)
    return [text for _, text in sorted(matches, key=lambda line: int(line[0]))]


def test_train_learns_every_direction(toy_run):
    first, last = read_history(toy_run)
    assert (first["update"], last["update"], last["tokens"]) == (250, 500, 500 * 512)
    assert last["loss"] < first["loss"]
    assert last["bleu"] > 80
    trained = {name: scores["chrf"] for name, scores in last["directions"].items() if "en" in name}
    assert len(trained) == 6
    assert min(trained.values()) > 80
    assert last["chrf"] == pytest.approx(sum(trained.values()) / 6)
    assert last["groups"]["low_from_english"] == last["directions"]["en-ru"]
    assert last["groups"]["zero_shot"]["loss"] > last["loss"]


def test_best_checkpoint_follows_mean_chrf(toy_run):
    saved = torch.load(toy_run / "checkpoint_best.pt", weights_only=True)["extra_state"]
    assert saved["val_loss"] == saved["best"] == round(max(line["chrf"] for line in read_history(toy_run)), 2)


def test_generate_translates_every_sentence(toy_corpus, toy_data, toy_run):
    flags = ["--path", toy_run / "checkpoint_last.pt", "--directions", "en-fr,en-de,ru-en", "--scoring", "sacrebleu"]
    output = toy.run_fairseq("generate", toy_data, *flags, "--beam", 3).stdout
    files = ("test.de-en.de", "test.ru-en.en", "test.fr-en.fr")
    references = [line for name in files for line in (toy_corpus / name).read_text().splitlines()]
    assert parse_output("T", output) == references  # all 60: upstream drops a last batch that 8 does not divide
    assert sum(map(str.__eq__, parse_output("D", output), references)) > 45
    assert float(re.search(r"BLEU = ([\d.]+)", output)[1]) > 80


def test_generate_shards_partition_the_split(run_fairseq, toy_run, tmp_path):
    flags = f"--path {toy_run} -s en -t de --beam 1"
    for shard_id in range(3):
        run_fairseq("generate", f"{flags} --num-shards 3 --shard-id {shard_id} --results-path {tmp_path}")
    shards = [(tmp_path / f"shard{shard_id}" / "generate-test.txt").read_text() for shard_id in range(3)]
    assert [len(parse_output("D", shard)) for shard in shards] == [7, 7, 6]
    assert parse_output("D", "".join(shards)) == parse_output("D", run_fairseq("generate", flags))


def test_generate_loads_run_directory_export_and_ensemble(run_fairseq, toy_run, toy_export):
    def generate_scores(path):
        output = run_fairseq("generate", f"--path {path} -s en -t de --beam 2 --nbest 2")
        return [float(score) for score in re.findall(r"^D-\d+\t(\S+)", output, re.MULTILINE)]

    expected = generate_scores(toy_run / "checkpoint_best.pt")
    assert len(expected) == 40
    assert generate_scores(toy_export) == expected
    assert generate_scores(f"{toy_run}:{toy_export}") == pytest.approx(expected, abs=1e-4)
    assert generate_scores(f"{toy_export}:{next(toy_run.glob('checkpoint_*_250.pt'))}") != pytest.approx(expected)


def test_generate_remove_bpe_scores_detokenized_text(run_fairseq, toy_run):
    assert "beam=1: BLEU = " in run_fairseq("generate", f"--path {toy_run} -s en -t de --beam 1 --remove-bpe")


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("generate", "--path no/such/model", "no/such/model"),
        ("generate", "--num-shards 2 --shard-id 2", "--shard-id must be in"),
        ("generate", "-s en -t de --num-shards 21", "exceeds the 20 sentences"),
        ("generate", "--distributed-world-size 2", "--num-shards"),
        ("generate", "--constraints", "only in fairseq-interactive"),
        ("generate", "--beam 2 --nbest 3", "--nbest must be from 1"),
        ("generate", "--sampling", "--nbest equal to --beam"),
        ("generate", "--diverse-beam-groups 2", "must divide --beam 5"),
        ("interactive", "--constraints --diversity-rate 1", "mutually exclusive"),
        ("interactive", "--batch-size 2", "must not exceed --buffer-size 1"),
        ("validate", "--path first.pt:second.pt", "takes one model"),
    ],
)
def test_evaluation_commands_reject_invalid_options(run_fairseq, toy_run, command, flags, message):
    with pytest.raises(UserError, match=message):
        run_fairseq(command, f"--path {toy_run} {flags}")


def test_interactive_translates_standard_input(toy_data, toy_run):
    flags = ["--path", toy_run, "--target-lang", "fra", "--buffer-size", 2, "--batch-size", 2]
    output = toy.run_fairseq("interactive", toy_data, *flags, stdin="big red dog\nsmall cat sleeps\n").stdout
    assert parse_output("D", output) == ["chien rouge grand", "dort chat petit"]


def test_interactive_meets_constraints(run_fairseq, toy_export, tmp_path):
    (tmp_path / "input").write_text("big red dog\tkatze\n")
    flags = f"--path {toy_export} -t de --input {tmp_path / 'input'} --constraints"
    assert "katze" in parse_output("D", run_fairseq("interactive", flags))[0]
    with pytest.raises(UserError, match="raise --max-len-b"):
        run_fairseq("interactive", f"{flags} --max-len-b 1")


@pytest.mark.parametrize("is_export", [False, True])
def test_validate_reproduces_the_scores_of_training(toy_data, toy_run, toy_export, is_export):
    result = toy.run_fairseq(
        "validate", toy_data, "--path", toy_export if is_export else toy_run, "--log-format", "json"
    )
    actual = json.loads(re.findall(r"\| valid \| (\{.*\})", result.stdout + result.stderr)[-1])
    best_update = runs.read_update_count(toy_run, "checkpoint_best.pt")
    expected = next(record for record in read_history(toy_run) if record["update"] == best_update)
    assert float(actual["valid_mean_loss"]) == pytest.approx(expected["loss"], abs=0.002)
    assert float(actual["valid_chrf"]) == pytest.approx(expected["chrf"], abs=0.01)
