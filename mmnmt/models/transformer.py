"""`--arch mmnmt_*`: the model's flags, and its adapters to the interfaces of fairseq's trainer and beam search."""

from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from typing import Any, Optional, TypedDict

import numpy as np
import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.models import (
    BaseFairseqModel,
    FairseqEncoder,
    FairseqIncrementalDecoder,
    register_model,
    register_model_architecture,
)
from omegaconf import DictConfig
from torch import Tensor

from mmnmt.data.examples import RaggedTokens, RegionFeatures
from mmnmt.errors import UserError
from mmnmt.fairseq_integration.option_fields import define_option
from mmnmt.generation.decoder import PaddedDecoderState
from mmnmt.nn.config import ARCHITECTURES, Architecture, ModelConfig
from mmnmt.nn.transformer import Transformer
from mmnmt.vocab.vocabulary import PAD

INITIAL_CACHE_LENGTH = 32


class EncoderOutput(TypedDict):
    """The inputs of the encoder, which fairseq's generator passes on as `encoder_out`."""

    sources: RaggedTokens
    languages: np.ndarray  # [sentences]
    images: RegionFeatures | None
    rows: Tensor  # [hypotheses]: the index of each hypothesis's sentence


def _define_size_option(help_text: str) -> Any:
    return define_option(None, f"{help_text} (default: set by --arch)")


@dataclass
class FairseqModelConfig(FairseqDataclass):
    """The field names are flags, and keys of a checkpoint's `cfg.model`, so they must not change."""

    encoder_layers: Optional[int] = _define_size_option("number of encoder layers")
    decoder_layers: Optional[int] = _define_size_option("number of decoder layers")
    width: Optional[int] = _define_size_option("embedding dimension")
    feed_forward_width: Optional[int] = _define_size_option("hidden dimension of the feed-forward blocks")
    heads: Optional[int] = _define_size_option("number of attention heads")
    attention_width: Optional[int] = _define_size_option("total dimension of all attention heads")
    object_width: int = define_option(0, "dimension of the image features (default: that of --features)")
    dropout: float = define_option(0.1, "dropout probability for the embeddings and each block's output")
    attention_dropout: float = define_option(0.0, "dropout probability for attention weights; much slower on a GPU")
    activation_dropout: float = define_option(0.0, "dropout probability inside the feed-forward blocks")
    no_language_norm: bool = define_option(False, "share the layer norms among all target languages")
    no_language_projection: bool = define_option(False, "omit the language-specific projection of the encoder output")
    full_output_layer: bool = define_option(False, "score the full vocabulary, not the target language's shortlist")
    checkpoint_activations: bool = define_option(False, "recompute activations in the backward pass to save memory")


@register_model("mmnmt", dataclass=FairseqModelConfig)
class MultilingualModel(BaseFairseqModel):
    """Wraps `transformer`, which holds all parameters. Only fairseq's generator uses `encoder` and `decoder`."""

    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.transformer = transformer
        self.encoder = EncoderAdapter(transformer.tag_ids)
        self.decoder = DecoderAdapter(transformer)

    @classmethod
    def build_model(cls, cfg: DictConfig, task: Any) -> "MultilingualModel":
        if not hasattr(task, "vocabulary"):
            raise UserError("the mmnmt architectures require --task mmnmt")
        if cfg.width is None:
            raise UserError(f"--arch must be one of: {', '.join(ARCHITECTURES)}")
        config = ModelConfig(
            vocab_size=len(task.vocabulary),
            num_languages=len(task.vocabulary.languages),
            embed_dim=cfg.width,
            encoder_layers=cfg.encoder_layers,
            decoder_layers=cfg.decoder_layers,
            ffn_dim=cfg.feed_forward_width,
            num_heads=cfg.heads,
            attention_dim=cfg.attention_width,
            language_norm=not cfg.no_language_norm,
            language_projection=not cfg.no_language_projection,
            use_shortlist=not cfg.full_output_layer,
            dropout=cfg.dropout,
            attention_dropout=cfg.attention_dropout,
            activation_dropout=cfg.activation_dropout,
            image_feature_dim=cfg.object_width,
        )
        transformer = Transformer(config, task.vocabulary)
        transformer.checkpoint_activations = cfg.checkpoint_activations
        # fairseq passes unnamed parameters to optimizers, and Muon must distinguish this from the hidden matrices.
        vars(transformer.embedding.weight)["is_embedding"] = True
        return cls(transformer)

    def upgrade_state_dict(self, state_dict: dict[str, Tensor]) -> None:
        """Add the randomly initialized image parameters to `state_dict` if it is that of a text-only model."""
        parameters = self.transformer.get_image_parameters()
        image_state = {f"transformer.{name}": weight for name, weight in parameters.items()}
        if image_state.keys().isdisjoint(state_dict):
            state_dict.update(image_state)

    def __repr__(self) -> str:
        return repr(self.transformer.config)  # fairseq logs this

    def set_num_updates(self, num_updates: int) -> None:
        """Do nothing: no module uses `num_updates`, and the upstream method traverses all of them."""

    def max_decoder_positions(self) -> int:
        return self.decoder.max_positions()


