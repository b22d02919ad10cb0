"""Multi30k split into disjoint English and German halves, with one-hot semantic labels as region features."""

from pathlib import Path

import numpy as np

from benchmarks.visual_synthetic import write_lines
from mmnmt.corpus.lines import read_lines
from mmnmt.visual.store import write_features

LANGUAGES = ("de", "en")
TEST_SIZE = 1000  # training images that become the test set, because the real test images have no labels


def write_multi30k_halves(corpus: Path, directory: Path) -> None:
    """Write the directories that `write_synthetic_corpus` writes. Each label of an image becomes one region."""
    labels = dict(line.split("\t") for line in read_lines(corpus / "images" / "frames.tsv"))
    label_indices = {label: index for index, label in enumerate(sorted({*" ".join(labels.values()).split()}))}
    features = {
        name: np.eye(len(label_indices))[[label_indices[label] for label in text.split()]]
        for name, text in labels.items()
        if text
    }
    write_features(directory / "features", features.items(), "one-hot semantic labels")

    def copy_rows(
        split: str, rows: np.ndarray, prefix: Path, languages: tuple[str, ...], image_list_suffix: str
    ) -> None:
        names = [name if name in features else "" for name in read_lines(corpus / "images" / f"{split}.txt")]
        write_lines(prefix.with_suffix(image_list_suffix), [names[row] for row in rows])
        for language in languages:
            lines = list(read_lines(corpus / f"{split}.{language}"))
            write_lines(prefix.with_suffix(f".{language}"), [lines[row] for row in rows])

    rng = np.random.default_rng(0)
    train, valid = (rng.permutation(len([*read_lines(corpus / f"{split}.en")])) for split in ("train", "valid"))
    test_size = min(TEST_SIZE, len(train) // 10)
    copy_rows("train", train[:test_size], directory / "pairs" / "test", LANGUAGES, ".images")
    copy_rows("valid", valid, directory / "pairs" / "valid", LANGUAGES, ".images")
    for half, language in enumerate(LANGUAGES):
        for split, rows in (("train", train[test_size:]), ("valid", valid)):
            copy_rows(split, rows[half::2], directory / "text" / split, (language,), f".{language}.images")
