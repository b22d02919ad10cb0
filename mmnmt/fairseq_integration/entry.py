"""What every fairseq command needs: plugin registration, the dispatch of training, and one-line errors."""

import errno
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any

import torch.distributed
from fairseq import models, tasks, utils
from fairseq.distributed import utils as distributed_utils
from omegaconf import DictConfig

from mmnmt.errors import UserError
from mmnmt.fairseq_integration import arguments
from mmnmt.fairseq_integration.evaluation_commands import load_checkpoint_or_export
from mmnmt.fairseq_integration.patch import patch_attribute
from mmnmt.launch.signals import USER_ERROR
from mmnmt.storage.resources import PACKAGE_DIRECTORY

# Warnings that fairseq causes, but that are not attributed to one of its modules.
IGNORED_WARNINGS = (
    r"\s*'.*' is validated against ConfigStore schema",
    r"'pin_memory' argument is set as true but no accelerator",
    r"amp_C fused kernels unavailable",
    r"The torch\.cuda\.\*DtypeTensor constructors",
)


@cache
def install_patches() -> None:
    """Apply the patches and the console settings of all fairseq commands. Further calls do nothing."""
    command = Path(sys.argv[0]).stem if sys.argv else ""
    if command in ("fairseq-hydra-train", "hydra_train"):
        # Not a UserError, which hydra would wrap in a traceback.
        sys.exit("mmnmt: fairseq-hydra-train ignores named architectures; use fairseq-train or `mmnmt train`")
    if command.startswith("fairseq-"):
        # Importing one of fairseq's speech models sets the level to DEBUG, and fairseq-interactive keeps it.
        logging.getLogger().setLevel(os.environ.get("LOGLEVEL", "INFO").upper())
    _ignore_deprecation_warnings()
    _install_excepthook()
    for patch in (
        arguments.parse_and_validate_arguments,
        load_checkpoint_or_export,
        register_imported_plugin,
        dispatch_training,
    ):
        patch.apply()


@patch_attribute(utils, "import_user_module")
def register_imported_plugin(original: Callable[..., None], args: Any) -> None:
    """fairseq registers nothing from a --user-dir whose package is already imported, as in a spawned rank."""
    user_directory = getattr(args, "user_dir", None)
    if user_directory is None or (
        user_directory != PACKAGE_DIRECTORY.name and Path(user_directory).resolve() != PACKAGE_DIRECTORY
    ):
        original(args)
        return
    tasks.import_tasks(str(PACKAGE_DIRECTORY / "tasks"), "mmnmt.tasks")
    models.import_models(str(PACKAGE_DIRECTORY / "models"), "mmnmt.models")


@patch_attribute(distributed_utils, "call_main")
def dispatch_training(original: Callable[..., None], cfg: DictConfig, main: Callable[..., None], **kwargs: Any) -> None:
    """Pass fairseq-train with one of our tasks to `start_training`, and everything else to fairseq."""
    # By file, because under `python -m fairseq_cli.train` the module is named __main__.
    script = Path(getattr(sys.modules[main.__module__], "__file__", ""))
    if script.parts[-2:] == ("fairseq_cli", "train.py") and arguments.is_mmnmt_task(cfg.task._name):
        # Imported late, because importing fairseq_cli.train configures logging.
        from mmnmt.fairseq_integration.processes import start_training

        start_training(cfg, initialize_process=install_patches)
    else:
        original(cfg, main, **kwargs)


def _ignore_deprecation_warnings() -> None:
    """fairseq is unmaintained, so nobody can act on what hydra and torch report about its calls."""
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category, module=r"fairseq(_cli)?(\.|$)")
    warnings.filterwarnings("ignore", category=UserWarning, module=r"hydra\.|omegaconf\.|fairseq\.dataclass\.")
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message=message)


def _install_excepthook() -> None:
    """Report a `UserError` or a full disk in one line, and exit with the status that the launcher expects."""
    original = sys.excepthook

    def report_error(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if torch.distributed.is_initialized():
            sys.stderr = sys.__stderr__ or sys.stderr  # torch's own hook buffers it until this one returns
        if isinstance(error, UserError):
            print(f"mmnmt: {error}", file=sys.stderr)
            status = USER_ERROR
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            print(f"mmnmt: {error}; free disk space and run the command again", file=sys.stderr)
            status = 1
        elif isinstance(error, KeyboardInterrupt):
            status = 128 + signal.SIGINT
        else:
            original(error_type, error, traceback)
            status = 1
        if torch.distributed.is_initialized():
            # An orderly exit would wait for collectives that the other ranks will never finish.
            sys.stderr.flush()
            os._exit(status)
        if not hasattr(sys, "ps1"):  # an interactive session continues
            sys.exit(status)

    sys.excepthook = report_error
