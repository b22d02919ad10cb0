import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mmnmt.cli.main import dispatch_command
from mmnmt.errors import UserError
from mmnmt.visual.extraction import pool_grid, read_image, select_top_queries
from mmnmt.visual.store import Features
from tests.support.sentences import write_lines

ARRAY = np.random.default_rng(0).normal(size=(3, 36, 20)).astype(np.float16)
RESNET = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], out_features=["stage2"])
VIT_SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "intermediate_size": 8}
DETR_SIZES = {
    f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
}
MODELS = {
    "convolution": lambda: transformers.ResNetModel(RESNET),
    "transformer": lambda: transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **VIT_SIZES)),
    "detector": lambda: transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=RESNET, d_model=8, num_queries=7, init_std=1.0, **DETR_SIZES)
    ),
}


def run_features_command(source, *flags, output_name="features"):
    dispatch_command(["visual", "features", str(source), "--out", str(source.parent / output_name), *map(str, flags)])
    return Features(source.parent / output_name)


@pytest.fixture
def image_directory(tmp_path):
    rng = np.random.default_rng(0)
    for name, shape in {"a.jpg": (40, 60, 3), "more/b ü.PNG": (50, 30, 4), "more/grey.png": (33, 33)}.items():
        (tmp_path / "image_directory" / name).parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(tmp_path / "image_directory" / name)
    write_lines(tmp_path / "image_directory" / "notes.txt", ["not an image"])
    return tmp_path / "image_directory"


def save_extractor(directory, model_type):
    MODELS[model_type]().save_pretrained(directory)
    detr = {"image_processor_type": "DetrImageProcessor", "size": {"shortest_edge": 32, "longest_edge": 64}}
    vit = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (directory / "preprocessor_config.json").write_text(json.dumps(detr if model_type == "detector" else vit))
    return directory


@pytest.mark.parametrize("model_type", MODELS)
def test_features_do_not_depend_on_batch(image_directory, tmp_path, model_type):
    flags = "--model", save_extractor(tmp_path / "model", model_type), "--objects", 4
    batched = run_features_command(image_directory, *flags)
    assert batched.names == ["a.jpg", "more/b ü.PNG", "more/grey.png"] and batched.vectors.shape == (12, 8)
    single = run_features_command(
        image_directory, *flags, "--names", write_lines(tmp_path / "list", ["more/grey.png", ""] * 2), output_name="one"
    )
    first, _, third = batched.images(batched.names)
    np.testing.assert_allclose(single.vectors, third, atol=0.01)
    assert np.abs(first - third).max() > 0.01


def test_extraction_reports_invalid_images_and_models(image_directory, tmp_path):
    model = save_extractor(tmp_path / "model", "convolution")
    with pytest.raises(UserError, match=r"lacks 2 images: absent\.jpg, missing\.jpg"):
        run_features_command(
            image_directory,
            "--model",
            model,
            "--names",
            write_lines(tmp_path / "list", ["absent.jpg", "a.jpg", "missing.jpg"]),
        )
    with pytest.raises(UserError, match="square grid"):
        run_features_command(image_directory, "--model", model, "--objects", 5)
    with pytest.raises(UserError, match=r"cannot load .* as an image model"):
        run_features_command(image_directory, "--model", image_directory)
    (image_directory / "partial.jpg").write_bytes((image_directory / "a.jpg").read_bytes()[:-300])
    Image.fromarray(np.full((2, 2), np.nan, np.float32)).save(image_directory / "nan.tif")
    (image_directory / "text.png").write_text("<html>")
    with pytest.raises(
        UserError,
        match=r"3 images: nan\.tif \(NaN.*\), partial\.jpg \(.*truncated.*\), text\.png \(unknown image format\)",
    ):
        run_features_command(image_directory, "--model", model)
    assert not list(tmp_path.glob("*features*"))


def test_read_image_applies_orientation_and_alpha(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGBA", (4, 2), (9, 9, 9, 0)).save(tmp_path / "transparent.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "transparent.png"), np.full((4, 2, 3), 255))


def test_features_do_not_depend_on_bit_depth(tmp_path):
    gray = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    gray[0, :2] = 0, 255
    variants = {
        "uint8.png": gray,
        "uint16.png": gray.astype("<u2") * 257,
        "uint16.tif": gray.astype("<u2") * 257,
        "uint16_big_endian.tif": (gray.astype("<u2") * 257).astype(">u2"),
        "int32_8_bit_range.tif": gray.astype(np.int32),
        "int32_16_bit_range.tif": gray.astype(np.int32) * 257,
        "int32_signed.tif": gray.astype(np.int32) * 1000 - 50_000,
        "float_unit_range.tif": gray.astype(np.float32) / 255,
        "float_8_bit_range.tif": gray.astype(np.float32),
    }
    directory = tmp_path / "images"
    directory.mkdir()
    for name, samples in variants.items():
        Image.fromarray(samples).save(directory / name)
    Image.fromarray(variants["uint16.tif"] ^ 0xFFFF).save(directory / "white_is_zero.tif", tiffinfo={262: 0})
    Image.fromarray(gray).convert("CMYK").save(directory / "cmyk.tif")
    for path in directory.iterdir():
        assert np.array_equal(read_image(path), np.dstack([gray] * 3)), path.name
    store = run_features_command(
        directory, "--model", save_extractor(tmp_path / "model", "transformer"), "--objects", 4
    )
    for name, regions in zip(store.names, store.images(store.names), strict=True):
        np.testing.assert_allclose(regions, store.images(["uint8.png"])[0], atol=0.01, err_msg=name)


