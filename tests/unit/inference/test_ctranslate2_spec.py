from types import SimpleNamespace

import numpy as np
import pytest

from mmnmt.inference.ctranslate2_spec import fill_weight, quantize_int8

MATRIX = np.array([[0.5, -1.0], [0.0, 0.0], [3.0, 1.0]], np.float32)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [[45, -90], [0, 0], [90, 30]]), ({"max_value": 127}, [[64, -127], [0, 0], [127, 42]])],
)
def test_quantize_int8_scales_each_row(options, expected):
    values, scales = quantize_int8(MATRIX, **options)
    assert values.dtype == np.int8 and values.tolist() == expected
    assert values / scales[:, None] == pytest.approx(MATRIX, abs=0.01)


def test_fill_weight_selects_rows_with_their_scales():
    spec = SimpleNamespace()
    fill_weight(spec, quantize_int8(MATRIX), np.array([2, 0]))
    assert spec.weight / spec.weight_scale[:, None] == pytest.approx(MATRIX[[2, 0]])
