"""`mmnmt evaluate MODEL TESTS... --out DIR`"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a run directory, a checkpoint or an export")
    add(
        "tests", nargs="+", metavar="TESTS", help="corpus directories or files, or sacrebleu test sets like wmt19:de-en"
    )
    add("--out", type=Path, required=True, metavar="DIR", help="new directory for scores, report and translations")
    add("--split", choices=["valid", "test"], default="test", help="the corpus split to score (default: test)")
    add("--directions", metavar="LIST", help="directions to score, such as 'de-en,en-*' (default: all)")
    add("--beam", type=int, default=4, metavar="N", help="beam size; 1 is greedy search (default: 4)")
    add("--no-protect", action="store_true", help="do not protect tags, URLs, placeholders, emoji and numbers")
    add("--pivot", metavar="LANGUAGE", help="also score pivot translation through this language")
    add("--features", type=Path, help="image feature store; a list such as test.images names each line's image")
    add("--baseline", type=Path, metavar="DIR", help="compare with the --out directory of an earlier evaluation")
    add("--spbleu-model", type=Path, metavar="FILE", help="also compute spBLEU, with this SentencePiece model")
    add("--device", default="cpu", help="cpu, cuda, cuda:N, or auto for a GPU if there is one (default: cpu)")
    add("--compute-type", metavar="TYPE", help="such as float32 (default: int8 on a CPU, float16 on a GPU)")


def run_command(arguments: argparse.Namespace) -> None:
    from mmnmt.evaluation.evaluate import evaluate_model
    from mmnmt.evaluation.tables import format_scores
    from mmnmt.inference.translator import Translator

    scores = evaluate_model(
        Translator(arguments.model, arguments.device, arguments.compute_type),
        arguments.tests,
        arguments.out,
        split=arguments.split,
        directions=arguments.directions,
        beam_size=arguments.beam,
        protect=not arguments.no_protect,
        pivot=arguments.pivot,
        baseline_directory=arguments.baseline,
        features_directory=arguments.features,
        spbleu_model=arguments.spbleu_model,
    )
    print(format_scores(scores))
