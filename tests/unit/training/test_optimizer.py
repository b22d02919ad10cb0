import pytest
import torch

from mmnmt.training.optimizer import MuonAdamW, orthogonalize_matrices


def compute_parameter_deltas(build_optimizer, shapes):
    torch.manual_seed(0)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    initial_values, optimizer = [parameter.detach().clone() for parameter in parameters], build_optimizer(parameters)
    for _ in range(4):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return [parameter.detach() - before for parameter, before in zip(parameters, initial_values, strict=True)]


def test_adamw_matches_torch():
    settings, shapes = {"betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}, [(5,), (3, 4), (2, 3, 4)]
    actual_deltas = compute_parameter_deltas(
        lambda parameters: MuonAdamW(parameters, 0.05, lr_scale=2.0, **settings), shapes
    )
    torch.testing.assert_close(
        actual_deltas, compute_parameter_deltas(lambda p: torch.optim.AdamW(p, 0.1, **settings), shapes)
    )


def test_muon_matches_torch_within_bf16_rounding():
    shapes = [(16, 64), (64, 16), (16, 64), (24, 32)]
    actual_deltas = compute_parameter_deltas(
        lambda parameters: MuonAdamW(parameters, 0.1, muon=True, weight_decay=0.1), shapes
    )
    expected_deltas = compute_parameter_deltas(
        lambda p: torch.optim.Muon(p, 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), shapes
    )
    for actual, expected in zip(actual_deltas, expected_deltas, strict=True):
        assert (actual - expected).norm() < 0.04 * expected.norm()


@pytest.mark.parametrize("rank", [0, 1, 4, 64])
def test_orthogonalize_matrices_bounds_singular_values_at_low_rank(rank):
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(
        orthogonalize_matrices(torch.randn(3, 64, rank) @ torch.randn(3, rank, 256) * 1e-4)
    )
    assert singular_values.max() < 1.25
    assert (singular_values > 0.5).sum() >= 3 * min(rank, 50)
    assert (singular_values > 0.5).sum() <= 3 * rank


def test_orthogonalize_matrices_in_bf16_is_close_to_fp32():
    matrices = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
    bf16_result, fp32_result = orthogonalize_matrices(matrices, bf16=True), orthogonalize_matrices(matrices)
    assert (bf16_result.dtype, fp32_result.dtype) == (torch.bfloat16, torch.float32)
    assert (bf16_result - fp32_result).norm() < 0.05 * fp32_result.norm()


@pytest.mark.parametrize("muon", [False, True])
def test_learning_rate_as_a_tensor_gives_the_same_steps(monkeypatch, muon):
    def train_weight():
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(8, 16))
        optimizer = MuonAdamW([weight], 0.1, muon=muon, weight_decay=0.1, lr_scale=2.0)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weight.detach()

    expected = train_weight()
    monkeypatch.setattr("mmnmt.nn.hardware.supports_kernels", lambda device: True)
    torch.testing.assert_close(train_weight(), expected)
