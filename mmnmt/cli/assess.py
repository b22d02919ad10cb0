"""`mmnmt assess MODEL TESTS... --out DIR`"""

import argparse
from pathlib import Path

from mmnmt.cli.embed import add_backend_arguments
from mmnmt.cli.specialize import add_label_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a specialized model, or any encoder that `specialize` accepts")
    add("tests", nargs="+", type=Path, metavar="TESTS", help="labeled sentences in at least two languages")
    add("--out", type=Path, required=True, metavar="DIR", help="new directory for scores.json and report.html")
    add("--baseline", metavar="ENCODER", help="baseline model, such as the pretrained encoder; reported as `before`")
    add_label_arguments(parser)
    add_backend_arguments(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.embedding.assess import assess_model, format_summary
    from mmnmt.embedding.embedder import Embedder
    from mmnmt.embedding.reader import IntentReader

    reader = IntentReader(arguments.text_column, arguments.label_column)
    examples = reader.read_labeled(arguments.tests, arguments.labels)
    baseline = Embedder(arguments.baseline, arguments.device, arguments.compute_type) if arguments.baseline else None
    model = Embedder(arguments.model, arguments.device, arguments.compute_type)
    print(format_summary(assess_model(model, examples, arguments.out, baseline)))
