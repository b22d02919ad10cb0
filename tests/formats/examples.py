"""Tiny examples of everything that mmnmt stores, and their outputs at the time of writing.

When a format gets a new number, add a directory beside the others, and never change those:

    python -m tests.formats.examples tests/formats/stored/2
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from mmnmt import Embedder, Translator
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.summary import iter_stored_text
from mmnmt.visual.store import Features, write_features
from tests.support import toy

FLAGS = [
    *toy.get_training_flags(400), "--width", 32, "--feed-forward-width", 32, "--heads", 2, "--encoder-layers", 1,
    "--decoder-layers", 1, "--lr", 1e-2, "--features", "features", "--objectives", "pairs=9,mass=1",
]  # fmt: skip
LINES = [toy.render_sentence(row, "en") for row in toy.sample_meanings(4, "example")]
IMAGES = ["0.jpg", "", "1.jpg", "2.jpg"]


def run_training(directory, *flags, **options):
    plugin = "--user-dir", toy.ROOT / "mmnmt", "--task", "mmnmt"
    return toy.run_command(
        "fairseq-train", "data", *plugin, *FLAGS, "--save-dir", "run", *flags, cwd=directory, **options
    )


def dump_text(directory):
    dataset = BinarizedDataset(directory / "data")
    return {
        f"{name} {'-'.join(pair.languages)}": list(iter_stored_text(dataset, name, "-".join(pair.languages)))
        for name, split in dataset.splits.items()
        for pair in split.pairs
    }


def translate_lines(directory, model):
    translator, images = (
        Translator(directory / model, compute_type="float32"),
        Features(directory / "features").images(IMAGES),
    )
    return [translator.translate(LINES, "de"), translator.translate(LINES, "de", images=images)]


def compute_vectors(directory):
    embedded = Embedder(directory / "specialized").embed(LINES)
    return np.concatenate([embedded.ravel(), Features(directory / "features").vectors.ravel()]).astype(float)


def write_examples(output_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        for split, count in (("train", 150), ("valid", 4), ("test", 4)):
            toy.write_parallel_files(work_directory / "corpus", split, ("de", "en"), toy.sample_meanings(count, split))
            (work_directory / "corpus" / f"{split}.de-en.images").write_text(
                "".join(f"{IMAGES[n % 4]}\n" for n in range(count))
            )
        (work_directory / "text.fr").write_text(
            "".join(toy.render_sentence(row, "fr") + "\n" for row in toy.sample_meanings(30, "fr"))
        )
        rows = (
            f"{toy.render_sentence(row, 'en')},{'cat' if 0 in row else 'other'}\n"
            for row in toy.sample_meanings(40, "intents")
        )
        (work_directory / "intents.csv").write_text("text,label\n" + "".join(rows))
        regions = np.random.default_rng(0).normal(size=(3, 2, 4))
        write_features(work_directory / "features", zip(filter(None, IMAGES), regions, strict=True), "random numbers")
        toy.run_command(
            "mmnmt",
            "prepare",
            "corpus",
            "--monolingual",
            "text.fr",
            "--vocab-size",
            400,
            "--out",
            "data",
            cwd=work_directory,
        )
        run_training(work_directory)
        toy.run_command("mmnmt", "export", "run", "--out", "export", cwd=work_directory)
        toy.run_command("mmnmt", "specialize", "export", "intents.csv", "--out", "specialized", cwd=work_directory)
        for name in ("data", "features", "export", "specialized"):
            shutil.copytree(work_directory / name, output_directory / name)
        (output_directory / "run").mkdir()
        checkpoint = torch.load(work_directory / "run" / "checkpoint_last.pt")
    checkpoint["cfg"]["common"]["user_dir"] = "mmnmt"
    torch.save(checkpoint, output_directory / "run" / "checkpoint_last.pt")
    expected = {
        "text": dump_text(output_directory),
        "translations": translate_lines(output_directory, "run"),
        "vectors": compute_vectors(output_directory).tolist(),
    }
    (output_directory / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_examples(Path(sys.argv[1]))
