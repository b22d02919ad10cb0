"""A smoke test of visual.sh on real images with a pretrained extractor. The corpus is too small to measure quality.

    python -m benchmarks.visual_pixels /usr/share/tuxpaint/stamps/animals --work WORK

The images and their captions are those of Debian's tuxpaint-stamps-default.
"""

import argparse
import json
import os
import subprocess
import sysconfig
from pathlib import Path

from benchmarks.commands import run_mmnmt
from benchmarks.visual_synthetic import write_lines
from mmnmt.corpus.lines import read_lines
from mmnmt.storage.resources import get_resource_directory

TRAINING_FLAGS = """--encoder-layers 1 --decoder-layers 1 --width 64 --feed-forward-width 128 --heads 2
    --warmup-updates 10 --max-update 60 --lr 8e-3 --tokens-per-update 256 --max-tokens 256"""


def write_stamp_corpus(stamps: Path, directory: Path) -> None:
    """Hold out every tenth image. The others alternate between a German and an English caption."""
    captions = {}
    for path in sorted(stamps.rglob("*.png")):
        if path.with_suffix(".txt").exists():
            english, *translations = read_lines(path.with_suffix(".txt"))
            if german := [line.removeprefix("de.utf8=") for line in translations if line.startswith("de.utf8=")]:
                captions[path.relative_to(stamps).as_posix()] = {"en": english, "de": german[0]}
    test_names = list(captions)[::10]
    train_names = [name for name in captions if name not in test_names]
    write_lines(directory / "tests" / "test.images", test_names)
    for half, language in enumerate(("de", "en")):
        write_lines(directory / "tests" / f"test.{language}", [captions[name][language] for name in test_names])
        write_lines(
            directory / "text" / f"train.{language}", [captions[name][language] for name in train_names[half::2]]
        )
        write_lines(directory / "text" / f"train.{language}.images", train_names[half::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stamps", type=Path, help="a directory of Tux Paint's stamps")
    parser.add_argument("--model", default="facebook/dinov2-small", help="the extractor")
    parser.add_argument("--work", type=Path, required=True, help="the output directory")
    arguments = parser.parse_args()
    work_directory, features = arguments.work, arguments.work / "features"
    write_stamp_corpus(arguments.stamps, work_directory)
    if not features.exists():
        flags = "--model", arguments.model, "--names", *sorted(work_directory.glob("te*/*.images")), "--out", features
        run_mmnmt(work_directory / "features.log", "visual", "features", arguments.stamps, *flags)
    script = [
        get_resource_directory("recipes") / "visual.sh",
        work_directory,
        work_directory / "text",
        features,
        work_directory / "tests",
        *TRAINING_FLAGS.split(),
    ]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(script, env=os.environ | {"PATH": path}, check=True)
    reports = {
        name: json.loads((work_directory / name / "scores.json").read_text()) for name in ("report", "report-images")
    }
    print(
        json.dumps({f"{name}_chrf": round(scores["summary"]["zero_shot_chrf"], 1) for name, scores in reports.items()})
    )


if __name__ == "__main__":
    main()
