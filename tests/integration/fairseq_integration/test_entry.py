import os
import subprocess
import sys
from argparse import Namespace

from fairseq import checkpoint_utils, tasks, utils
from fairseq_cli import train as fairseq_train

from mmnmt.fairseq_integration import entry
from mmnmt.storage.resources import PACKAGE_DIRECTORY
from tests.support import runs, toy


def test_import_user_module_registers_an_already_imported_plugin(monkeypatch):
    imported = []
    monkeypatch.setattr(tasks, "import_tasks", lambda directory, package: imported.append(package))
    utils.import_user_module.__wrapped__(Namespace(user_dir=str(PACKAGE_DIRECTORY)))
    assert imported == []
    utils.import_user_module(Namespace(user_dir=str(PACKAGE_DIRECTORY)))
    assert imported == ["mmnmt.tasks"]


def test_install_is_idempotent():
    expected = utils.import_user_module
    entry.install_patches()
    assert utils.import_user_module is expected


def test_training_reverts_its_patches(toy_data, tmp_path):
    expected = (fairseq_train.Trainer, fairseq_train.validate_and_save, checkpoint_utils.save_checkpoint)
    runs.run_training(toy_data, tmp_path, 1)
    assert (fairseq_train.Trainer, fairseq_train.validate_and_save, checkpoint_utils.save_checkpoint) == expected


def test_hydra_is_rejected():
    # The command itself cannot parse its flags on Python 3.14, so import the plugin under its name, as it would.
    code = f"""
import argparse, sys
from fairseq import utils
sys.argv = ["/bin/fairseq-hydra-train"]
utils.import_user_module(argparse.Namespace(user_dir="{PACKAGE_DIRECTORY}"))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode != 0
    assert result.stderr.splitlines()[-1].startswith("mmnmt: fairseq-hydra-train ignores named architectures")


def test_fairseq_commands_show_no_debug_logs(toy_data):
    code = f"""
import logging, sys
from fairseq_cli import interactive
interactive.main = lambda cfg: print(logging.getLogger().level)
sys.argv = ["fairseq-interactive", "{toy_data}", "--user-dir", "{PACKAGE_DIRECTORY}", "--task", "mmnmt"]
sys.argv += ["--target-lang", "de", "--path", "{toy.ROOT}/tests/formats/stored/1/run/checkpoint_last.pt"]
print(logging.getLogger().level)
interactive.cli_main()
"""
    environment = {name: value for name, value in os.environ.items() if name != "LOGLEVEL"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["10", "20"], result.stderr  # DEBUG after fairseq's imports, then INFO
