import pytest
import torch

from mmnmt.nn import parameters


@pytest.fixture(autouse=True)
def pool_small_tables(monkeypatch):
    monkeypatch.setattr(parameters, "MIN_POOLED_ELEMENTS", 0)


def test_allocate_gradient_reuses_buffer_only_after_last_view_is_freed():
    table = torch.ones(5, 3)
    first = parameters.allocate_gradient(table).add_(1)
    address, view = first.data_ptr(), first[2:]
    del first
    second = parameters.allocate_gradient(table)
    assert second.data_ptr() != address and view.eq(1).all()
    del view
    third = parameters.allocate_gradient(table)
    assert third.data_ptr() == address and not third.any()


def test_lookup_embedding_accumulates_gradients_over_repeated_ids_and_backward_passes():
    actual, expected = (torch.zeros(5, 3, requires_grad=True) for _ in range(2))
    for ids in (torch.tensor([[1, 1], [4, 0]]), torch.tensor([[2, 1], [1, 1]])):
        weights = torch.randn(2, 2, 3)
        (parameters.lookup_embedding(actual, ids) * weights).sum().backward()
        (expected[ids] * weights).sum().backward()
    torch.testing.assert_close(actual.grad, expected.grad)
