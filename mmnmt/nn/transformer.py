"""The Transformer: pre-norm, with one embedding for both sides and the output, and a target tag on the source."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mmnmt.data.examples import Examples, RaggedTokens
from mmnmt.nn.attention import AttentionFn, build_attention, supports_attention_kernels
from mmnmt.nn.config import MAX_POSITIONS, ModelConfig, compute_sinusoids
from mmnmt.nn.dropout import Dropout
from mmnmt.nn.language import DELTA_TABLE_SUFFIX, LanguageProjection, LanguageSpecificLayerNorm
from mmnmt.nn.layers import DecoderLayer, EncoderLayer, ImageContext, RegionEncoder
from mmnmt.nn.linear import Linear
from mmnmt.nn.output import OutputLayer
from mmnmt.nn.packing import (
    SOURCE_BUCKETS,
    TARGET_BUCKETS,
    PackedLayout,
    PackedRegions,
    PackedTokens,
    copy_to_device,
    pack_regions,
    pack_tokens,
)
from mmnmt.nn.parameters import get_compute_dtype, lookup_embedding
from mmnmt.vocab.vocabulary import BOS, EOS, PAD, UNK, Vocabulary

IMAGE_MODULE_NAMES = {"object_encoder", "image"}

# A decoder layer's self-attention, its keys and values of the source, its cross-attention and its images.
type DecoderLayerInputs = tuple[AttentionFn, Tensor, AttentionFn, ImageContext | None]


class PackedSource(NamedTuple):
    tokens: PackedTokens
    self_attention: AttentionFn


class PackedImages(NamedTuple):
    regions: PackedRegions
    attend: AttentionFn  # from the target tokens to the regions
    has_image: Tensor  # [blocks, block_size, 1], for each target token


class PackedBatch(NamedTuple):
    """Examples on the model's device. With the Triton kernels, its tensors alone determine the computation."""

    source: PackedSource
    target: PackedTokens  # the decoder's input
    labels: Tensor  # [blocks, block_size]; -1 for padding
    self_attention: AttentionFn
    cross_attention: AttentionFn
    images: PackedImages | None


