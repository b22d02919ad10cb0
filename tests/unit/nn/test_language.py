import torch
from torch.nn import functional

from tests.support.models import build_random_transformer


def test_language_layer_norm_matches_torch_values_and_gradients():
    norm = build_random_transformer().double().requires_grad_().encoder_norm
    states, languages = (
        (3 * torch.randn(4, 8, 32, dtype=torch.float64) + 1).requires_grad_(),
        torch.tensor([2, 0, 0, 1]),
    )
    rows = zip(states, *norm.get_affine(languages), strict=True)
    expected = torch.stack([functional.layer_norm(row, [32], weight, bias) for row, weight, bias in rows])
    actual, output_gradient, inputs = (
        norm(states, None, languages)[1],
        torch.randn_like(states),
        [states, *norm.parameters()],
    )
    torch.testing.assert_close(
        *([output, *torch.autograd.grad(output, inputs, output_gradient)] for output in (actual, expected))
    )
