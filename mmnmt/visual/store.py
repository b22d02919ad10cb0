"""The image feature store, and its inputs: image files, and `.npy` features that another tool computed.

A store is a directory with the manifest `features.json` and with `vectors.f16`, which holds the region features of all
images, concatenated in manifest order.
"""

import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TypedDict

import numpy as np

from mmnmt.data.dataset import map_array
from mmnmt.data.examples import RegionFeatures, concatenate_ranges
from mmnmt.errors import UserError, format_truncated_list
from mmnmt.storage.atomic import create_directory_atomically
from mmnmt.storage.manifest import read_manifest

FORMAT = 1
MANIFEST_FILE, VECTORS_FILE = "features.json", "vectors.f16"
VECTOR_DTYPE = np.dtype("<f2")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
MAX_NAMES_PER_MESSAGE = 10


class FeatureManifest(TypedDict):
    """The content of `features.json`."""

    format: int
    origin: str  # the extractor's name, or "imported"
    width: int  # the feature dimension
    objects: dict[str, int]  # image name -> region count, in storage order


class Features:
    """A read-only, memory-mapped store of region features. `vectors` has shape [total_region_count, feature_dim]."""

    def __init__(self, directory: Path | str) -> None:
        self.directory = Path(directory)
        hint = "create image features with `mmnmt visual features`"
        manifest = read_manifest(self.directory / MANIFEST_FILE, FeatureManifest, FORMAT, hint)
        self.feature_dim = manifest["width"]
        self.names = list(manifest["objects"])
        self.region_counts = np.array(list(manifest["objects"].values()), np.int64)
        self.offsets = np.cumsum(self.region_counts) - self.region_counts
        size = int(self.region_counts.sum()) * self.feature_dim
        vectors = map_array(self.directory / VECTORS_FILE, VECTOR_DTYPE, size, read_ahead=True)
        self.vectors = vectors.reshape(-1, self.feature_dim)
        self._name_to_index = {name: index for index, name in enumerate(self.names)} | {"": -1}

    def images(self, names: Sequence[str]) -> list[np.ndarray | None]:
        """Return a memory-mapped [region_count, feature_dim] array for each of `names`, or None for an empty name."""
        return [
            None if index < 0 else self.vectors[self.offsets[index] :][: self.region_counts[index]]
            for index in self.get_indices(names)
        ]

    def get_indices(self, names: Sequence[str]) -> np.ndarray:
        """Return the index of each of `names`, or -1 for an empty name. Raises `UserError` for unknown names.

        `dog.jpg` also matches the entry `dog`, which importing `dog.npy` creates.
        """
        indices = [
            self._name_to_index.get(name if name in self._name_to_index else _remove_suffix(name)) for name in names
        ]
        if missing := [name for name, index in zip(names, indices, strict=True) if index is None]:
            raise UserError(
                f"{self.directory} lacks {format_image_names(missing)}; run `mmnmt visual features` on all images"
            )
        return np.array(indices, np.int64)

    def read_batch(self, indices: np.ndarray) -> RegionFeatures:
        """Copy the features of the images at `indices` into memory, each image once. Index -1 has no regions."""
        unique_indices, inverse = np.unique(indices, return_inverse=True)
        region_counts = np.where(unique_indices >= 0, self.region_counts[unique_indices], 0)
        vectors = self.vectors[concatenate_ranges(self.offsets[unique_indices], region_counts)]
        return RegionFeatures(vectors, np.cumsum(region_counts) - region_counts, region_counts)[inverse]


