"""Pre-norm Transformer layers, on hidden states of shape [blocks, block_size, embed_dim].

A layer takes and returns the residual stream together with the last sublayer's output (`branch`), which the next norm
adds to it. `languages` [blocks] gives each block's target language. The attribute names are the stored weights' names.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mmnmt.nn.attention import AttentionFn
from mmnmt.nn.config import NORM_EPSILON, ModelConfig
from mmnmt.nn.dropout import Dropout
from mmnmt.nn.language import LanguageSpecificLayerNorm
from mmnmt.nn.linear import Linear

PROJECTION_GAIN = 0.5**0.5
COSINE_EPSILON = 1e-6  # representable in fp16; the context of a padding token is zero


class ImageContext(NamedTuple):
    """One decoder layer's inputs for attending to images."""

    keys_values: Tensor  # of the regions
    attend: AttentionFn
    has_image: Tensor  # [blocks, block_size, 1]


class SelfAttention(nn.Module):
    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        super().__init__()
        self.norm = LanguageSpecificLayerNorm(config)
        self.query_key_value = Linear(config.embed_dim, 3 * config.attention_dim, PROJECTION_GAIN)
        self.output = Linear(config.attention_dim, config.embed_dim, output_gain)

    def forward(
        self, residual: Tensor, branch: Tensor | None, languages: Tensor, attend: AttentionFn
    ) -> tuple[Tensor, Tensor]:
        residual, normalized = self.norm(residual, branch, languages)
        return residual, self.output(attend(self.query_key_value(normalized), None))


class RegionEncoder(nn.Module):
    """Maps region features of any scale into the space of the encoder's output."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.project = Linear(config.image_feature_dim, config.embed_dim)
        self.norm = nn.LayerNorm(config.embed_dim, NORM_EPSILON)
        self.dropout = Dropout(config.dropout)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.dropout(self.norm(self.project(vectors.to(self.norm.weight.dtype))))


class ImageAttention(nn.Module):
    """Attends to the regions, and mixes that context with the text's by a gate."""

    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        super().__init__()
        self.query = Linear(config.embed_dim, config.attention_dim, PROJECTION_GAIN)
        self.key_value = Linear(config.embed_dim, 2 * config.attention_dim, PROJECTION_GAIN)
        self.output = Linear(config.attention_dim, config.embed_dim, output_gain)
        self.choice = Linear(config.embed_dim, config.embed_dim, PROJECTION_GAIN)  # the gate's query

    def forward(self, hidden_states: Tensor, text_context: Tensor, image: ImageContext) -> Tensor:
        """Tokens without an image get exactly `text_context`."""
        image_context = self.output(image.attend(self.query(hidden_states), image.keys_values))
        # The scores are cosines. Unbounded ones soon saturate the gate, and the excluded context then gets no gradient.
        vectors = self.choice(hidden_states), image_context, text_context
        query, *keys = (functional.normalize(vector, dim=-1, eps=COSINE_EPSILON) for vector in vectors)
        gate = torch.sigmoid((query * (keys[0] - keys[1])).sum(-1, keepdim=True))  # the softmax over two scores
        return text_context + (gate * image.has_image).to(text_context.dtype) * (image_context - text_context)


class CrossAttention(nn.Module):
    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        super().__init__()
        self.norm = LanguageSpecificLayerNorm(config)
        self.query = Linear(config.embed_dim, config.attention_dim, PROJECTION_GAIN)
        self.key_value = Linear(config.embed_dim, 2 * config.attention_dim, PROJECTION_GAIN)
        self.output = Linear(config.attention_dim, config.embed_dim, output_gain)
        if config.image_feature_dim:
            self.image = ImageAttention(config, output_gain)

    def forward(
        self,
        residual: Tensor,
        branch: Tensor,
        languages: Tensor,
        keys_values: Tensor,
        attend: AttentionFn,
        image: ImageContext | None,
    ) -> tuple[Tensor, Tensor]:
        """The caller applies `key_value` to the source, so that decoding does it once."""
        residual, normalized = self.norm(residual, branch, languages)
        context = self.output(attend(self.query(normalized), keys_values))
        return residual, self.image(normalized, context, image) if image else context


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, output_gain: float) -> None:
        super().__init__()
        self.norm = LanguageSpecificLayerNorm(config)
        self.expand = Linear(config.embed_dim, config.ffn_dim, relu=True)  # fc1
        self.contract = Linear(config.ffn_dim, config.embed_dim, output_gain)  # fc2
        self.dropout = Dropout(config.activation_dropout)

    def forward(self, residual: Tensor, branch: Tensor, languages: Tensor) -> tuple[Tensor, Tensor]:
        residual, normalized = self.norm(residual, branch, languages)
        return residual, self.contract(self.dropout(self.expand(normalized.flatten(0, 1)))).view(residual.shape)


class EncoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gain = (2 * config.encoder_layers) ** -0.5  # the residual stream's initial scale does not depend on the depth
        self.self_attention = SelfAttention(config, gain)
        self.feed_forward = FeedForward(config, gain)

    def forward(
        self, residual: Tensor, branch: Tensor | None, languages: Tensor, self_attention: AttentionFn
    ) -> tuple[Tensor, Tensor]:
        return self.feed_forward(*self.self_attention(residual, branch, languages, self_attention), languages)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gain = (3 * config.decoder_layers) ** -0.5
        self.self_attention = SelfAttention(config, gain)
        self.cross_attention = CrossAttention(config, gain)
        self.feed_forward = FeedForward(config, gain)

    def forward(
        self,
        residual: Tensor,
        branch: Tensor | None,
        languages: Tensor,
        self_attention: AttentionFn,
        source_keys_values: Tensor,
        cross_attention: AttentionFn,
        image: ImageContext | None,
    ) -> tuple[Tensor, Tensor]:
        residual, branch = self.self_attention(residual, branch, languages, self_attention)
        residual, branch = self.cross_attention(residual, branch, languages, source_keys_values, cross_attention, image)
        return self.feed_forward(residual, branch, languages)
