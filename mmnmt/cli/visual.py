"""`mmnmt visual features` and `mmnmt visual captions`."""

import argparse
from pathlib import Path

from mmnmt.errors import UserError

DEFAULT_REGION_COUNT = 36


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(metavar="STEP", required=True)
    summary = "extract region features from images, or import them from .npy files"
    features = subparsers.add_parser("features", help=summary, description=summary, allow_abbrev=False)
    features.set_defaults(run_step=_run_features)
    add = features.add_argument
    add("images", type=Path, metavar="IMAGES", help="a directory of images or of .npy files, or a single .npy file")
    add("--out", type=Path, required=True, metavar="FEATURES", help="the directory to create")
    add("--model", help="an object detector or backbone: a directory, or an ID such as facebook/detr-resnet-50")
    add("--names", type=Path, nargs="+", metavar="LIST", help="files with one image name per line (default: all)")
    add("--objects", type=int, metavar="N", help=f"regions per image, with --model (default: {DEFAULT_REGION_COUNT})")

    summary = "generate a caption for every image in each language, for the caption losses"
    captions = subparsers.add_parser("captions", help=summary, description=summary, allow_abbrev=False)
    captions.set_defaults(run_step=_run_captions)
    add = captions.add_argument
    add("model", type=Path, metavar="MODEL", help="a run, checkpoint or export trained with --objectives captions")
    add("--features", type=Path, required=True, help="a directory written by `mmnmt visual features`")
    add("--out", type=Path, required=True, metavar="CAPTIONS", help="the directory to create")
    add("--languages", metavar="LIST", help="such as de,en (default: all of the model's caption languages)")
    for subparser in (features, captions):
        subparser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="(default: cpu)")


def run_command(arguments: argparse.Namespace) -> None:
    arguments.run_step(arguments)


def _run_features(arguments: argparse.Namespace) -> None:
    from mmnmt.corpus.bitext import read_image_names
    from mmnmt.visual.store import find_images, read_npy_features, write_features

    names = arguments.names and [name for path in arguments.names for name in read_image_names(path)]
    if arguments.objects is not None and (arguments.objects < 1 or not arguments.model):
        raise UserError(f"--objects must be >= 1 and requires --model, got {arguments.objects}")
    if arguments.model:
        images = find_images(arguments.images, names)  # fails before the slow import below
        from mmnmt.visual.extraction import FeatureExtractor

        extractor = FeatureExtractor(arguments.model, arguments.objects or DEFAULT_REGION_COUNT, arguments.device)
        vectors = extractor.extract_features(images)
    else:
        vectors = read_npy_features(arguments.images, names)
    store = write_features(arguments.out, vectors, arguments.model or "imported")
    print(
        f"{store.directory}: {len(store.names):,} images, "
        f"{len(store.vectors):,} regions of dimension {store.feature_dim}"
    )


def _run_captions(arguments: argparse.Namespace) -> None:
    from mmnmt.checkpoint.stored import open_model
    from mmnmt.inference.captioning import write_captions
    from mmnmt.visual.store import Features

    features, languages = Features(arguments.features), arguments.languages.split(",") if arguments.languages else []
    write_captions(open_model(arguments.model), features, languages, arguments.out, arguments.device)
    print(f"{arguments.out}: captions of {len(features.names):,} images")
