"""The decoder's state during a search: the preallocated KV cache, and one step of the model on it.

Each sentence has `beam_size` hypotheses, and a *row* is one hypothesis. There are two implementations with the same
methods. `PaddedDecoderState` is plain torch. `IndexedDecoderState` uses the Triton kernels, and the launches of its
step depend only on the shapes of its tensors.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmnmt.data.examples import RaggedTokens, RegionFeatures
from mmnmt.nn.attention import attend_padded
from mmnmt.nn.config import MAX_POSITIONS, compute_sinusoids
from mmnmt.nn.layers import ImageContext
from mmnmt.nn.packing import PackedLayout, copy_to_device, pack_regions
from mmnmt.nn.parameters import get_compute_dtype, get_compute_weight
from mmnmt.nn.tiled_attention import split_projections
from mmnmt.nn.transformer import DecoderLayerInputs, Transformer

type DecoderState = PaddedDecoderState | IndexedDecoderState


class _CrossAttentionCache:
    """Each layer's keys and values of the sources or the images: [sentences, max_length, 2 * attention_dim]."""

    def __init__(self, packed: list[Tensor], layout: PackedLayout, num_heads: int) -> None:
        indices, mask = layout.get_padded_indices(packed[0].device)
        self.layers, self.mask = [part.flatten(0, 1)[indices] for part in packed], mask[:, None, None]
        self.num_heads = num_heads

    def attend_to_cache(self, queries: Tensor, keys_values: Tensor | None) -> Tensor:
        assert keys_values is not None
        by_sentence = queries.view(len(keys_values), -1, queries.shape[-1])
        return attend_padded(by_sentence, keys_values, self.num_heads, self.mask).reshape(queries.shape)

    def select_sentences(self, indices: Tensor) -> None:
        self.layers, self.mask = [layer.index_select(0, indices) for layer in self.layers], self.mask[indices]


