"""The losses that a micro-batch's images add (Huang et al. 2020). With z an image, and a and b its captions:

    vse   a sentence's encoding is close to the regions of its image
    cbt   predict b from z and from the model's own translation of b
    cpt   predict b from z and a

The fourth loss, back-translation of the real sentences, is the micro-batch's own. Each image gets one random order of
its captions' languages, which trains both directions at the cost of one.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, float32

from mmnmt.data.examples import Examples, RegionFeatures
from mmnmt.generation.search import Searcher
from mmnmt.nn.hardware import autocast_to
from mmnmt.nn.packing import PackedRegions, copy_to_device, pack_regions
from mmnmt.nn.transformer import PackedBatch, PackedSource, Transformer
from mmnmt.training.alignment_loss import PaddedVectors, compute_alignment_loss
from mmnmt.training.backtranslation import backtranslate_examples
from mmnmt.training.captions import Captions
from mmnmt.training.step import LossTerm

FINAL_CPT_FRACTION = 0.1  # of its initial weight: translations soon become better than pairs of captions


@dataclass(frozen=True)
class VisualLosses:
    vse_weight: float
    cbt_weight: float
    cpt_weight: float
    cpt_updates: float  # over which `cpt_weight` decays
    image_dropout: float
    captions: Captions | None

    @property
    def names(self) -> list[str]:
        """The losses with a positive weight."""
        return [name for name, weight in self.get_weights(0).items() if weight]

    def get_weights(self, update: int) -> dict[str, float]:
        """Return each loss's weight at `update`, by name."""
        decay = (1 - FINAL_CPT_FRACTION) * min(1.0, update / self.cpt_updates)
        return {"vse": self.vse_weight, "cbt": self.cbt_weight, "cpt": self.cpt_weight * (1 - decay)}

    def drop_images(self, examples: Examples, rng: np.random.Generator) -> Examples:
        """Remove the image of some `examples` that have a source, so that the model also works without images."""
        dropped = (rng.random(len(examples)) < self.image_dropout) & (examples.sources.lengths > 0)
        return replace(examples, images=examples.images and examples.images.drop_images(dropped))

    def build_terms(
        self, searcher: Searcher, examples: Examples, image_indices: np.ndarray, update: int, rng: np.random.Generator
    ) -> list[LossTerm]:
        """Return the loss terms of one micro-batch at `update`.

        `examples` has the real sources, each with the language that it is encoded for. `image_indices` [examples] gives
        each one's image in the split, or -1.
        """
        model, rows, weights = searcher.model, np.flatnonzero(image_indices >= 0), self.get_weights(update)
        if not (examples.images and len(rows)):
            return []
        terms = [_build_alignment_term(model, examples[rows], weights["vse"])] if weights["vse"] else []
        if self.captions and len(rows := rows[self.captions.is_complete[image_indices[rows]]]):
            pairs, source_languages = sample_caption_pairs(
                self.captions, examples.images[rows], image_indices[rows], rng
            )
            by_name = {"cpt": pairs} if weights["cpt"] else {}
            if weights["cbt"]:
                inputs, from_source = self.drop_images(pairs, rng), np.zeros(len(rows), bool)
                by_name["cbt"] = replace(
                    pairs, sources=backtranslate_examples(searcher, inputs, source_languages, from_source).sources
                )
            for name, term_examples in by_name.items():
                compute_loss = partial(
                    _compute_translation_loss, model.pack_examples(self.drop_images(term_examples, rng))
                )
                terms.append(LossTerm(name, weights[name], term_examples.target_token_count, compute_loss))
        return terms


def sample_caption_pairs(
    captions: Captions, images: RegionFeatures, image_indices: np.ndarray, rng: np.random.Generator
) -> tuple[Examples, np.ndarray]:
    """Pair each image's captions in two random languages. Return the examples and their sources' languages."""
    count = len(captions.languages)
    order, targets = rng.permutation(len(image_indices)), np.sort(rng.integers(count, size=len(image_indices)))
    sources = (targets + rng.integers(1, count, len(image_indices))) % count
    sides = (captions.get_sentences(side, image_indices[order]) for side in (sources, targets))
    return Examples(next(sides), next(sides), captions.languages[targets], images[order]), captions.languages[sources]


def _compute_translation_loss(batch: PackedBatch, model: Transformer, label_smoothing: float) -> Tensor:
    return model(batch, label_smoothing)[0]


def _build_alignment_term(model: Transformer, examples: Examples, weight: float) -> LossTerm:
    assert examples.images
    source, regions = (
        model.pack_source(examples.sources, examples.languages),
        pack_regions(examples.images, model.device),
    )
    same_image = copy_to_device(examples.images.starts[:, None] == examples.images.starts, model.device)
    scale = examples.target_token_count / len(
        examples
    )  # a mean over sentences then weighs as much as a mean over tokens
    return LossTerm(
        "vse", weight, examples.target_token_count, partial(_compute_vse_loss, source, regions, same_image, scale)
    )


def _compute_vse_loss(
    source: PackedSource, regions: PackedRegions, same_image: Tensor, scale: float, model: Transformer, _: float
) -> Tensor:
    sides = []
    encoded = model.encode_source(source), model.object_encoder(regions.vectors)
    for hidden_states, layout in zip(encoded, (source.tokens.layout, regions.layout), strict=True):
        indices, mask = layout.get_padded_indices(model.device)
        sides.append(PaddedVectors(hidden_states.flatten(0, 1)[indices].to(model.embedding.weight.dtype), mask))
    with autocast_to(float32, model.device):  # the margin is too small for bf16
        return scale * compute_alignment_loss(sides[0], sides[1], same_image)
