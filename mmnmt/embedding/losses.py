"""The fine-tuning objectives: intent classification with a center loss, a language discriminator, and pseudo-labels."""

from collections import deque

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmnmt.embedding.specialized_model import Head

DISCRIMINATOR_HIDDEN_DIM = 900
DISCRIMINATOR_WEIGHT_CLIP = 0.01
DISCRIMINATOR_STEPS = 5  # per encoder step
DISCRIMINATOR_LR = 5e-4

KNN_NEIGHBOR_COUNT = 10
KNN_INVERSE_TEMPERATURE = 10.0  # a neighbor's weight is proportional to exp(KNN_INVERSE_TEMPERATURE * cosine)
KNN_BATCH_SIZE = 1024
SHARPENING_TEMPERATURE = 0.5
ALIGNMENT_ITERATIONS = 5
MAX_LOGIT_SHIFT = 2.0  # keeps distribution alignment from imposing an intent that a language's text does not contain


class IntentClassifier(nn.Module):
    """A linear projection to features with L2 norm `norm`, and a linear classifier. A `norm` of 0 is unconstrained."""

    def __init__(self, dim: int, intent_count: int, norm: float) -> None:
        super().__init__()
        self.norm = norm
        self.projection = nn.Linear(dim, dim)
        self.output_layer = nn.Linear(dim, intent_count)
        self.centers = nn.Parameter(torch.zeros(intent_count, dim))

    @torch.no_grad()
    def initialize_from_centroids(self, pooled: Tensor, label_ids: Tensor) -> None:
        """Initialize as the nearest-centroid classifier of `pooled` [sentences, dim] with `label_ids` [sentences].

        The gradients of a random classifier would distort the pretrained representations in the first steps.
        """
        self.projection.weight.copy_(torch.eye(pooled.shape[1]))
        self.projection.bias.copy_(-pooled.mean(0))
        sums = torch.zeros_like(self.centers).index_add(0, label_ids, self(pooled))
        self.output_layer.weight.copy_(functional.normalize(sums))
        self.centers.copy_(self.output_layer.weight if self.norm else sums / label_ids.bincount()[:, None])
        self.output_layer.bias.zero_()

    def forward(self, pooled: Tensor) -> Tensor:
        """Return the features for the encoder outputs `pooled`. Both are [sentences, dim]."""
        return self._constrain_norm(self.projection(pooled))

    def _constrain_norm(self, vectors: Tensor) -> Tensor:
        return self.norm * functional.normalize(vectors) if self.norm else vectors

    def compute_cross_entropy(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy against `targets` [sentences, intents]: one-hot labels or pseudo-labels."""
        return functional.cross_entropy(self.output_layer(features), targets)

    def compute_center_loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return half the mean squared distance to the centers of `targets`, which have the norm of the features."""
        return (features - targets @ self._constrain_norm(self.centers)).square().sum(1).mean() / 2

    def export_head(self) -> Head:
        """Return the weights as a numpy `Head` without a whitening matrix."""

        def to_numpy(weight: Tensor) -> np.ndarray:
            return weight.detach().cpu().numpy()

        return Head(
            projection_weight=to_numpy(self.projection.weight),
            projection_bias=to_numpy(self.projection.bias),
            normalize_features=bool(self.norm),
            classifier_weight=to_numpy(self.output_layer.weight * (self.norm or 1)),
            classifier_bias=to_numpy(self.output_layer.bias),
        )


class LanguageDiscriminator:
    """A Wasserstein critic with weight clipping. Output `i` separates the labeled language from unlabeled language `i`.

    In its methods, `labeled` and `unlabeled` are features [sentences, dim], and `language_ids` [len(unlabeled)] are in
    [0, language_count).
    """

    def __init__(self, dim: int, language_count: int, device: torch.device) -> None:
        self.network = nn.Sequential(
            nn.Linear(dim, DISCRIMINATOR_HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(DISCRIMINATOR_HIDDEN_DIM, DISCRIMINATOR_HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(DISCRIMINATOR_HIDDEN_DIM, language_count),
        )
        self.network.to(device).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.network.parameters(), DISCRIMINATOR_LR, betas=(0.0, 0.99), fused=True)
        self.recent_batches: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=DISCRIMINATOR_STEPS)

    def compute_loss(self, labeled: Tensor, unlabeled: Tensor, language_ids: Tensor) -> Tensor:
        """Return the mean score of `unlabeled` minus that of `labeled`. The encoder is trained to maximize it."""
        scores = self.network(torch.cat([labeled, unlabeled]))
        return (scores[len(labeled) :] - scores[: len(labeled)].mean(0)).gather(1, language_ids[:, None]).mean()

    def update_weights(self, labeled: Tensor, unlabeled: Tensor, language_ids: Tensor) -> None:
        """Take one optimizer step on each of the last DISCRIMINATOR_STEPS batches, which needs no encoder pass."""
        self.recent_batches.append((labeled.detach(), unlabeled.detach(), language_ids))
        self.network.requires_grad_(True)
        for batch in self.recent_batches:
            self.compute_loss(*batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            for parameter in self.network.parameters():
                parameter.data.clamp_(-DISCRIMINATOR_WEIGHT_CLIP, DISCRIMINATOR_WEIGHT_CLIP)
        self.network.requires_grad_(False)


def compute_pseudo_labels(features: Tensor, language_ids: Tensor, labels: Tensor, predictions: Tensor) -> Tensor:
    """Return soft targets [unlabeled, intents] for self-training.

    `features` [labeled + unlabeled, dim] and `language_ids` list the labeled sentences first. The classifier's
    `predictions` [unlabeled, intents] are averaged with a k-nearest-neighbor vote, sharpened, and aligned in each
    language with the class distribution of the one-hot `labels` [labeled, intents].
    """
    features = features.clone()
    for language in language_ids.unique():
        features[language_ids == language] -= features[language_ids == language].mean(0)
    features, probabilities = functional.normalize(features), torch.cat([labels, predictions])
    votes = []
    for queries in features[len(labels) :].split(KNN_BATCH_SIZE):
        cosines, neighbors = (queries @ features.T).topk(min(KNN_NEIGHBOR_COUNT + 1, len(features)))
        weights = (KNN_INVERSE_TEMPERATURE * cosines[:, 1:]).softmax(1)  # column 0 is the query itself
        votes.append((weights[..., None] * probabilities[neighbors[:, 1:]]).sum(1))
    logits = (predictions + torch.cat(votes) + 1e-6).log() / SHARPENING_TEMPERATURE
    for language in language_ids[len(labels) :].unique():
        mask = language_ids[len(labels) :] == language
        logits[mask] += _compute_alignment_shift(logits[mask], labels.mean(0))
    return logits.softmax(1)


def _compute_alignment_shift(logits: Tensor, prior: Tensor) -> Tensor:
    """Return the bias [intents] that moves the mean softmax of `logits` toward the distribution `prior`."""
    shift = torch.zeros_like(prior)
    for _ in range(ALIGNMENT_ITERATIONS):
        shift += (prior / (logits + shift).softmax(1).mean(0)).log()
        shift.clamp_(-MAX_LOGIT_SHIFT, MAX_LOGIT_SHIFT)
    return shift