class PaddedDecoderState:
    """Encodes `sources` for their target `languages`, and allocates the cache for `max_length` tokens of each row."""

    def __init__(
        self,
        model: Transformer,
        sources: RaggedTokens,
        languages: np.ndarray,
        images: RegionFeatures | None,
        beam_size: int,
        max_length: int,
    ) -> None:
        self.model, self.beam_size, self.length = model, beam_size, 0
        source, num_heads = model.pack_source(sources, languages), model.config.num_heads
        self.sources = _CrossAttentionCache(
            model.project_source(model.encode_source(source)), source.tokens.layout, num_heads
        )
        self.regions = None
        if images and images.lengths.any():
            regions = pack_regions(images, model.device)
            self.regions = _CrossAttentionCache(model.project_regions(regions), regions.layout, num_heads)
            self.has_image = copy_to_device(images.lengths.repeat(beam_size) > 0, model.device)[:, None, None]
        self.host_languages = languages.repeat(beam_size)
        self.languages = copy_to_device(self.host_languages, model.device)
        self.position = torch.zeros(1, dtype=torch.long, device=model.device)  # `length`, on the device
        self.position_table: Tensor | None = None
        template = self.sources.layers[0]
        self.cache = template.new_empty((len(model.decoder), len(self.languages), max_length, template.shape[2]))
        # One language for each shortlist -> its rows of the embedding.
        shortlists = model.output_layer.shortlist_indices
        self.output_weights = {
            index: model.embedding.weight[model.output_layer.get_token_ids(language)].to(template.dtype)
            for index, language in dict(zip(shortlists[languages].tolist(), languages.tolist(), strict=True)).items()
        }

    def compute_logits(self, tokens: Tensor, done: Tensor | None = None) -> Tensor:
        """Feed each row its last token, `tokens` [rows], and return its shortlist's logits [rows, max_size]."""
        model = self.model
        if self.length == self.cache.shape[2]:  # only under fairseq's generator, which does not tell its limit
            self.cache = torch.cat([self.cache, torch.empty_like(self.cache)], 2)
        if self.length >= MAX_POSITIONS and (self.position_table is None or self.length == len(self.position_table)):
            self.position_table = copy_to_device(
                compute_sinusoids(2 * self.length, model.config.embed_dim), model.device
            )
        embedded = model.embed_tokens(tokens[:, None], self.position, self.position_table)
        hidden_states = model.run_decoder(embedded, self.languages, self._iterate_layer_inputs())[:, 0]
        shortlists = model.output_layer.shortlist_indices[self.host_languages]
        bounds = [*np.flatnonzero(np.diff(shortlists, prepend=-1)).tolist(), len(shortlists)]
        parts = [hidden_states[start:end] @ self.output_weights[shortlists[start]].T for start, end in pairwise(bounds)]
        dtype = torch.promote_types(parts[0].dtype, torch.float32)
        if len(parts) == 1:
            return parts[0].to(dtype)
        logits = parts[0].new_empty((len(tokens), max(part.shape[1] for part in parts)), dtype=dtype)
        for (start, end), part in zip(pairwise(bounds), parts, strict=True):
            logits[start:end, : part.shape[1]], logits[start:end, part.shape[1] :] = part, -torch.inf
        return logits

    def select_top_tokens(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities (raw logits if `count` is 1) and ids [rows, count] of the best tokens."""
        scores, columns = logits.max(1, keepdim=True) if count == 1 else logits.log_softmax(1).topk(count)
        layer = self.model.output_layer
        return scores, layer.ids[layer.language_shortlists[self.languages, None], columns].long()

    def advance_position(self, parents: Tensor | None) -> None:
        """End a step. Each hypothesis continues the one of its sentence that `parents` [sentences, beam_size] names."""
        self.length += 1
        self.position += 1
        if parents is not None:
            first_rows = torch.arange(0, parents.numel(), self.beam_size, device=parents.device)
            self.reorder_rows((parents + first_rows[:, None]).flatten())

    def reorder_rows(self, rows: Tensor) -> None:
        """Give each row the cached tokens of its entry in `rows`, which must have the same source."""
        self.cache[:, :, : self.length] = self.cache[:, rows, : self.length]

    def select_sentences(self, indices: np.ndarray) -> "PaddedDecoderState":
        """Continue with the sentences at `indices`, in that order."""
        host_rows = (indices[:, None] * self.beam_size + np.arange(self.beam_size)).ravel()
        sentences, rows = copy_to_device(indices, self.model.device), copy_to_device(host_rows, self.model.device)
        previous, self.cache = self.cache, self.cache.new_empty((len(self.cache), len(rows), *self.cache.shape[2:]))
        self.cache[:, :, : self.length] = previous[:, rows, : self.length]
        self.sources.select_sentences(sentences)
        if self.regions:
            self.regions.select_sentences(sentences)
            self.has_image = self.has_image[rows]
        self.languages, self.host_languages = self.languages[rows], self.host_languages[host_rows]
        return self

    def _iterate_layer_inputs(self) -> Iterator[DecoderLayerInputs]:
        for index, source in enumerate(self.sources.layers):
            image = (
                ImageContext(self.regions.layers[index], self.regions.attend_to_cache, self.has_image)
                if self.regions
                else None
            )
            yield partial(self._attend_to_prefix, self.cache[index]), source, self.sources.attend_to_cache, image

    def _attend_to_prefix(self, cache: Tensor, projected: Tensor, _: Tensor | None) -> Tensor:
        queries, keys_values = split_projections(projected, None)
        cache[:, self.length] = keys_values[:, 0]
        return attend_padded(queries, cache[:, : self.length + 1], self.model.config.num_heads, None)


class KVCache:
    """The memory behind every `IndexedDecoderState` of `model`.

    `target` and `source` are [decoder_layers, slots, 2 * attention_dim], with the keys and values of one token a slot.
    """

    def __init__(self, model: Transformer, dtype: torch.dtype, target_slots: int, source_slots: int) -> None:
        self.model = model
        self.target, self.source = (
            torch.empty((len(model.decoder), slots, 2 * model.config.attention_dim), dtype=dtype, device=model.device)
            for slots in (target_slots, source_slots)
        )


class IndexedDecoderState(NamedTuple):
    """Indices into a `KVCache`. Reordering hypotheses and dropping sentences changes only these."""

    cache: KVCache
    position: Tensor  # [1]
    languages: Tensor  # [sentences, beam_size]
    slots: Tensor  # [sentences, beam_size, max_length] int32: each token's slot in `cache.target`
    source_starts: Tensor  # [sentences]: slots in `cache.source`
    source_lengths: Tensor  # [sentences]

    def compute_logits(self, tokens: Tensor, done: Tensor) -> Tensor:
        """See `PaddedDecoderState`. Sentences that are `done` and columns beyond a shortlist get undefined values."""
        from mmnmt.nn.kernels.cached_attention import attend_to_prefix, attend_to_source
        from mmnmt.nn.kernels.segment_matmul import score_rows

        model, languages, slots = self.cache.model, self.languages.flatten(), self.slots.flatten(0, 1)

        def attend_to_target(cache: Tensor, projected: Tensor, _: Tensor | None) -> Tensor:
            return attend_to_prefix(projected, cache, slots, self.position, done, model.config.num_heads)

        def attend_across(queries: Tensor, cache: Tensor | None) -> Tensor:
            assert cache is not None
            return attend_to_source(
                queries, cache, self.source_starts, self.source_lengths, done, model.config.num_heads
            )

        layer_inputs = [
            (partial(attend_to_target, target), source, attend_across, None)
            for target, source in zip(self.cache.target, self.cache.source, strict=True)
        ]
        embedded = model.embed_tokens(tokens[:, None], self.position)
        hidden_states = model.run_decoder(embedded, languages, layer_inputs)[:, 0]
        table = get_compute_weight(model.embedding.weight, get_compute_dtype(hidden_states))
        return score_rows(hidden_states, table, model.output_layer.get_row_subsets(languages, 1), torch.float32)

    def select_top_tokens(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        from mmnmt.nn.kernels.softmax import select_top_tokens

        subsets = self.cache.model.output_layer.get_row_subsets(self.languages.flatten(), 1)
        return select_top_tokens(logits, subsets, count)

    def advance_position(self, parents: Tensor | None) -> None:
        if parents is not None:
            is_cached = torch.arange(self.slots.shape[2], device=self.slots.device) <= self.position
            torch.where(is_cached, self.slots.take_along_dim(parents[..., None], 1), self.slots, out=self.slots)
        self.position.add_(1)

    def select_sentences(self, indices: np.ndarray) -> "IndexedDecoderState":
        sentences = copy_to_device(indices, self.slots.device)
        return IndexedDecoderState(self.cache, self.position, *(tensor[sentences] for tensor in self[2:]))
