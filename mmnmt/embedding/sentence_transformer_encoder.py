"""Encoders backed by sentence-transformers: a generic one, and a faster one for the BERT architecture."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from mmnmt.data.batching import batch_consecutive
from mmnmt.data.examples import RaggedTokens, concatenate_ranges
from mmnmt.embedding.encoder import MAX_BATCH_TOKENS, EncoderInputs, truncate_layers, unfreeze_top_layers
from mmnmt.embedding.specialized_model import Head
from mmnmt.errors import UserError
from mmnmt.nn.dropout import Dropout
from mmnmt.nn.packing import PackedLayout, copy_to_device
from mmnmt.nn.tiled_attention import TiledAttention

HEAD_MODULE_PREFIX = "specialized_"  # of the modules that `SentenceTransformerEncoder.save` appends
BERT_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")
DROPOUT = TOKEN_DROPOUT = 0.1
TOKENIZER_BATCH_SIZE = 1024


def load_sentence_transformer(name: str, device: torch.device) -> "SentenceTransformerEncoder":
    """Load the model directory or Hugging Face model ID `name` in float32, frozen and without a specialized head.

    Returns a `BertEncoder` if the architecture allows it. Remote code is never executed.
    """
    try:
        from sentence_transformers import SentenceTransformer
        from transformers.utils.logging import disable_progress_bar
    except ImportError:
        raise UserError(
            f"{name} is not an mmnmt model, and other models require an extra: pip install 'mmnmt[embedding]'"
        ) from None
    disable_progress_bar()
    try:
        model = SentenceTransformer(name, device=str(device), trust_remote_code=False)
    except Exception as error:  # the Hub client and each file format library raise their own exception types
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"cannot load {name} ({cause}); pass a model directory or a Hugging Face model ID") from None
    for module_name, _ in list(model.named_children()):
        if module_name.startswith(HEAD_MODULE_PREFIX):
            delattr(model, module_name)
    model.float().eval().requires_grad_(False)
    return BertEncoder(model) if _is_bert_architecture(model) else SentenceTransformerEncoder(model)


def _is_bert_architecture(model: Any) -> bool:
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    return (
        [type(module) for module in model][:2] == [Transformer, Pooling]
        and model[0].config.model_type in BERT_MODEL_TYPES
        and getattr(model[0].config, "position_embedding_type", "absolute") == "absolute"
        and not model[0].config.is_decoder
        and not model.prompts.get(model.default_prompt_name)
    )


class SentenceTransformerEncoder:
    """Implements `Encoder` for any sentence-transformers model, with that library's forward pass."""

    learning_rate = 1e-4
    target_language: str | None = None

    def __init__(self, model: Any) -> None:
        self.model, self.max_length = model, model.max_seq_length or float("inf")
        self.prompt = model.prompts.get(model.default_prompt_name)

    def count_tokens(self, line: str) -> int:
        return self.model.preprocess([line], prompt=self.prompt)["input_ids"].numel()

    def prepare_inputs(self, lines: Sequence[str]) -> EncoderInputs:
        """Tokenization is deferred to each batch, so the lengths are estimated from byte counts."""
        from sentence_transformers.util import batch_to_device

        def encode(indices: np.ndarray, training: bool) -> Tensor:
            features = self.model.preprocess([lines[index] for index in indices], prompt=self.prompt)
            pooled = self.model.train(training)(batch_to_device(features, self.model.device))["sentence_embedding"]
            return pooled[:, : self.model.truncate_dim]

        return EncoderInputs(np.array([len(line.encode()) // 4 + 2 for line in lines]), encode, self.model.device)

    def unfreeze_layers(self, layers: int | None, tuned_layers: int) -> list[nn.Parameter]:
        """The `nn.ModuleList` with the most parameters is taken to be the layer stack."""
        if layers:
            raise UserError(f"--layers {layers} requires a BERT, RoBERTa or mmnmt encoder; omit --layers")
        self.model.truncate_dim = None
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        parameter_counts = [sum(parameter.numel() for parameter in stack.parameters()) for stack in stacks]
        return unfreeze_top_layers(stacks[np.argmax(parameter_counts)], tuned_layers) if stacks else []

    def save(self, directory: Path, head: Head) -> None:
        """Append `head` as `Dense` and `Normalize` modules, so that the library alone gives the same embeddings."""
        from sentence_transformers.base.modules import Dense, Normalize

        def build_dense(weight: np.ndarray, bias: np.ndarray, activation: nn.Module, **options: Any) -> Any:
            options |= {"init_weight": torch.tensor(weight), "init_bias": torch.tensor(bias)}
            return Dense(weight.shape[1], weight.shape[0], activation_function=activation, **options)

        projection = build_dense(head.projection_weight, head.projection_bias, nn.Identity())
        modules = [projection, Normalize()] if head.normalize_features else [projection]
        if head.whitening_matrix is not None:
            # softmax(W x + b) + R x: the softmax fills the first `intent_count` outputs, and the residual the others.
            intent_count, dim = head.classifier_weight.shape
            weight = np.pad(head.classifier_weight, [(0, dim), (0, 0)])
            bias = np.pad(head.classifier_bias, (0, dim), constant_values=-1e4)
            modules.append(build_dense(weight, bias, nn.Softmax(), use_residual=True))
            modules[-1].residual.weight.data = torch.tensor(np.pad(head.whitening_matrix, [(intent_count, 0), (0, 0)]))
        for index, module in enumerate([*modules, Normalize()]):
            self.model.add_module(f"{HEAD_MODULE_PREFIX}{index}", module)
        self.model.save(str(directory), create_model_card=False)
        for path in directory.rglob("*.safetensors"):  # safetensors ignores the umask
            path.chmod((directory / "modules.json").stat().st_mode)


class BertEncoder(SentenceTransformerEncoder):
    """A faster forward pass for the BERT architecture, which most multilingual sentence encoders have.

    It applies the library's weights to packed sequences without padding, and runs the frozen layers only once.
    """

    learning_rate = 5e-4

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.config, self.device = model[0].config, model.device
        self.embeddings, self.layers = model[0].auto_model.embeddings, model[0].auto_model.encoder.layer
        self.position_offset = 0 if self.config.model_type == "bert" else self.config.pad_token_id + 1
        self.dropout = Dropout(DROPOUT)
        self.frozen_layer_count = 0  # the output of these layers is cached with the inputs

    def unfreeze_layers(self, layers: int | None, tuned_layers: int) -> list[nn.Parameter]:
        """By default the top third of the layers is removed: the lower ones separate intents better, and run faster."""
        from sentence_transformers.sentence_transformer.modules import Pooling

        layers = layers or len(self.layers) - len(self.layers) // 3
        if layers != len(self.layers):
            truncate_layers(self.layers, layers)
            self.config.num_hidden_layers = layers
            del self.model[1:]  # the pooling and dense modules were trained on the output of the last layer
            self.model.append(Pooling(self.config.hidden_size, "mean"))
        self.model.truncate_dim = None
        self.frozen_layer_count = max(0, layers - tuned_layers)
        return unfreeze_top_layers(self.layers, tuned_layers)

    def prepare_inputs(self, lines: Sequence[str]) -> EncoderInputs:
        sentences = self._tokenize_lines(lines)
        starts, frozen_layer_count = sentences.starts, self.frozen_layer_count
        cached_states = self._run_frozen_layers(sentences) if frozen_layer_count else None

        def encode(indices: np.ndarray, training: bool) -> Tensor:
            lengths = sentences.lengths[indices]
            token_indices = concatenate_ranges(starts[indices], lengths)
            if training:
                token_indices, lengths = _drop_tokens(token_indices, lengths)
            layout = _build_packed_layout(lengths)
            if cached_states is None:
                positions = token_indices - np.repeat(starts[indices], lengths)
                hidden_states = self._embed_tokens(sentences.ids[token_indices], positions, layout)
            else:
                hidden_states = cached_states[layout.scatter_to_layout(token_indices, 0)].to(self.device, torch.float32)
            hidden_states = self.dropout.train(training)(hidden_states)
            return self._pool_states(self._run_layers(self.layers[frozen_layer_count:], hidden_states, layout), layout)

        return EncoderInputs(sentences.lengths, encode, self.device)

    def _tokenize_lines(self, lines: Sequence[str]) -> RaggedTokens:
        token_ids, lengths = [], []
        for start in range(0, len(lines), TOKENIZER_BATCH_SIZE):
            features = self.model.preprocess(list(lines[start : start + TOKENIZER_BATCH_SIZE]))
            token_ids.append(features["input_ids"][features["attention_mask"].bool()].numpy())
            lengths.append(features["attention_mask"].sum(1).numpy())
        return RaggedTokens(np.concatenate(token_ids), np.concatenate(lengths))

    @torch.no_grad()
    def _run_frozen_layers(self, sentences: RaggedTokens) -> Tensor:
        """Return the hidden states [tokens, dim] on the CPU. They are a layer norm's output, so they fit float16."""
        self.dropout.eval()
        cached_states = torch.empty(len(sentences.ids), self.config.hidden_size, dtype=torch.float16)
        starts, layers = sentences.starts, self.layers[: self.frozen_layer_count]
        batches = batch_consecutive(sentences.lengths, MAX_BATCH_TOKENS[self.device.type])
        for batch in tqdm(batches, "frozen layers", disable=None, leave=False):
            layout = _build_packed_layout(sentences.lengths[batch])
            token_range = slice(starts[batch[0]], starts[batch[0]] + len(layout.token_indices))
            hidden_states = self._embed_tokens(sentences.ids[token_range], layout.offsets, layout)
            cached_states[token_range] = self._run_layers(layers, hidden_states, layout)[layout.token_indices, 0].half()
        return cached_states

    def _embed_tokens(self, token_ids: np.ndarray, positions: np.ndarray, layout: PackedLayout) -> Tensor:
        input_ids = layout.scatter_to_layout(token_ids, 0)
        position_ids = layout.scatter_to_layout(positions + self.position_offset, 0)
        inputs = {"input_ids": input_ids, "position_ids": position_ids, "token_type_ids": np.zeros_like(input_ids)}
        return self.embeddings(**{name: copy_to_device(array, self.device) for name, array in inputs.items()})

    def _run_layers(self, layers: Any, hidden_states: Tensor, layout: PackedLayout) -> Tensor:
        """Apply the transformers `BertLayer` modules in `layers` to `hidden_states` [packed tokens, 1, dim]."""
        attend = TiledAttention(layout, layout, False, self.config.num_attention_heads, lambda: 0, self.device)
        for layer in layers:
            attention, output = layer.attention.self, layer.attention.output
            query = attention.query(hidden_states)
            context = attend(query, torch.cat([attention.key(hidden_states), attention.value(hidden_states)], -1))
            hidden_states = output.LayerNorm(hidden_states + self.dropout(output.dense(context)))
            ffn_output = layer.output.dense(layer.intermediate(hidden_states))
            hidden_states = layer.output.LayerNorm(hidden_states + self.dropout(ffn_output))
        return hidden_states

    def _pool_states(self, hidden_states: Tensor, layout: PackedLayout) -> Tensor:
        """Pad `hidden_states`, apply the model's pooling and dense modules, and return [sentences, dim]."""
        token_indices, token_mask = layout.get_padded_indices(self.device)
        padded_states = nn.functional.embedding(token_indices, hidden_states[:, 0])
        features = {"token_embeddings": padded_states, "attention_mask": token_mask.long()}
        for module in list(self.model)[1:]:
            features = module(features)
        return features["sentence_embedding"][:, : self.model.truncate_dim]


def _build_packed_layout(lengths: np.ndarray) -> PackedLayout:
    return PackedLayout(lengths, np.zeros_like(lengths), block_size=1)


def _drop_tokens(token_indices: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and sentence lengths after token dropout, which regularizes and also saves computation.

    The first and last token of each sentence are special tokens and are always kept.
    """
    ends = np.cumsum(lengths)
    keep_mask = torch.rand(len(token_indices)).numpy() >= TOKEN_DROPOUT
    keep_mask[ends - 1] = keep_mask[ends - lengths] = True
    return token_indices[keep_mask], np.add.reduceat(keep_mask.astype(np.int64), ends - lengths)