class Transformer(nn.Module):
    positions: Tensor

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config
        self.tag_ids = np.array([vocabulary.get_tag_id(language) for language in vocabulary.languages])
        self.embedding = nn.Embedding(
            config.vocab_size, config.embed_dim, _weight=torch.empty(config.vocab_size, config.embed_dim)
        )
        # Small, so that what a rare piece learns soon outweighs its random initialization.
        nn.init.normal_(self.embedding.weight, std=0.15 * config.embed_dim**-0.5)
        positions = torch.from_numpy(compute_sinusoids(MAX_POSITIONS, config.embed_dim))
        self.register_buffer("positions", positions, persistent=False)
        self.dropout = Dropout(config.dropout)
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        self.encoder_norm = LanguageSpecificLayerNorm(config)
        self.projection = LanguageProjection(config) if config.language_projection else None
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        self.decoder_norm = LanguageSpecificLayerNorm(config)
        if config.image_feature_dim:
            self.object_encoder = RegionEncoder(config)
        self.output_layer = OutputLayer(vocabulary.get_allowed_token_ids(config.use_shortlist))
        self.checkpoint_activations = False

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    @property
    def has_static_shapes(self) -> bool:
        """Whether the kernels of a training step depend only on the shapes of a `PackedBatch` without images."""
        return supports_attention_kernels(self.config, self.device) and not self.config.attention_dropout

    @property
    def special_token_ids(self) -> list[int]:
        """The ids that no search may generate. Only a full output layer scores them."""
        return [BOS, PAD, UNK, *self.tag_ids.tolist()]

    def pack_source(self, sources: RaggedTokens, languages: np.ndarray) -> PackedSource:
        """Pack `sources`, each between the tag of its entry of `languages` and EOS."""
        tagged = sources.prepend_token(self.tag_ids[languages]).append_token(EOS)
        tokens = pack_tokens(tagged, languages, self.embedding.weight, SOURCE_BUCKETS)
        return PackedSource(tokens, self._build_attention(tokens.layout, tokens.layout))

    def pack_examples(self, examples: Examples) -> PackedBatch:
        """Pack `examples` for `forward`."""
        source = self.pack_source(examples.sources, examples.languages)
        inputs, outputs, first_positions = examples.targets.prepend_token(EOS), examples.targets.append_token(EOS), None
        if examples.spans is not None:
            first_positions, lengths = examples.spans.T
            inputs = inputs.slice_sentences(first_positions, lengths)
            outputs = outputs.slice_sentences(first_positions, lengths)
        target = pack_tokens(inputs, examples.languages, self.embedding.weight, TARGET_BUCKETS, first_positions)
        layout, images = target.layout, None
        if examples.images and examples.images.lengths.any():
            regions = pack_regions(examples.images, self.device)
            has_image = layout.scatter_to_layout(np.repeat(examples.images.lengths > 0, layout.lengths), False, bool)
            images = PackedImages(
                regions,
                self._build_attention(layout, regions.layout),
                copy_to_device(has_image[..., None], self.device),
            )
        labels = copy_to_device(layout.scatter_to_layout(outputs.ids, -1), self.device)
        self_attention = self._build_attention(layout, layout, causal=True)
        cross_attention = self._build_attention(layout, source.tokens.layout)
        return PackedBatch(source, target, labels, self_attention, cross_attention, images)

    def embed_tokens(self, ids: Tensor, positions: Tensor, position_table: Tensor | None = None) -> Tensor:
        """Return the input of the first layer, [*ids.shape, embed_dim]. `positions` broadcasts to `ids`."""
        table = self.positions if position_table is None else position_table.to(self.positions.dtype)
        embedded = lookup_embedding(self.embedding.weight, ids)
        return self.dropout(
            torch.add(nn.functional.embedding(positions, table), embedded, alpha=self.config.embed_dim**0.5)
        )

    def encode_source(self, source: PackedSource) -> Tensor:
        """Return the encoder's output after the language's projection, [blocks, block_size, embed_dim]."""
        tokens = source.tokens
        residual, branch = self.embed_tokens(tokens.ids, tokens.positions, tokens.position_table), None
        for layer in self.encoder:
            residual, branch = self._run_module(layer, residual, branch, tokens.languages, source.self_attention)
        _, hidden_states = self._run_module(self.encoder_norm, residual, branch, tokens.languages)
        return hidden_states if self.projection is None else self.projection(hidden_states, tokens)

    def decode_batch(self, batch: PackedBatch) -> Tensor:
        """Return the hidden states that the output layer scores, [blocks, block_size, embed_dim]."""
        encoder_output, target = self.encode_source(batch.source), batch.target
        embedded = self.embed_tokens(target.ids, target.positions, target.position_table)
        contexts: list[ImageContext | None] = [None] * len(self.decoder)
        if images := batch.images:
            contexts = [
                ImageContext(part, images.attend, images.has_image) for part in self.project_regions(images.regions)
            ]
        layer_inputs = [
            (batch.self_attention, keys_values, batch.cross_attention, context)
            for keys_values, context in zip(self.project_source(encoder_output), contexts, strict=True)
        ]
        return self.run_decoder(embedded, target.languages, layer_inputs)

    def run_decoder(self, embedded: Tensor, languages: Tensor, layer_inputs: Iterable[DecoderLayerInputs]) -> Tensor:
        """Apply the decoder's layers and final norm to `embedded` [blocks, block_size, embed_dim]."""
        residual, branch = embedded, None
        for layer, inputs in zip(self.decoder, layer_inputs, strict=True):
            residual, branch = self._run_module(layer, residual, branch, languages, *inputs)
        return self._run_module(self.decoder_norm, residual, branch, languages)[1]

    def project_source(self, encoder_output: Tensor) -> list[Tensor]:
        """Return each decoder layer's keys and values of `encoder_output`."""
        encoder_output = encoder_output.to(get_compute_dtype(encoder_output))  # cast once, not once a layer
        return [layer.get_submodule("cross_attention.key_value")(encoder_output) for layer in self.decoder]

    def project_regions(self, regions: PackedRegions) -> list[Tensor]:
        """Return each decoder layer's keys and values of `regions`."""
        encoded = self.object_encoder(regions.vectors)
        return [layer.get_submodule("cross_attention.image.key_value")(encoded) for layer in self.decoder]

    def forward(self, batch: PackedBatch, label_smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the NLL of each position of the flattened batch (zero for padding)."""
        hidden_states, embedding = self.decode_batch(batch), self.embedding.weight
        return self.output_layer.compute_loss(hidden_states, embedding, batch.labels, batch.target, label_smoothing)

    def get_image_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that a text-only model lacks, by name."""
        return {name: weight for name, weight in self.named_parameters() if IMAGE_MODULE_NAMES & {*name.split(".")}}

    def get_matmul_parameters(self) -> list[Tensor]:
        """Return the parameters that matrix products read: the embedding first, and then those with no other use."""
        linear_weights = [module.weight for module in self.modules() if isinstance(module, Linear)]
        return [self.embedding.weight, *linear_weights, *([self.projection.differences] if self.projection else [])]

    @torch.no_grad()
    def fold_language(self, language: int) -> dict[str, Tensor]:
        """Return the weights of a plain Transformer that computes what this one does for the target `language`."""
        languages = torch.tensor([language], device=self.device)
        weights = {name: weight for name, weight in self.state_dict().items() if not name.endswith(DELTA_TABLE_SUFFIX)}
        for name, module in self.named_modules():
            if isinstance(module, LanguageSpecificLayerNorm):
                weights[f"{name}.weight"], weights[f"{name}.bias"] = (part[0] for part in module.get_affine(languages))
        if self.projection is not None:
            for index in range(self.config.decoder_layers):
                name = f"decoder.{index}.cross_attention.key_value.weight"
                weights[name] = weights[name] @ self.projection.get_matrices(languages)[0].T
        return weights

    def _build_attention(self, queries: PackedLayout, keys: PackedLayout, causal: bool = False) -> AttentionFn:
        return build_attention(queries, keys, causal, self.config, self._get_attention_dropout, self.device)

    def _get_attention_dropout(self) -> float:
        return self.config.attention_dropout * self.training

    def _run_module(self, module: nn.Module, *inputs: Any) -> tuple[Tensor, Tensor]:
        if self.training and self.checkpoint_activations:
            return checkpoint(module, *inputs, use_reentrant=False)
        return module(*inputs)
