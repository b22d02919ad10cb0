"""Converts a `BertEncoder` to an int8 CTranslate2 model, caches it and runs it.

Only the conversion imports torch (`ctranslate2.specs` does too), so a cached model runs without it.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ctranslate2
import numpy as np
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load_file, save_file

from mmnmt.cpu import count_available_cores
from mmnmt.data.batching import batch_equal_lengths
from mmnmt.embedding.specialized_model import l2_normalize
from mmnmt.inference.ctranslate2_spec import fill_layer_norm, fill_weight, quantize_int8
from mmnmt.storage.directory_cache import DirectoryCache

if TYPE_CHECKING:
    from mmnmt.embedding.encoder import Encoder
    from mmnmt.embedding.sentence_transformer_encoder import BertEncoder

CONVERSION_VERSION = 1  # part of the cache key; increment it when the output of `convert_encoder` changes
TOKENIZER_FILE, POOLING_FILE, DENSE_FILE = "tokenizer.json", "pooling.json", "dense.safetensors"
MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".txt")  # the files that a conversion depends on
ACTIVATIONS = {"gelu": "GELU", "gelu_new": "GELUTanh", "relu": "RELU"}  # transformers name: CTranslate2 name
MAX_BATCH_TOKENS = 768

MIN_COSINE_SIMILARITY = 0.99  # between the int8 and float32 outputs for each of VALIDATION_LINES
VALIDATION_LINES = [
    "Will it rain in Lisbon tomorrow?",
    "Stell den Wecker bitte auf 6:30 Uhr.",
    "¿Cuánto cuesta enviar un paquete de dos kilos?",
    "Включи что-нибудь спокойное",
    "明日の会議は何時からですか",
    "أريد إلغاء الطلب",
    "OK",
    "The parcel that I ordered three weeks ago has still not come, and nobody answers my letters. " * 3,
]


class Int8UnsupportedError(Exception):
    """The model cannot run in int8. The message gives the reason."""


class Int8Encoder:
    """Runs the model that `convert_encoder` wrote to `directory`."""

    def __init__(self, directory: Path) -> None:
        from tokenizers import Tokenizer

        self.model = ctranslate2.Encoder(
            str(directory), compute_type="int8", inter_threads=count_available_cores(), intra_threads=1
        )
        self.tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        self.pooling_mode, *self.output_modules = json.loads((directory / POOLING_FILE).read_bytes())
        self.dense_weights = load_file(directory / DENSE_FILE)
        assert self.tokenizer.truncation  # `_write_tokenizer` enables it
        self.max_length = self.tokenizer.truncation["max_length"]

    def count_tokens(self, line: str) -> int:
        return len(self.tokenizer.encode(line))

    def encode_lines(self, lines: Sequence[str]) -> np.ndarray:
        """Return the pooled outputs [len(lines), dim]. Batches have no padding, so the rows are independent."""
        token_ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(list(lines))]
        batches = batch_equal_lengths(np.array(list(map(len, token_ids))), MAX_BATCH_TOKENS)

        def encode_batch(batch: np.ndarray) -> np.ndarray:
            states = np.asarray(self.model.forward_batch([token_ids[index] for index in batch]).last_hidden_state)
            return states.mean(1) if self.pooling_mode == "mean" else states[:, 0].copy()

        with ThreadPoolExecutor(self.model.num_encoders) as executor:
            pooled = np.concatenate(list(executor.map(encode_batch, batches)))[np.argsort(np.concatenate(batches))]
        for index, module in enumerate(self.output_modules):  # "Normalize", or the activation of a dense layer
            if module != "Normalize":
                pooled = pooled @ self.dense_weights[f"{index}.weight"].T + self.dense_weights.get(f"{index}.bias", 0)
            pooled = l2_normalize(pooled) if module == "Normalize" else np.tanh(pooled) if module == "Tanh" else pooled
        return pooled


def load_int8_encoder(name: str, load_float32_encoder: Callable[[], "Encoder"]) -> Int8Encoder:
    """Load the model directory or Hugging Face model ID `name` from the cache, converting it on a cache miss.

    `load_float32_encoder` is called only to download or convert the model. Raises `Int8UnsupportedError`.
    """
    if not _find_model_directory(name):
        load_float32_encoder()  # downloads the model
    if not (directory := _find_model_directory(name)):
        raise Int8UnsupportedError("it has no config.json")
    stats = {path: path.stat() for path in sorted(directory.resolve().rglob("*")) if path.suffix in MODEL_FILE_SUFFIXES}
    signatures = [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]
    key = hashlib.sha256(repr((signatures, CONVERSION_VERSION, ctranslate2.__version__)).encode()).hexdigest()
    return DirectoryCache().load_or_build(
        key, lambda entry: convert_encoder(load_float32_encoder(), entry), Int8Encoder
    )


def _find_model_directory(name: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # `name` is not a valid model ID
        config_path = try_to_load_from_cache(name if "/" in name else f"sentence-transformers/{name}", "config.json")
        config_path = config_path or try_to_load_from_cache(name, "config.json")
        return Path(config_path).parent if isinstance(config_path, str) else None
    return None


def convert_encoder(encoder: "Encoder", output_directory: Path) -> None:
    """Write `encoder` in int8 to the existing `output_directory`, and validate it against the float32 outputs.

    Raises `Int8UnsupportedError` if the architecture is unsupported or the quantization error is too large.
    """
    from mmnmt.embedding.sentence_transformer_encoder import BertEncoder

    if not isinstance(encoder, BertEncoder) or encoder.config.hidden_act not in ACTIVATIONS:
        raise Int8UnsupportedError("it is not a standard BERT or RoBERTa model")
    _write_pooling(encoder.model, output_directory)
    _write_tokenizer(encoder.model, output_directory)
    _build_model_spec(encoder).save(str(output_directory))
    expected = l2_normalize(encoder.prepare_inputs(VALIDATION_LINES).encode_in_batches().numpy())
    actual = l2_normalize(Int8Encoder(output_directory).encode_lines(VALIDATION_LINES))
    if not (cosine := (expected * actual).sum(1).min()) >= MIN_COSINE_SIMILARITY:  # also rejects NaN
        raise Int8UnsupportedError(
            f"the cosine similarity of an int8 output to float32 is {cosine:.3f}, below {MIN_COSINE_SIMILARITY}"
        )


def _write_pooling(model: Any, directory: Path) -> None:
    from torch import nn

    pooling, *modules = list(model)[1:]
    module_names = [type(getattr(module, "activation_function", module)).__name__ for module in modules]
    if (
        pooling.pooling_mode not in ("mean", "cls")
        or set(module_names) - {"Normalize", "Tanh", "Identity"}
        or model.truncate_dim
    ):
        raise Int8UnsupportedError("only mean or CLS pooling, Dense and Normalize, without truncate_dim, are supported")
    (directory / POOLING_FILE).write_text(json.dumps([pooling.pooling_mode, *module_names]))
    weights = nn.ModuleList(modules).state_dict()
    save_file({name.replace(".linear", ""): weight.numpy() for name, weight in weights.items()}, directory / DENSE_FILE)


def _write_tokenizer(model: Any, directory: Path) -> None:
    from tokenizers import Tokenizer

    if not hasattr(model.tokenizer, "backend_tokenizer"):
        raise Int8UnsupportedError("it has no fast tokenizer")
    tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_seq_length, direction=model.tokenizer.truncation_side)
    tokenizer.save(str(directory / TOKENIZER_FILE), pretty=False)


def _build_model_spec(encoder: "BertEncoder") -> Any:
    from ctranslate2.specs import Activation, TransformerEncoderModelSpec, TransformerEncoderSpec

    config, embeddings = encoder.config, encoder.embeddings
    spec = TransformerEncoderSpec(
        len(encoder.layers),
        config.num_attention_heads,
        pre_norm=False,
        activation=Activation[ACTIVATIONS[config.hidden_act]],
        layernorm_embedding=True,
    )
    spec.scale_embeddings = False
    # An embedding lookup accumulates no products, so it can use the full int8 range.
    fill_weight(spec.embeddings[0], quantize_int8(embeddings.word_embeddings.weight.numpy(), 127))
    positions = embeddings.position_embeddings.weight[encoder.position_offset :]
    spec.position_encodings.encodings = (positions + embeddings.token_type_embeddings.weight[0]).numpy()
    layer_norms = [(spec.layernorm_embedding, embeddings.LayerNorm)]
    for layer_spec, layer in zip(spec.layer, encoder.layers, strict=True):
        attention = layer.attention.self
        _fill_linear(layer_spec.self_attention.linear[0], attention.query, attention.key, attention.value)
        _fill_linear(layer_spec.self_attention.linear[1], layer.attention.output.dense)
        _fill_linear(layer_spec.ffn.linear_0, layer.intermediate.dense)
        _fill_linear(layer_spec.ffn.linear_1, layer.output.dense)
        layer_norms.append((layer_spec.self_attention.layer_norm, layer.attention.output.LayerNorm))
        layer_norms.append((layer_spec.ffn.layer_norm, layer.output.LayerNorm))
    for norm_spec, norm in layer_norms:
        fill_layer_norm(norm_spec, norm.weight.numpy(), norm.bias.numpy())
    model_spec = TransformerEncoderModelSpec(spec)
    # The inputs are token IDs, so the vocabulary is a placeholder.
    model_spec.register_vocabulary(list(map(str, range(embeddings.word_embeddings.num_embeddings))))
    model_spec.config.unk_token, model_spec.config.layer_norm_epsilon = "0", config.layer_norm_eps
    model_spec.validate()
    return model_spec


def _fill_linear(spec: Any, *linears: Any) -> None:
    """Fuse the `nn.Linear` modules `linears` along their output dimension into the int8 layer `spec`."""
    fill_weight(spec, quantize_int8(np.concatenate([linear.weight.numpy() for linear in linears])))
    spec.bias = np.concatenate([linear.bias.numpy() for linear in linears])