class EncoderAdapter(FairseqEncoder):
    """Only removes padding. `DecoderAdapter` runs the encoder and caches its output, so beams need no copies of it."""

    def __init__(self, tag_ids: np.ndarray) -> None:
        super().__init__(None)
        self.language_by_tag = {tag_id: language for language, tag_id in enumerate(tag_ids.tolist())}

    def forward(
        self, src_tokens: Tensor, src_lengths: Tensor | None = None, images: RegionFeatures | None = None, **_: Any
    ) -> EncoderOutput:
        rows = [row[row != PAD] for row in src_tokens.cpu().numpy()]
        return {
            "sources": RaggedTokens.from_sequences([row[1:-1] for row in rows]),
            "languages": np.array([self.language_by_tag[row[0]] for row in rows]),
            "images": images,
            "rows": torch.arange(len(rows), device=src_tokens.device),
        }

    def reorder_encoder_out(self, encoder_out: EncoderOutput, new_order: Tensor) -> EncoderOutput:
        return {**encoder_out, "rows": encoder_out["rows"][new_order]}


class DecoderAdapter(FairseqIncrementalDecoder):
    """Drives a `PaddedDecoderState` for fairseq's generator, treating each hypothesis as a separate sentence."""

    transformer: Transformer

    def __init__(self, transformer: Transformer) -> None:
        super().__init__(None)
        object.__setattr__(self, "transformer", transformer)  # not a child module, or the weights would be saved twice

    def forward(
        self, prev_output_tokens: Tensor, encoder_out: EncoderOutput, incremental_state: dict
    ) -> tuple[Tensor, None]:
        """Return the logits [hypotheses, 1, vocab_size] that follow `prev_output_tokens` [hypotheses, length]."""
        if "decoder" not in incremental_state:
            inputs = encoder_out["sources"], encoder_out["languages"], encoder_out["images"]
            rows = incremental_state["sentences"] = encoder_out["rows"].cpu().numpy()
            state = PaddedDecoderState(self.transformer, *inputs, 1, INITIAL_CACHE_LENGTH)
            incremental_state["decoder"] = state.select_sentences(rows)
        state, layer = incremental_state["decoder"], self.transformer.output_layer
        scores = state.compute_logits(prev_output_tokens[:, -1]).float()
        state.advance_position(None)
        ids = layer.ids[layer.language_shortlists[state.languages], : scores.shape[1]].long()
        logits = scores.new_full((len(scores), self.transformer.config.vocab_size), -torch.inf)
        return logits.scatter_reduce_(1, ids, scores, "amax")[:, None], None  # padding repeats an id, with -inf

    def reorder_incremental_state(self, incremental_state: dict, new_order: Tensor) -> None:
        rows, sentences = new_order.cpu().numpy(), incremental_state["sentences"]
        if np.array_equal(sentences[rows], sentences):  # every row keeps its source sentence
            incremental_state["decoder"].reorder_rows(new_order)
        else:
            incremental_state["decoder"].select_sentences(rows)
            incremental_state["sentences"] = sentences[rows]


def _set_default_sizes(architecture: Architecture, args: object) -> None:
    """Set each size that `args` lacks to the default of `architecture`."""
    if not isinstance(args, Namespace):  # fairseq calls this once more, on the finished configuration
        return
    defaults = {
        "encoder_layers": architecture.encoder_layers,
        "decoder_layers": architecture.decoder_layers,
        "width": architecture.embed_dim,
        "feed_forward_width": architecture.ffn_dim,
        "heads": architecture.num_heads,
    }
    explicit_args = {name: value for name, value in vars(args).items() if value is not None}
    vars(args).update(defaults | explicit_args)
    args.attention_width = explicit_args.get("attention_width", args.width * architecture.attention_expansion)


for name, architecture in ARCHITECTURES.items():
    register_model_architecture("mmnmt", name)(partial(_set_default_sizes, architecture))
