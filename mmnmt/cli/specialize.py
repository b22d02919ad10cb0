"""`mmnmt specialize ENCODER LABELLED... --unlabelled FILE... --out MODEL`"""

import argparse
import logging
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

from mmnmt.embedding.settings import Settings
from mmnmt.errors import format_flag

logger = logging.getLogger(__name__)


def add_label_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--labels", type=Path, metavar="FILE", help="one label per line, aligned with plain text input")
    add("--text-column", metavar="NAME", help="table column (default: text, sentence, utterance, utt or query)")
    add("--label-column", metavar="NAME", help="table column (default: label, intent, category or class)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("encoder", metavar="ENCODER", help="an mmnmt model, or a sentence-transformers directory or Hugging Face ID")
    add("labeled", nargs="+", type=Path, metavar="LABELLED", help="CSV, TSV, JSON Lines, Parquet or plain text")
    add(
        "--unlabelled",
        nargs="+",
        action="extend",
        type=Path,
        default=[],
        metavar="FILE",
        help="unlabeled text, one file per language",
    )
    add("--out", type=Path, required=True, metavar="MODEL", help="new output directory")
    add_label_arguments(parser)
    add("--device", choices=["cpu", "cuda"], default="cpu", help="training device (default: cpu)")

    add = parser.add_argument_group("objective", "a value of 0 disables the component").add_argument
    for name, description in [
        ("norm", "L2 norm of the classifier's input features"),
        ("centre_weight", "weight of the center loss"),
        ("adversarial_weight", "weight of the language discriminator loss"),
        ("self_training_weight", "weight of the loss on pseudo-labels"),
    ]:
        flag, default = format_flag(name), getattr(Settings, name)
        add(flag, type=float, default=default, metavar="X", help=f"{description} (default: {default:g})")
    add(
        "--no-intent-part",
        dest="intent_part",
        action="store_false",
        help="use the classifier's input features as the embedding, as Emu does, without the intent probabilities",
    )

    add = parser.add_argument_group("training").add_argument
    add("--layers", type=int, metavar="N", help="keep the lowest N layers (default: two thirds for BERT, else all)")
    add(
        "--tuned-layers",
        type=int,
        default=Settings.tuned_layers,
        metavar="N",
        help="fine-tune the top N of the kept layers (default: %(default)s)",
    )
    add("--epochs", type=float, metavar="X", help="epochs over the labeled data (default: 2, and at least 150 steps)")
    add("--learning-rate", type=float, metavar="X", help="peak learning rate of the encoder (default: by encoder type)")
    add("--seed", type=int, default=Settings.seed, metavar="N", help="random seed (default: %(default)s)")


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.embedding.reader import IntentReader

    settings = Settings(**{field.name: getattr(arguments, field.name) for field in fields(Settings)})
    reader = IntentReader(arguments.text_column, arguments.label_column)
    examples = reader.read_labeled(arguments.labeled, arguments.labels)
    unlabeled = defaultdict(list)
    for example in reader.read_unlabeled(arguments.unlabelled):
        unlabeled[example.language].append(example.text)

    from mmnmt.embedding.specialize import specialize  # imports torch, so input errors are reported first
    from mmnmt.nn.hardware import configure_cpu_allocator

    configure_cpu_allocator()
    sentences, labels = [example.text for example in examples], [example.label for example in examples]
    specialize(arguments.encoder, sentences, labels, unlabeled, arguments.out, settings, arguments.device)
    logger.info("Wrote %s", arguments.out)