def write_features(output_directory: Path, images: Iterable[tuple[str, np.ndarray]], origin: str) -> Features:
    """Create a feature store atomically, and return it.

    `images` yields each image's name and its [region_count, feature_dim] array. `origin` names the extractor.
    """
    region_counts: dict[str, int] = {}
    feature_dim = 0
    with create_directory_atomically(output_directory) as directory, (directory / VECTORS_FILE).open("wb") as file:
        for name, vectors in images:
            feature_dim = feature_dim or vectors.shape[1]
            if name in region_counts:
                raise UserError(f"duplicate image name {name!r}; image names must be unique")
            if vectors.shape[1] != feature_dim:
                raise UserError(
                    f"{name} has feature dimension {vectors.shape[1]}, expected {feature_dim}; use a single extractor"
                )
            if not np.abs(vectors).max() <= np.finfo(VECTOR_DTYPE).max:
                raise UserError(f"{name} has NaN or values outside the float16 range; repair or rescale its features")
            file.write(vectors.astype(VECTOR_DTYPE).tobytes())
            region_counts[name] = len(vectors)
        if not region_counts:
            raise UserError("found no images; pass a directory or a --names list with at least one")
        manifest = FeatureManifest(format=FORMAT, origin=origin, width=feature_dim, objects=region_counts)
        (directory / MANIFEST_FILE).write_text(json.dumps(manifest), encoding="utf-8")
    return Features(output_directory)


def format_image_names(names: Sequence[str]) -> str:
    """Format the distinct image `names` for an error message, as in `2 images: a.jpg, b.jpg`."""
    names = list(dict.fromkeys(names))
    return f"{len(names):,} image{'s' * (len(names) > 1)}: {format_truncated_list(names, MAX_NAMES_PER_MESSAGE)}"


def find_images(directory: Path, names: Sequence[str] | None) -> dict[str, Path]:
    """Return the paths of the images `names`, or of all images if None. A name is a path relative to `directory`."""
    if names is None:
        return _list_files(directory, IMAGE_SUFFIXES)
    return _require_files(directory, {name: directory / name for name in names if name})


def read_npy_features(source: Path, names: Sequence[str] | None) -> Iterator[tuple[str, np.ndarray]]:
    """Return an iterator over image names and their [region_count, feature_dim] arrays.

    `source` is a directory with one `.npy` file per image, or one `.npy` file with an entry for each of `names`.
    """
    if source.is_dir():
        paths = {_remove_suffix(name): path for name, path in _list_files(source, (".npy",)).items()}
        if not paths:
            raise UserError(f"{source} contains no .npy files; for image files, pass a feature extractor as --model")
        if names is not None:
            stems = {name: name if name in paths else _remove_suffix(name) for name in names if name}
            expected_paths = {name: paths.get(stem, source / f"{stem}.npy") for name, stem in stems.items()}
            paths = _require_files(source, expected_paths)
        return ((name, _reshape_to_regions(_load_array(path), str(path))) for name, path in paths.items())
    array = _load_array(source)
    if names is None:
        raise UserError(f"{source} contains no image names; pass them, in array order, as --names")
    if array.ndim == 0 or len(array) != len(names):
        raise UserError(f"{source} has shape {array.shape}, but --names has {len(names)} lines; expected one per entry")
    indices = {name: index for index, name in enumerate(names) if name}  # an image is repeated for each of its captions
    return ((name, _reshape_to_regions(array[index], f"each entry of {source}")) for name, index in indices.items())


def _remove_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)


def _list_files(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory; pass the directory that contains the images")
    paths = (Path(root, name) for root, _, names in os.walk(directory) for name in names if not name.startswith("."))
    return {path.relative_to(directory).as_posix(): path for path in sorted(paths) if path.suffix.lower() in suffixes}


def _require_files(directory: Path, paths: dict[str, Path]) -> dict[str, Path]:
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise UserError(
            f"{directory} lacks {format_image_names(missing)}; add them, or remove their lines from the list and text"
        )
    return paths


def _load_array(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")  # never unpickles
    except ValueError as error:
        raise UserError(f"{path} is not a valid numeric .npy file ({error}); for image files, pass --model") from None


def _reshape_to_regions(array: np.ndarray, description: str) -> np.ndarray:
    """Return float32 [region_count, feature_dim] from that shape, [feature_dim] or [feature_dim, height, width]."""
    if array.dtype.kind not in "biuf" or not array.size or not 1 <= array.ndim <= 3:
        raise UserError(
            f"{description} is {array.dtype} of shape {array.shape}; expected numbers of shape [regions, feature_dim]"
        )
    return np.atleast_2d(array if array.ndim < 3 else array.reshape(len(array), -1).T).astype(np.float32)
