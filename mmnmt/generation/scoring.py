"""Forced scoring of given translations."""

import numpy as np
import torch

from mmnmt.data.examples import Examples
from mmnmt.nn.transformer import Transformer


@torch.no_grad()
def compute_log_probs(model: Transformer, examples: Examples) -> list[np.ndarray]:
    """Return for each of `examples` the natural logarithm of each target token's probability, including EOS."""
    batch = model.pack_examples(examples)
    layout = batch.target.layout
    token_nll = model(batch)[1].float().cpu().numpy()[layout.token_indices]
    return np.split(-token_nll, np.cumsum(layout.lengths)[:-1])
