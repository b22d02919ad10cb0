import copy

import numpy as np
import pytest
import torch

from mmnmt.embedding import losses
from mmnmt.embedding.encoder import EncoderInputs
from mmnmt.embedding.settings import Settings
from mmnmt.embedding.specialize import EncoderTrainer


def build_trainer(**overrides):
    """Return a trainer and its linear encoder, for 16 labeled points and 16 shifted points of another language."""
    torch.manual_seed(0)
    points, encoder = torch.randn(32, 6), torch.nn.Linear(6, 6)
    points[16:, 0] += 3
    inputs = EncoderInputs(np.ones(32, int), lambda indices, training: encoder(points[indices]), torch.device("cpu"))
    settings = Settings(learning_rate=0.02, self_training_weight=0, **overrides)
    return EncoderTrainer(inputs, list(encoder.parameters()), np.arange(16) % 2, np.arange(32) // 16, settings), encoder


def has_equal_parameters(module, reference):
    return all(map(torch.equal, module.parameters(), reference.parameters()))


def test_discriminator_update_does_not_change_encoder():
    trainer, encoder = build_trainer()
    classifier, discriminator = trainer.classifier, trainer.discriminator
    before = copy.deepcopy([encoder, classifier, discriminator.network])
    batch = *classifier(trainer.inputs.encode(np.arange(32), True)).split(16), torch.zeros(16, dtype=torch.long)
    for _ in range(3):
        discriminator.update_weights(*batch)
    assert has_equal_parameters(encoder, before[0]) and has_equal_parameters(classifier, before[1])
    assert all(parameter.grad is None for parameter in [*encoder.parameters(), *classifier.parameters()])
    assert not has_equal_parameters(discriminator.network, before[2]) and discriminator.compute_loss(*batch) < 0
    max_weight = max(parameter.abs().max() for parameter in discriminator.network.parameters())
    assert max_weight == pytest.approx(losses.DISCRIMINATOR_WEIGHT_CLIP)


def test_encoder_update_does_not_change_discriminator(monkeypatch):
    trainer, encoder = build_trainer(adversarial_weight=1)
    monkeypatch.setattr(trainer.discriminator, "update_weights", lambda *batch: None)
    network = trainer.discriminator.network
    before = copy.deepcopy([encoder, network])
    trainer.train_step(trainer.labeled_indices, trainer.unlabeled_indices)
    assert not has_equal_parameters(encoder, before[0]) and has_equal_parameters(network, before[1])
    assert all(parameter.grad is None for parameter in network.parameters())


def test_adversarial_loss_reduces_distance_between_language_means(monkeypatch):
    monkeypatch.setattr(losses, "DISCRIMINATOR_HIDDEN_DIM", 64)  # faster, but it needs a much larger loss weight

    def measure_distance(weight):
        trainer, _ = build_trainer(adversarial_weight=weight, epochs=500)
        features = trainer.train_encoder().project_features(trainer.inputs.encode_in_batches().numpy())
        return np.linalg.norm(features[:16].mean(0) - features[16:].mean(0))

    assert measure_distance(300) < measure_distance(0) / 2
