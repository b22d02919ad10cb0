"""`mmnmt export`: write a model for deployment."""

import argparse
import logging
from pathlib import Path

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="RUN", help="a run directory, a checkpoint or an export")
    parser.add_argument("--out", type=Path, required=True, metavar="MODEL", help="the output directory; must be new")
    parser.add_argument(
        "--average", type=int, metavar="N", help="average the run's newest N checkpoints (default: export its best)"
    )
    parser.add_argument(
        "--ctranslate2",
        metavar="LANGUAGES",
        help="write a plain CTranslate2 model for each of these target languages (de,fr), to serve without mmnmt",
    )
    parser.add_argument(
        "--quantization", choices=["int8", "float32"], help="the weight type of --ctranslate2 (default: int8)"
    )


def run_command(arguments: argparse.Namespace) -> None:
    if arguments.quantization and arguments.ctranslate2 is None:
        raise UserError("--quantization needs --ctranslate2; an ordinary export is float32 and is quantized on use")

    from mmnmt.checkpoint.stored import average_checkpoints, export_model, open_model

    if arguments.average is None:
        model = open_model(arguments.model, verify=True)
        logger.info("Exporting %s", model.path)
    else:
        model = average_checkpoints(arguments.model, arguments.average)
    if arguments.ctranslate2 is None:
        export_model(model, arguments.out)
    else:
        from mmnmt.inference.export import export_ctranslate2

        export_ctranslate2(model, arguments.ctranslate2.split(","), arguments.out, arguments.quantization != "float32")
    logger.info("Wrote %s", arguments.out)
