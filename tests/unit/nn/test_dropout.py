import pytest
import torch

from mmnmt.nn.dropout import Dropout


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_preserves_mean_and_follows_torch_seed(rate):
    dropout, ones = Dropout(rate), torch.ones(333, 301)
    torch.manual_seed(1)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(rate**2, abs=0.005)
    torch.manual_seed(1)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones), ones)


def test_dropout_backward_uses_forward_mask():
    ones = torch.ones(50, 20, requires_grad=True)
    dropped = Dropout(0.3)(ones)
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), ones)[0], dropped)
