import pytest
import torch
from torch.nn import functional

from mmnmt.nn import output
from tests.support.models import build_random_transformer


def compute_reference_loss(model, batch, smoothing):
    """Return the sum of torch's cross-entropy of each token over the shortlist of its target language."""
    states, total = model.decode_batch(batch), 0
    languages = batch.target.languages[:, None].expand_as(batch.labels)
    is_token = batch.labels >= 0
    for state, label, language in zip(states[is_token], batch.labels[is_token], languages[is_token], strict=True):
        ids = model.output_layer.get_token_ids(int(language)).long()
        index = (ids == label).nonzero()[0, 0]
        total = total + functional.cross_entropy(model.embedding.weight[ids] @ state, index, label_smoothing=smoothing)
    return total


@pytest.mark.parametrize("restricted", [True, False])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("chunk_tokens", [8, 512])
def test_fused_loss_and_gradients_match_reference(examples, monkeypatch, restricted, smoothing, chunk_tokens):
    monkeypatch.setattr(output, "MIN_CHUNK_TOKENS", chunk_tokens)
    monkeypatch.setattr(output, "CPU_CHUNK_LOGITS", 1)
    model = build_random_transformer(restricted_output=restricted).double().requires_grad_()
    batch, parameters = model.pack_examples(examples), list(model.parameters())
    (fused_loss, nll), reference_loss = model(batch, smoothing), compute_reference_loss(model, batch, smoothing)
    torch.testing.assert_close(fused_loss, reference_loss)
    torch.testing.assert_close(nll.sum(), compute_reference_loss(model, batch, 0.0))
    torch.testing.assert_close(
        torch.autograd.grad(3 * fused_loss, parameters), torch.autograd.grad(3 * reference_loss, parameters)
    )


def test_bf16_autocast_gives_fp32_gradients_close_to_fp32_reference(examples):
    model = build_random_transformer().requires_grad_()
    fp32_loss = model(model.pack_examples(examples), 0.1)[0]
    with torch.autocast("cpu", torch.bfloat16):
        bf16_loss = model(model.pack_examples(examples), 0.1)[0]
    assert bf16_loss != fp32_loss
    assert bf16_loss.item() == pytest.approx(fp32_loss.item(), rel=0.02)
    expected, actual = (torch.autograd.grad(loss, model.embedding.weight)[0] for loss in (fp32_loss, bf16_loss))
    assert actual.dtype == torch.float32
    assert functional.cosine_similarity(expected.flatten(), actual.flatten(), 0) > 0.95
