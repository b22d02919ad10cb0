import math

import numpy as np
import pytest
import torch

from mmnmt.embedding.losses import IntentClassifier, LanguageDiscriminator, compute_pseudo_labels

POOLED, TARGETS = torch.tensor([[3.0, 4.0], [0.0, -2.0]]), torch.eye(2)


def build_classifier(norm):
    model = IntentClassifier(2, 2, norm).requires_grad_(False)
    model.projection.weight[:], model.projection.bias[:] = torch.eye(2), 0
    model.output_layer.weight[:], model.output_layer.bias[:] = 0.1 * torch.eye(2), torch.tensor([0, 0.5])
    model.centers[:] = torch.tensor([[2.0, 0], [0, -3.0]])
    return model


@pytest.mark.parametrize(("norm", "margins"), [(10, [0.6 - 1.3, -0.5]), (0, [0.3 - 0.9, 0.3])])
def test_cross_entropy_matches_closed_form(norm, margins):
    model = build_classifier(norm)  # with norm=10, the features are (6, 8) and (0, -10)
    expected = np.mean([math.log(1 + math.exp(-margin)) for margin in margins])
    assert model.compute_cross_entropy(model(POOLED), TARGETS).item() == pytest.approx(expected)


@pytest.mark.parametrize(("norm", "squared_distances"), [(10, [4**2 + 8**2, 0]), (0, [1 + 4**2, 1])])
def test_center_loss_matches_closed_form(norm, squared_distances):
    model = build_classifier(norm)
    assert model.compute_center_loss(model(POOLED), TARGETS).item() == pytest.approx(np.mean(squared_distances) / 2)


@pytest.mark.parametrize("norm", [10, 0])
def test_exported_head_matches_classifier_probabilities(norm):
    model = build_classifier(norm)
    head, expected = model.export_head(), model.output_layer(model(POOLED)).softmax(1).numpy()
    assert head.compute_probabilities(head.project_features(POOLED.numpy())) == pytest.approx(expected)


def test_discriminator_loss_matches_closed_form():
    discriminator = LanguageDiscriminator(2, 2, torch.device("cpu"))
    discriminator.network = torch.nn.Identity()  # feature i is the score for language i
    labeled, unlabeled = torch.tensor([[1.0, 10], [3, 30]]), torch.tensor([[7.0, 99], [99, 5], [8, 99]])
    loss = discriminator.compute_loss(labeled, unlabeled, torch.tensor([0, 1, 0]))
    assert loss.item() == pytest.approx(((7 - 2) + (5 - 20) + (8 - 2)) / 3)


def test_pseudo_labels_follow_neighbors_despite_language_offset():
    label_ids = torch.arange(48) % 2
    features, language_ids = torch.eye(3)[label_ids], torch.arange(48) // 24
    features[24:] += torch.tensor([5.0, 0, 5])
    labels = torch.eye(2)[label_ids[:24]]
    predictions = labels * 0.8 + 0.1
    predictions[0] = torch.tensor([0.4, 0.6])
    pseudo_labels = compute_pseudo_labels(features, language_ids, labels, predictions)
    assert pseudo_labels.argmax(1).tolist() == label_ids[24:].tolist()


def test_distribution_alignment_does_not_impose_absent_intent():
    label_ids = torch.cat([torch.arange(24) % 2, torch.zeros(24, dtype=torch.long)])
    targets = torch.eye(2)[label_ids]
    pseudo_labels = compute_pseudo_labels(targets, torch.arange(48) // 24, targets[:24], targets[24:] * 0.96 + 0.02)
    assert pseudo_labels[:, 0].min() > 0.9
