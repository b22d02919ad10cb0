import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from mmnmt.nn.packing import PackedLayout
from mmnmt.nn.tiled_attention import TiledAttention

HEADS, WIDTH = 2, 16


def compute_reference_attention(queries, keys_values, layouts, causal):
    context = torch.zeros_like(queries).flatten(0, 1)
    spans = [
        [slice(start, start + length) for start, length in zip(layout.starts, layout.lengths, strict=True)]
        for layout in layouts
    ]
    for query_span, key_span in zip(*spans, strict=True):
        parts = queries.flatten(0, 1)[query_span], *keys_values.flatten(0, 1)[key_span].chunk(2, -1)
        heads = [part.unflatten(-1, (HEADS, -1)).transpose(0, 1) for part in parts]
        context[query_span] = scaled_dot_product_attention(*heads, is_causal=causal).transpose(0, 1).flatten(1)
    return context.view(queries.shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("causal", [False, True])
def test_tiled_attention_matches_per_sentence_values_and_gradients(dtype, tolerance, causal):
    rng = np.random.default_rng(0)
    lengths = [rng.permutation([*rng.integers(1, 20, 60), 1, 31, 32, 33, 64, 65, 200]) for _ in range(2)]
    layouts = [PackedLayout(item, np.arange(67) // 20, 8) for item in (lengths[0], lengths[not causal])]
    torch.manual_seed(0)
    inputs = [
        torch.randn(*layout.shape, parts * WIDTH).to(dtype).requires_grad_()
        for layout, parts in zip(layouts, (1, 2), strict=True)
    ]
    fp64_inputs = [item.detach().double().requires_grad_() for item in inputs]
    actual = TiledAttention(*layouts, causal, HEADS, lambda: 0, torch.device("cpu"))(*inputs)
    expected, output_gradient = compute_reference_attention(*fp64_inputs, layouts, causal), torch.randn_like(actual)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, output_gradient)],
        [expected, *torch.autograd.grad(expected, fp64_inputs, output_gradient.double())],
        atol=tolerance,
        rtol=tolerance,
        check_dtype=False,
    )
