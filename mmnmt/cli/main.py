"""The `mmnmt` command. Only the selected subcommand is imported, which keeps `--help` fast."""

import argparse
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence

from mmnmt import __version__
from mmnmt.errors import UserError

SIGNAL_RETRY_SECONDS = 0.5
COMMANDS = {
    "demo": "train, run and evaluate a small model on a public corpus",
    "download": "download a public corpus",
    "prepare": "build a vocabulary and a binarized dataset from corpora",
    "inspect": "print the statistics or sentence pairs of a binarized dataset",
    "train": "run fairseq-train with a recipe; run it again to resume",
    "submit": "submit a training job to SLURM, with checkpointing and requeueing",
    "translate": "translate standard input, line by line",
    "evaluate": "score a model on test sets and write a report",
    "export": "export a model for deployment, without optimizer state or pickle",
    "extend": "add a language or a domain to a trained model",
    "specialize": "fine-tune sentence embeddings on intent labels in one language",
    "embed": "compute sentence embeddings, or predict intents",
    "assess": "evaluate sentence embeddings across languages and write a report",
    "visual": "extract image features and generate captions, for training without parallel text",
}


class Terminated(SystemExit):
    """Raised on SIGTERM and SIGHUP, so that `finally` blocks remove temporary output before the process exits."""


def dispatch_command(argv: Sequence[str]) -> None:
    """Run the subcommand in `argv`, which excludes the program name, in this process."""
    parser = argparse.ArgumentParser(prog="mmnmt", description="Massively multilingual machine translation.")
    parser.add_argument("--version", action="version", version=f"mmnmt {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            module = importlib.import_module(f"mmnmt.cli.{name}")
            module.add_arguments(subparser)
    arguments, unknown_arguments = parser.parse_known_args(argv)
    if "fairseq_flags" in arguments:  # the subcommand forwards unknown flags to fairseq
        arguments.fairseq_flags = unknown_arguments
    elif unknown_arguments:
        raise UserError(f"unknown arguments: {' '.join(unknown_arguments)}; see `mmnmt {argv[0]} --help`")
    module.run_command(arguments)


def _raise_terminated(signal_number: int, _frame: object) -> None:
    # Signals often arrive twice: `timeout` signals the process and then its group. The second must not abort cleanup.
    exception = sys.exception()
    while exception is not None and not isinstance(exception, Terminated):
        exception = exception.__context__
    if exception is None:
        # Python discards an exception raised in a fork callback or a finalizer, so retry until it reaches `main`.
        signal.signal(signal.SIGALRM, lambda _, frame: _raise_terminated(signal_number, frame))
        signal.setitimer(signal.ITIMER_REAL, SIGNAL_RETRY_SECONDS, SIGNAL_RETRY_SECONDS)
        raise Terminated(128 + signal_number)


def main() -> None:
    logging.basicConfig(format="%(message)s", stream=sys.stderr)
    logging.getLogger("mmnmt").setLevel(logging.INFO)
    # `train` execs fairseq-train, which resets these handlers and installs its own.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) is signal.SIG_DFL:  # `nohup` ignores SIGHUP
            signal.signal(signal_number, _raise_terminated)
    try:
        dispatch_command(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise the flush at exit fails too
        sys.exit(128 + signal.SIGPIPE)
    except Terminated as termination:
        # Cleanup is complete. A normal exit could block, flushing a full stdout pipe or joining half-started workers.
        os._exit(termination.args[0])
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (UserError, OSError) as error:
        sys.exit(f"mmnmt: {error}")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
