"""Extraction of region features with a pretrained object detector or vision backbone. Requires the `visual` extra."""

import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from mmnmt.errors import UserError
from mmnmt.nn.hardware import resolve_device
from mmnmt.visual.store import format_image_names

try:
    import transformers
    from PIL import ExifTags, Image, ImageOps
except ImportError as error:
    raise UserError(f"reading images requires {error.name}; install it with: pip install 'mmnmt[visual]'") from None

BATCH_SIZE = 16  # images


class FeatureExtractor:
    """A `transformers` vision model that computes `region_count` feature vectors per image.

    The regions of a detector are its most confident queries. Those of a backbone are the cells of a square grid.
    """

    def __init__(self, model_name: str, region_count: int, device: str) -> None:
        self.region_count, self.device = region_count, resolve_device(device)
        try:
            config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
            self.is_detector = any(name.endswith("ForObjectDetection") for name in config.architectures or ())
            model_class = transformers.AutoModelForObjectDetection if self.is_detector else transformers.AutoModel
            model = model_class.from_pretrained(model_name, dtype=torch.float32, trust_remote_code=False)
            self.processor = transformers.AutoImageProcessor.from_pretrained(model_name, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"cannot load {model_name} as an image model ({cause}); --model takes a Hugging Face ID or a directory"
            ) from None
        if not self.is_detector and math.isqrt(region_count) ** 2 != region_count:
            raise UserError(
                f"{model_name} is a backbone, pooled over a square grid; "
                f"--objects must be a square such as 16 or 36, got {region_count}"
            )
        self.model = getattr(model, "vision_model", model).to(self.device).eval()  # for CLIP, only the image encoder

    def extract_features(self, images: Mapping[str, Path]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the [region_count, feature_dim] array of each of `images`, a mapping from name to path.

        All images are decoded first, so that corrupt files are reported before the extraction, which can take hours.
        """
        names, paths = list(images), list(images.values())
        with ThreadPoolExecutor() as pool:
            errors = tqdm(pool.map(_get_decoding_error, paths), "checking", len(paths), leave=False, disable=None)
            if corrupt := [f"{name} ({error})" for name, error in zip(names, errors, strict=True) if error]:
                raise UserError(f"cannot read {format_image_names(corrupt)}; replace or remove them")
            for start in tqdm(range(0, len(paths), BATCH_SIZE), "extracting", unit_scale=BATCH_SIZE, disable=None):
                # Only images of equal shape are batched: padding would make the features depend on the other images.
                batches = groupby(pool.map(self._preprocess_image, paths[start : start + BATCH_SIZE]), key=Tensor.size)
                features = [regions for _, batch in batches for regions in self._encode_batch(torch.stack(list(batch)))]
                yield from zip(names[start : start + BATCH_SIZE], features, strict=True)

    def _preprocess_image(self, path: Path) -> Tensor:
        return self.processor(images=read_image(path), return_tensors="pt")["pixel_values"][0]

    @torch.no_grad()
    def _encode_batch(self, pixel_values: Tensor) -> np.ndarray:
        output = self.model(pixel_values=pixel_values.to(self.device))
        if not self.is_detector:
            return pool_grid(output.last_hidden_state, math.isqrt(self.region_count)).cpu().numpy()
        label_count = self.model.config.num_labels
        return select_top_queries(output.last_hidden_state, output.logits, label_count, self.region_count).cpu().numpy()


def select_top_queries(hidden_states: Tensor, logits: Tensor, label_count: int, region_count: int) -> Tensor:
    """Return the hidden states of the `region_count` most confident queries, as [batch, region_count, feature_dim].

    `hidden_states` has shape [batch, length, feature_dim] and ends with the queries; YOLOS has its patches before them.
    `logits` has shape [batch, query_count, label_count], or one more column for the "no object" class.
    """
    confidence = (logits.softmax(2) if logits.shape[2] > label_count else logits)[..., :label_count].amax(2)
    top_indices = confidence.topk(min(region_count, logits.shape[1])).indices
    return hidden_states[:, -logits.shape[1] :].take_along_dim(top_indices[..., None], 1)


def pool_grid(hidden_states: Tensor, grid_size: int) -> Tensor:
    """Average-pool `hidden_states` to [batch, grid_size**2, feature_dim], in row-major order.

    The input is a feature map [batch, feature_dim, height, width] or a ViT's output [batch, length, feature_dim].
    """
    if hidden_states.dim() == 3:
        side = math.isqrt(hidden_states.shape[1])  # the class token and any register tokens precede the patches
        hidden_states = hidden_states[:, -(side**2) :].mT.unflatten(2, (side, side))
    return functional.adaptive_avg_pool2d(hidden_states, grid_size).flatten(2).mT


def read_image(path: Path) -> Image.Image:
    """Decode `path` to 8-bit RGB, with its EXIF orientation applied and transparency composited over white."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith(("I", "F")):  # Pillow itself reduces 16-bit color to 8 bits, but clips these modes
            image = _rescale_to_8_bits(image, getattr(file, "tag_v2", {}))
        image = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _rescale_to_8_bits(image: Image.Image, tiff_tags: Mapping[int, Any]) -> Image.Image:
    """Convert a grayscale `image` of 16-bit, 32-bit or floating-point samples to 8 bits, with an alpha channel.

    Unsigned 16-bit and 12-bit samples are scaled by the range of their type. The other modes do not define a white
    level, so it is the smallest of 1 (for floats), 255 and 65535 that covers the image. If none does, or a sample is
    negative, the image is min-max normalized.
    """
    samples = np.asarray(image)
    if image.mode == "I" and tiff_tags and tiff_tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        samples = samples.view(np.uint32)  # Pillow decodes unsigned 32-bit samples as signed
    if not np.isfinite(samples).all():
        raise ValueError("NaN or infinite pixel values")
    minimum, maximum = float(samples.min()), float(samples.max())
    if image.mode.startswith("I;16"):
        white_levels = [2 ** tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1]
    else:
        white_levels = [1, 255, 65535] if image.mode == "F" else [255, 65535]
    black, white = next(((0, level) for level in white_levels if minimum >= 0 and maximum <= level), (minimum, maximum))
    gray = np.rint((samples.astype(np.float64) - black) * (255 / (white - black or 1)))
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero, which Pillow applies only to 8 bits
        gray = 255 - gray
    alpha = np.where(samples == image.info.get("transparency", np.nan), 0, 255)
    return Image.fromarray(np.stack([gray, alpha], 2).astype(np.uint8))


def _get_decoding_error(path: Path) -> str | None:
    try:
        read_image(path)
    except Image.UnidentifiedImageError:
        return "unknown image format"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return str(error)
    return None