def test_read_image_keeps_16_bit_brightness_and_transparency(tmp_path):
    Image.fromarray(np.array([[2570, 5140, 7]], np.uint16)).save(tmp_path / "dark.png", transparency=7)
    assert np.asarray(read_image(tmp_path / "dark.png"))[0, :, 0].tolist() == [10, 20, 255]


def test_region_selection_for_detector_and_backbone():
    logits = torch.tensor([[[5.0, 0, 9], [0, 3, 0], [2, 0, 0]]])  # the first query predicts "no object"
    assert select_top_queries(torch.arange(3.0).view(1, 3, 1), logits, 2, 2).flatten().tolist() == [1, 2]
    patches = torch.cat([torch.tensor([99.0]), torch.arange(16.0)]).view(1, 17, 1)
    assert pool_grid(patches, 2).flatten().tolist() == [2.5, 4.5, 10.5, 12.5]


def test_import_single_array_with_names(tmp_path):
    np.save(tmp_path / "all.npy", ARRAY)
    store = run_features_command(
        tmp_path / "all.npy", "--names", write_lines(tmp_path / "list", ["a.jpg", "b.jpg", "c.jpg"])
    )
    assert not store.vectors.flags.writeable and np.array_equal(store.images(["c.jpg", "a.jpg"]), ARRAY[[2, 0]])
    batch = store.read_batch(store.get_indices(["b.jpg", "", "a.jpg", "b.jpg"]))
    assert batch.lengths.tolist() == [36, 0, 36, 36] and np.array_equal(
        batch.gather_vectors(), np.vstack(ARRAY[[1, 0, 1]])
    )
    with pytest.raises(UserError, match=r"lacks 1 image: d\.jpg"):
        store.get_indices(["a.jpg", "d.jpg", "d.jpg"])
    with pytest.raises(UserError, match="exists already"):
        run_features_command(tmp_path / "all.npy", "--names", tmp_path / "list")


def test_import_directory_of_arrays(tmp_path):
    (tmp_path / "arrays").mkdir()
    for name, array in {"a": ARRAY[0, :5], "b.jpg": ARRAY[1, 0], "c": ARRAY[2].T.reshape(20, 6, 6)}.items():
        np.save(tmp_path / "arrays" / f"{name}.npy", array)
    actual = run_features_command(tmp_path / "arrays").images(["a.jpg", "b.jpg", "c.png"])
    assert all(map(np.array_equal, actual, [ARRAY[0, :5], ARRAY[1, :1], ARRAY[2]]))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((2, 7)), "b has feature dimension 7, expected 20"),
        (np.full((2, 20), 1e6), "b has NaN or values outside the float16 range"),
        (np.full((2, 20), np.nan), "b has NaN"),
        (np.ones((0, 20)), r"b\.npy is float64 of shape \(0, 20\)"),
        (np.array([{"a": 1}]), r"b\.npy is not a valid numeric \.npy file"),
    ],
)
def test_import_rejects_invalid_arrays(tmp_path, array, message):
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays" / "a.npy", ARRAY[0])
    np.save(tmp_path / "arrays" / "b.npy", array)
    with pytest.raises(UserError, match=message):
        run_features_command(tmp_path / "arrays")


def test_store_rejects_corrupt_files_and_newer_format(tmp_path):
    np.save(tmp_path / "all.npy", ARRAY)
    with pytest.raises(UserError, match="--names has 2 lines"):
        run_features_command(tmp_path / "all.npy", "--names", write_lines(tmp_path / "list", ["a", "b"]))
    directory = run_features_command(
        tmp_path / "all.npy", "--names", write_lines(tmp_path / "list", ["a", "b", "c"])
    ).directory
    (directory / "vectors.f16").write_bytes(b"00")
    with pytest.raises(UserError, match="has 2 bytes"):
        Features(directory)
    (directory / "features.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="upgrade"):
        Features(directory)
    for manifest in ('{"format": 1, "origin": "imp', '{"format": 1}', "[]"):
        (directory / "features.json").write_text(manifest)
        with pytest.raises(UserError, match=r"features\.json is corrupt"):
            Features(directory)
