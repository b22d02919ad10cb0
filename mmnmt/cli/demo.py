"""`mmnmt demo`: runs `prepare`, `train` and `evaluate` on a small public corpus."""

import argparse
import logging
import shlex
import subprocess
import sys
from pathlib import Path

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

LANGUAGES = ("de", "es", "fr", "it", "nl", "pt_BR", "sv", "id")
SAMPLES = ("Could not delete the project.", "Add a new language", "The translation has been saved.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Other flags are passed to fairseq-train. After an interruption, the same command resumes."
    parser.add_argument(
        "--out", type=Path, default=Path("runs/demo"), metavar="DIR", help="output directory (default: runs/demo)"
    )
    parser.set_defaults(fairseq_flags=[])


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.corpus.download import write_demo_corpus
    from mmnmt.inference.translator import Translator

    run_directory = arguments.out
    corpus, data, evaluation = run_directory / "corpus", run_directory / "data", run_directory / "evaluation"
    if not corpus.exists():
        if run_directory.is_dir() and any(not entry.name.startswith(".") for entry in run_directory.iterdir()):
            raise UserError(f"--out {run_directory} is not empty and is not a demo run; choose another directory")
        write_demo_corpus(corpus, LANGUAGES)
    if not data.exists():
        _run_subcommand("prepare", corpus, "--out", data, "--recipe", "demo")
    _run_subcommand("train", "demo", "--data", data, "--out", run_directory, *arguments.fairseq_flags, quiet=True)

    translator = Translator(run_directory)
    translations = {language: translator.translate(SAMPLES, to=language) for language in LANGUAGES}
    for index, sample in enumerate(SAMPLES):
        print(f"\n{'en':6}{sample}", *(f"{code:6}{lines[index]}" for code, lines in translations.items()), sep="\n")
    print(flush=True)
    if not evaluation.exists():
        _run_subcommand("evaluate", run_directory, corpus, "--out", evaluation, "--pivot", "en")
    logger.info("\nThe report is %s. Now try:", evaluation / "report.html")
    logger.info("echo 'Save the file.' | %s", shlex.join([sys.argv[0], "translate", str(run_directory), "--to", "de"]))


def _run_subcommand(*arguments: object, quiet: bool = False) -> None:
    """Run `mmnmt` with `arguments` in a subprocess. `quiet` drops fairseq's INFO lines except training progress."""
    command = [str(argument) for argument in arguments]
    logger.info("\n$ mmnmt %s", shlex.join(command))
    stderr = subprocess.PIPE if quiet else None
    with subprocess.Popen([sys.executable, "-m", "mmnmt", *command], stderr=stderr, text=True) as process:
        try:
            for line in process.stderr or ():
                if "| INFO |" not in line or "| train_inner |" in line:
                    sys.stderr.write(line)
            process.wait()
        except SystemExit:  # SIGTERM or SIGHUP: let the subprocess clean up or save its checkpoint
            process.terminate()
            process.communicate()
            raise
    if process.returncode:
        raise UserError(f"`mmnmt {command[0]}` exited with status {process.returncode}; run the demo again to resume")
