"""Converts the multilingual Transformer to a standard CTranslate2 model for one target language."""

from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import TransformerDecoderSpec, TransformerEncoderSpec, TransformerSpec

from mmnmt.checkpoint.stored import StoredModel
from mmnmt.checkpoint.weights import load_transformer
from mmnmt.inference.ctranslate2_spec import QuantizedMatrix, fill_layer_norm, fill_weight, quantize_int8
from mmnmt.nn.config import MAX_POSITIONS, NORM_EPSILON, compute_sinusoids
from mmnmt.vocab.vocabulary import EOS, UNK

MASKED_LOGIT = -1e4  # has probability 0 after the softmax, and is finite in float16
MATRIX_NAMES = {
    "self_attention": ("query_key_value", "output"),
    "cross_attention": ("query", "key_value", "output"),
    "feed_forward": ("expand", "contract"),
}


class Converter:
    """Converts `model` for any index of target languages. With `int8`, it quantizes the weight matrices."""

    def __init__(self, model: StoredModel, int8: bool) -> None:
        self.model, self.int8 = model, int8
        self.transformer = load_transformer(model)
        self._positions = compute_sinusoids(MAX_POSITIONS, model.config.embed_dim)
        self._weights: dict[str, np.ndarray] = {}
        self._quantized: dict[str, tuple[np.ndarray, QuantizedMatrix]] = {}

    def write_model(self, language: str, directory: Path) -> None:
        """Write the model for the target `language` to `directory`. It adds the language tag and EOS to its input."""
        config, vocabulary = self.model.config, self.model.vocabulary
        weights = self.transformer.fold_language(vocabulary.languages.index(language))
        self._weights = {name: weight.detach().numpy() for name, weight in weights.items()}
        head_dim = config.attention_dim // config.num_heads
        spec = TransformerSpec(
            TransformerEncoderSpec(config.encoder_layers, config.num_heads, head_dim=head_dim),
            TransformerDecoderSpec(config.decoder_layers, config.num_heads, head_dim=head_dim),
        )
        self._fill_stack(spec.encoder, "encoder")
        self._fill_stack(spec.decoder, "decoder")
        self._fill_embeddings(spec, language)
        spec.config.bos_token = vocabulary.pieces[vocabulary.get_tag_id(language)]
        spec.config.add_source_bos = spec.config.add_source_eos = True
        spec.config.decoder_start_token = vocabulary.pieces[EOS]
        spec.config.layer_norm_epsilon = NORM_EPSILON
        spec.validate()
        spec.optimize()  # deduplicates identical tensors
        spec.save(str(directory))

    def _fill_stack(self, spec: Any, side: str) -> None:
        spec.position_encodings.encodings = self._positions
        self._fill_norm(spec.layer_norm, f"{side}_norm")
        for index, layer in enumerate(spec.layer):
            blocks = {"self_attention": layer.self_attention, "feed_forward": layer.ffn}
            if side == "decoder":
                blocks["cross_attention"] = layer.attention
            for block_name, block in blocks.items():
                self._fill_norm(block.layer_norm, f"{side}.{index}.{block_name}.norm")
                linears = (block.linear_0, block.linear_1) if block_name == "feed_forward" else block.linear
                for linear, name in zip(linears, MATRIX_NAMES[block_name], strict=True):
                    self._fill_matrix(linear, f"{side}.{index}.{block_name}.{name}.weight")

    def _fill_embeddings(self, spec: TransformerSpec, language: str) -> None:
        vocabulary, pieces = self.model.vocabulary, self.model.vocabulary.pieces
        allowed_ids = self.transformer.output_layer.get_token_ids(vocabulary.languages.index(language)).numpy()
        rows = None
        if len(allowed_ids) < len(pieces):
            # CTranslate2 maps unknown pieces to <unk>, which therefore needs a row, with a masked logit.
            # So does each language tag that the search suppresses under a full output layer.
            tags = [] if self.model.config.use_shortlist else list(map(vocabulary.get_tag_id, vocabulary.languages))
            rows = np.union1d(allowed_ids, [UNK, *tags])
            spec.decoder.projection.bias = np.where(np.isin(rows, allowed_ids), 0, MASKED_LOGIT).astype(np.float32)
        self._fill_matrix(spec.encoder.embeddings[0], "embedding.weight")
        self._fill_matrix(spec.decoder.embeddings, "embedding.weight", rows)
        self._fill_matrix(spec.decoder.projection, "embedding.weight", rows)
        spec.register_source_vocabulary(pieces)
        spec.register_target_vocabulary(pieces if rows is None else [pieces[row] for row in rows])

    def _fill_norm(self, spec: Any, name: str) -> None:
        fill_layer_norm(spec, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _fill_matrix(self, spec: Any, name: str, rows: np.ndarray | None = None) -> None:
        fill_weight(spec, self._quantize_matrix(name) if self.int8 else self._weights[name], rows)

    def _quantize_matrix(self, name: str) -> QuantizedMatrix:
        """Return the matrix `name` in int8 with per-row scales. Matrices that all targets share are quantized once."""
        matrix = self._weights[name]
        if name not in self._quantized or not np.may_share_memory(matrix, self._quantized[name][0]):
            self._quantized[name] = matrix, quantize_int8(matrix)
        return self._quantized[name][1]
