"""Detection of corrupt token and image files."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mmnmt.cli.main import dispatch_command
from mmnmt.data import dataset as dataset_module
from mmnmt.data.dataset import SAMPLE_COUNT, SAMPLE_LENGTH, BinarizedDataset, Split, compute_sample_offsets
from mmnmt.errors import UserError
from mmnmt.extension.data import append_parent_data
from mmnmt.vocab.vocabulary import EOS

FORMAT_1_DATA = Path(__file__).parents[2] / "formats" / "stored" / "1" / "data"


@pytest.fixture
def data_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DATA, tmp_path / "data")


def overwrite_element(path, dtype, index, value):
    array = np.fromfile(path, dtype)
    assert array[index] != value
    array[index] = value
    array.tofile(path)


@pytest.mark.parametrize("token_count", [1, SAMPLE_LENGTH + 1, SAMPLE_COUNT * SAMPLE_LENGTH, 10**6, 10**13])
def test_sample_is_bounded_and_leaves_no_large_gap(token_count):
    offsets = compute_sample_offsets(token_count)
    assert len(offsets) <= SAMPLE_COUNT and offsets[0] == 0 and offsets[-1] == max(0, token_count - SAMPLE_LENGTH)
    max_gap = np.diff(offsets).max(initial=0) - SAMPLE_LENGTH
    assert max_gap <= (0 if token_count <= SAMPLE_COUNT * SAMPLE_LENGTH else token_count / 100)


@pytest.mark.parametrize("token_id", [0, EOS, 60_000])
def test_inspect_dump_rejects_invalid_token_id(data_directory, token_id):
    overwrite_element(data_directory / "train.tokens", "<u2", 3000, token_id)
    with pytest.raises(UserError, match=rf"train\.tokens is corrupt: invalid token id {token_id} at byte 6000;"):
        dispatch_command(["inspect", str(data_directory), "--dump", "train", "de-en"])


def test_inspect_verify_accepts_format_1_data(data_directory, capsys, monkeypatch):
    monkeypatch.setattr(dataset_module, "CHECKSUM_BLOCK_LENGTH", 100)
    dispatch_command(["inspect", str(data_directory), "--verify"])
    assert "all checksums match" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "dtype", "value", "expected"),
    [
        ("train.tokens", "<u2", 100, "train de-en"),
        ("valid.tokens", "<u2", 100, "valid de-en"),
        ("train.images", "<i4", 2, "train de-en"),
        ("train.images", "<i4", 10**6, "train de-en"),
        ("train.image_names", "u1", ord("~"), "train de-en"),
    ],
)
def test_inspect_verify_names_pair_with_one_changed_value(data_directory, name, dtype, value, expected):
    overwrite_element(data_directory / name, dtype, 0, value)
    with pytest.raises(UserError, match=f"checksum mismatch in {expected};"):
        dispatch_command(["inspect", str(data_directory), "--verify"])


def test_checksum_of_parent_pair_survives_conversion_to_32_bits(data_directory):
    split, path = BinarizedDataset(data_directory).get_split("train"), data_directory / "wide.tokens"
    split.token_ids.astype("<u4").tofile(path)
    pairs = [replace(pair, from_parent=True) for pair in split.pairs]
    for suffix in (".images", ".image_names"):
        shutil.copy(split.path.with_suffix(suffix), path.with_suffix(suffix))
    assert Split(path, pairs, 70_000).find_corrupt_pairs() == []
    overwrite_element(path, "<u4", 0, int(split.token_ids[0]) + 2**16)
    assert Split(path, pairs, 70_000).find_corrupt_pairs() == pairs[:1]


def test_pair_that_extend_copies_without_its_images_matches_its_checksum(data_directory, tmp_path):
    dataset, parent = BinarizedDataset(data_directory), SimpleNamespace(directions=[{"source": "de", "target": "en"}])
    assert dataset.get_split("train").pairs[0].has_images
    pairs = append_parent_data({}, dataset, parent, tmp_path, np.dtype("<u4"))["train"]
    assert len(pairs) == 1 and Split(tmp_path / "train.tokens", pairs, 70_000).find_corrupt_pairs() == []
    overwrite_element(data_directory / "train.tokens", "<u2", 0, 100)
    with pytest.raises(UserError, match="checksum mismatch in de-en"):
        append_parent_data({}, BinarizedDataset(data_directory), parent, tmp_path, np.dtype("<u4"))
