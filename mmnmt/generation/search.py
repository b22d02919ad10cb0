"""Greedy search, beam search and sampling, on the model's device and with any mix of target languages.

A step does not synchronize with the host. Every few steps the host reads which sentences are done, and drops them.
Beam search follows the rules of fairseq and CTranslate2: a hypothesis finishes if its EOS is among the `beam_size` best
candidates, a sentence is done after `beam_size` finished hypotheses, and the best mean log-probability wins.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmnmt.data.batching import batch_by_length
from mmnmt.data.examples import RaggedTokens, RegionFeatures
from mmnmt.generation.decoder import DecoderState, IndexedDecoderState, KVCache, PaddedDecoderState
from mmnmt.nn.attention import supports_attention_kernels
from mmnmt.nn.hardware import autocast_to
from mmnmt.nn.packing import copy_to_device
from mmnmt.nn.parameters import get_compute_dtype
from mmnmt.nn.transformer import Transformer
from mmnmt.vocab.vocabulary import EOS

# A batch's size, in cache slots. A GPU is bound by the number of steps, and a CPU by the work in each.
CPU_BATCH_SLOTS = 2**15
GPU_CACHE_FRACTION = 0.06  # of the device's memory
MAX_BATCH_LOGITS = 2**28
GPU_CHECK_INTERVAL = 4  # steps between checks for finished sentences
MAX_ACTIVE_FRACTION = 0.75  # dropping finished sentences has a cost, so it waits until the batch shrinks to this
MIN_GPU_ROWS = 128  # a step with fewer rows is no faster


class GenerationConfig(NamedTuple):
    beam_size: int = 1
    min_length: int = 0  # tokens before EOS is allowed
    sampling_temperature: float = 0.0  # if positive, one hypothesis is sampled from softmax(logits / temperature)


GREEDY = GenerationConfig()


class SearchState(NamedTuple):
    """Everything that a step reads and updates in place. The first dimension of each tensor is the sentences."""

    config: GenerationConfig
    decoder: DecoderState
    max_lengths: Tensor
    done: Tensor
    tokens: Tensor  # [sentences, beam_size]: each hypothesis's last token
    scores: Tensor  # [sentences, beam_size]: summed log-probabilities
    hypotheses: Tensor  # [sentences, beam_size, max_length], padded with EOS
    finished_counts: Tensor
    best_scores: Tensor
    best_tokens: Tensor  # [sentences, max_length]: the best finished hypothesis, padded with EOS


class Searcher:
    """Generates with `model`, computing in `dtype`. It keeps its KV cache between calls.

    Only one thread may use it at a time.
    """

    def __init__(self, model: Transformer, dtype: torch.dtype = torch.float32) -> None:
        self.model, self.dtype = model, dtype
        self._has_kernels = supports_attention_kernels(model.config, model.device)
        self._cache: KVCache | None = None
        # A shortlist starts with EOS. Under a full output layer a token's column is its id.
        self._eos_column = 0 if model.config.use_shortlist else EOS
        self._suppressed_ids = copy_to_device(np.array(model.special_token_ids), model.device)
        self._max_slots = CPU_BATCH_SLOTS
        if model.device.type == "cuda":
            slot_bytes = 2 * model.config.attention_dim * model.config.decoder_layers * dtype.itemsize
            total_bytes = torch.cuda.get_device_properties(model.device).total_memory
            self._max_slots = int(GPU_CACHE_FRACTION * total_bytes / slot_bytes)

    @torch.no_grad()
    def generate(
        self,
        sources: RaggedTokens,
        languages: np.ndarray,
        max_lengths: np.ndarray,
        config: GenerationConfig = GREEDY,
        images: RegionFeatures | None = None,
    ) -> RaggedTokens:
        """Translate each of `sources` into its entry of `languages`, without dropout.

        `max_lengths` [sentences] is at most `MAX_POSITIONS`. The result has no EOS, so an output has its maximum length
        only if it is unfinished.
        """
        if config.sampling_temperature and config.beam_size > 1:
            raise ValueError(f"sampling needs beam_size 1, got {config.beam_size}")
        outputs = np.full((len(sources), max_lengths.max(initial=0)), EOS, np.int32)
        region_count = images.lengths.max(initial=0) if images else 0
        slot_counts = np.maximum(config.beam_size * max_lengths, sources.lengths + 2 + region_count)
        logit_slots = self._max_slots * config.beam_size * self.model.output_layer.ids.shape[1] // MAX_BATCH_LOGITS
        was_training = self.model.training
        try:
            if was_training:
                self.model.eval()
            with autocast_to(self.dtype, self.model.device):
                for batch in batch_by_length(np.maximum(slot_counts, logit_slots), self._max_slots):
                    rows = batch[np.argsort(languages[batch], kind="stable")]
                    state = self._start_search(
                        sources[rows], languages[rows], max_lengths[rows], config, images and images[rows]
                    )
                    self._search_batch(state, rows, int(max_lengths[rows].max()), outputs)
        finally:
            if was_training:
                self.model.train()
        return RaggedTokens(outputs[outputs != EOS].astype(np.int64), (outputs != EOS).sum(1))

    def _start_search(
        self,
        sources: RaggedTokens,
        languages: np.ndarray,
        max_lengths: np.ndarray,
        config: GenerationConfig,
        images: RegionFeatures | None,
    ) -> SearchState:
        count, beam_size, max_length = len(sources), config.beam_size, max(1, int(max_lengths.max()))
        decoder: DecoderState
        if self._has_kernels and not (images and images.lengths.any()):
            decoder = self._start_indexed(sources, languages, beam_size, max_length)
        else:
            decoder = PaddedDecoderState(self.model, sources, languages, images, beam_size, max_length)
        limits = copy_to_device(max_lengths, self.model.device)
        dtype = torch.promote_types(self.model.embedding.weight.dtype, torch.float32)
        scores = torch.full((count, beam_size), -torch.inf, dtype=dtype, device=limits.device)
        best_scores = scores[:, 0].clone()
        scores[:, 0] = 0  # the hypotheses are all equal at first, so only one takes part
        return SearchState(
            config,
            decoder,
            max_lengths=limits,
            done=limits == 0,
            tokens=limits.new_full((count, beam_size), EOS),
            scores=scores,
            hypotheses=limits.new_full((count, beam_size, max_length if beam_size > 1 else 0), EOS),
            finished_counts=torch.zeros_like(limits),
            best_scores=best_scores,
            best_tokens=limits.new_full((count, max_length), EOS),
        )

    def _start_indexed(
        self, sources: RaggedTokens, languages: np.ndarray, beam_size: int, max_length: int
    ) -> IndexedDecoderState:
        source, device = self.model.pack_source(sources, languages), self.model.device
        slot_count = len(sources) * beam_size * max_length
        cache = self._reserve_cache(slot_count, source.tokens.ids.numel())
        layers = [part.flatten(0, 1) for part in self.model.project_source(self.model.encode_source(source))]
        torch._foreach_copy_(cache.source[:, : len(layers[0])].unbind(), layers)
        layout = source.tokens.layout
        return IndexedDecoderState(
            cache,
            torch.zeros(1, dtype=torch.long, device=device),
            copy_to_device(languages.repeat(beam_size).reshape(-1, beam_size), device),
            torch.arange(slot_count, dtype=torch.int32, device=device).view(-1, beam_size, max_length),
            copy_to_device(layout.starts, device),
            copy_to_device(layout.lengths, device),
        )

    def _reserve_cache(self, target_slots: int, source_slots: int) -> KVCache:
        """Return the cache, enlarged if it has fewer slots. It grows in large steps, to avoid fragmentation."""
        sizes = (self._cache.target.shape[1], self._cache.source.shape[1]) if self._cache else (0, 0)
        if self._cache is None or target_slots > sizes[0] or source_slots > sizes[1]:
            target_slots = max(sizes[0], target_slots, min(max(4 * target_slots, 2**15), self._max_slots))
            self._cache = None
            dtype = get_compute_dtype(self.model.embedding.weight)
            self._cache = KVCache(self.model, dtype, target_slots, max(sizes[1], source_slots, target_slots // 2))
        return self._cache

    def _search_batch(self, state: SearchState, rows: np.ndarray, max_length: int, outputs: np.ndarray) -> None:
        """Run `state`, whose sentences are the `rows` of `outputs`, to its end, and write the results there."""
        interval = 1 if state.done.is_cpu else GPU_CHECK_INTERVAL
        for length in range(1, max_length + 1):
            self._run_step(state)
            if length % interval and length < max_length:
                continue
            active = np.flatnonzero(~state.done.cpu().numpy())
            is_shrinkable = state.done.is_cpu or state.tokens.numel() > MIN_GPU_ROWS
            if not len(active) or (is_shrinkable and len(active) <= MAX_ACTIVE_FRACTION * len(rows)):
                outputs[rows, :length] = state.best_tokens[:, :length].cpu().numpy()
                if not len(active):
                    return
                rows, state = rows[active], _select_sentences(state, active)

    def _run_step(self, state: SearchState) -> None:
        config, decoder = state.config, state.decoder
        logits = decoder.compute_logits(state.tokens.flatten(), state.done)
        if not self.model.config.use_shortlist:
            logits.index_fill_(1, self._suppressed_ids * (self._suppressed_ids < logits.shape[1]), -torch.inf)
        if config.min_length:
            logits[:, self._eos_column].masked_fill_(decoder.position < config.min_length, -torch.inf)
        if config.sampling_temperature:  # the argmax with Gumbel noise is a sample
            logits.div_(config.sampling_temperature).sub_(torch.empty_like(logits).exponential_().log_())
        if config.beam_size == 1:
            _extend_greedily(state, decoder.select_top_tokens(logits, 1)[1])
        else:  # one more than the beam, so that enough continue even if every hypothesis can end here
            _extend_beams(state, *decoder.select_top_tokens(logits, config.beam_size + 1))


def _extend_greedily(state: SearchState, tokens: Tensor) -> None:
    """Append `tokens` [sentences, 1]."""
    state.tokens.copy_(tokens.masked_fill_(state.done[:, None], EOS))
    state.best_tokens.index_copy_(1, state.decoder.position, tokens)
    state.decoder.advance_position(None)
    state.done.logical_or_((tokens[:, 0] == EOS) | (state.decoder.position >= state.max_lengths))


def _extend_beams(state: SearchState, log_probs: Tensor, token_ids: Tensor) -> None:
    """Finish and continue hypotheses with the candidates `token_ids` and their `log_probs`, both [rows, candidates]."""
    (count, beam_size), position = state.tokens.shape, state.decoder.position
    scores, candidates = (state.scores.view(-1, 1) + log_probs).view(count, -1).topk(2 * beam_size)
    tokens, parents = token_ids.view(count, -1).gather(1, candidates), candidates // log_probs.shape[1]
    is_eos, length = tokens == EOS, position + 1

    finishes = (is_eos[:, :beam_size] | (length >= state.max_lengths)[:, None]) & ~state.done[:, None]
    final_scores, best = torch.where(finishes, scores[:, :beam_size] / length, -torch.inf).max(1, keepdim=True)
    finished = state.hypotheses.take_along_dim(parents.gather(1, best)[..., None], 1)[:, 0]
    finished.index_copy_(1, position, tokens.gather(1, best))
    torch.where(final_scores > state.best_scores[:, None], finished, state.best_tokens, out=state.best_tokens)
    torch.maximum(state.best_scores, final_scores[:, 0], out=state.best_scores)
    torch.ge(state.finished_counts.add_(finishes.sum(1) + beam_size * state.done), beam_size, out=state.done)

    continued_scores, continued = scores.masked_fill(is_eos, -torch.inf).topk(beam_size)
    parents = parents.gather(1, continued)
    state.scores.copy_(continued_scores)
    torch.gather(tokens, 1, continued, out=state.tokens)
    hypotheses = state.hypotheses.take_along_dim(parents[..., None], 1)
    state.hypotheses.copy_(hypotheses.index_copy_(2, position, state.tokens[..., None]))
    state.decoder.advance_position(parents)


def _select_sentences(state: SearchState, indices: np.ndarray) -> SearchState:
    """Return the state of the sentences at `indices`."""
    selected = copy_to_device(indices, state.done.device)
    return SearchState(state.config, state.decoder.select_sentences(indices), *(part[selected] for part in state[2:]))
