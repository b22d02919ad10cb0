"""Quantizes weights to int8 and writes them into CTranslate2 layer specs."""

from typing import Any, NamedTuple

import numpy as np

# Not 127: a CPU without VNNI accumulates pairs of products in int16, which two adjacent large weights saturate. The
# saturation error is several times the quantization error of this smaller range.
MAX_INT8_WEIGHT = 90


class QuantizedMatrix(NamedTuple):
    """CTranslate2's int8 format. The matrix is approximately `values / scales[:, None]`."""

    values: np.ndarray  # int8, [rows, columns]
    scales: np.ndarray  # [rows]


def quantize_int8(matrix: np.ndarray, max_value: int = MAX_INT8_WEIGHT) -> QuantizedMatrix:
    """Scale each row of `matrix` so that its largest magnitude is `max_value`, and round it to int8."""
    scales = max_value / np.maximum(np.abs(matrix).max(1), 1e-20)
    return QuantizedMatrix(np.rint(matrix * scales[:, None]).astype(np.int8), scales)


def fill_weight(spec: Any, matrix: np.ndarray | QuantizedMatrix, rows: np.ndarray | None = None) -> None:
    """Set the weight of a linear or embedding `spec` to `matrix`, or to the given `rows` of it."""
    selection = slice(None) if rows is None else rows
    if isinstance(matrix, QuantizedMatrix):
        spec.weight, spec.weight_scale = matrix.values[selection], matrix.scales[selection]
    else:
        spec.weight = matrix[selection]


def fill_layer_norm(spec: Any, weight: np.ndarray, bias: np.ndarray) -> None:
    spec.gamma, spec.beta = weight, bias
