"""Fine-tunes a sentence encoder on labeled sentences in one language and unlabeled sentences in others."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from mmnmt.embedding.embedder import load_encoder, warn_if_truncated
from mmnmt.embedding.encoder import EncoderInputs
from mmnmt.embedding.losses import IntentClassifier, LanguageDiscriminator, compute_pseudo_labels
from mmnmt.embedding.settings import Settings
from mmnmt.embedding.specialized_model import (
    FORMAT_VERSION,
    Head,
    Manifest,
    SpecializedModel,
    fit_whitening_matrix,
    load_specialized_model,
)
from mmnmt.errors import UserError
from mmnmt.nn.hardware import autocast_to_fastest_dtype
from mmnmt.storage.atomic import create_directory_atomically

logger = logging.getLogger(__name__)

BATCH_SIZE = 64  # labeled sentences per step; a semi-supervised step adds as many unlabeled ones
DEFAULT_EPOCHS, MIN_DEFAULT_STEPS = 2, 150
WARMUP_FRACTION = 0.1
PROJECTION_LR, CLASSIFIER_LR = 3e-4, 3e-3
PRETRAINING_SENTENCES, PRETRAINING_STEPS, PRETRAINING_BATCH_SIZE = 2000, 60, 256  # of the classifier alone
WHITENING_SENTENCES = 3000
MIN_UNLABELED_SENTENCES = 20  # per language; the mean of a smaller sample reflects its intents more than its language


def specialize(
    encoder: Path | str,
    sentences: Sequence[str],
    labels: Sequence[str],
    unlabelled: Mapping[str, Sequence[str]],
    out: Path | str,
    settings: Settings | None = None,
    device: str = "cpu",
) -> None:
    """Fine-tune `encoder` and write the specialized model atomically to the new directory `out`.

    `encoder` is an mmnmt model, or the directory or Hugging Face ID of a sentence-transformers model. `labels` has the
    intent of each of `sentences`. `unlabelled` maps each other language to its sentences, and may be empty.
    """
    settings = settings or Settings()
    intents, label_ids = _encode_labels(sentences, labels)
    max_unlabeled = BATCH_SIZE * math.ceil(count_steps(len(labels), settings) / 2)
    samples = _sample_unlabeled(unlabelled, max_unlabeled, settings.seed)
    if existing := load_specialized_model(Path(encoder)):
        origin = existing.manifest["origin"]
        raise UserError(f"{encoder} is already specialized; fine-tune its base model {origin} on all the labels")
    with create_directory_atomically(Path(out)) as directory, torch.random.fork_rng(devices=[]):
        model = load_encoder(str(encoder), device)
        logger.info("%d labeled sentences, %d intents, %d unlabeled", len(labels), len(intents), sum(map(len, samples)))
        torch.manual_seed(settings.seed)
        settings = replace(settings, learning_rate=settings.learning_rate or model.learning_rate)
        parameters = model.unfreeze_layers(settings.layers, settings.tuned_layers)
        corpora = [sentences, *samples]
        lines = [line for corpus in corpora for line in corpus]
        warn_if_truncated(model, lines)
        with autocast_to_fastest_dtype(torch.device(device)):  # for the frozen layers
            inputs = model.prepare_inputs(lines).wrap_in_autocast()
        language_ids = np.repeat(np.arange(len(corpora)), list(map(len, corpora)))
        head = EncoderTrainer(inputs, parameters, label_ids, language_ids, settings).train_encoder()
        model.save(directory, head)
        manifest = Manifest(
            intents=intents,
            target=model.target_language,
            origin=str(encoder),
            settings=asdict(settings),
            format=FORMAT_VERSION,
            normalised=head.normalize_features,
        )
        SpecializedModel(manifest, head).save(directory)


def count_steps(labeled_count: int, settings: Settings) -> int:
    """Return the number of training steps for `labeled_count` sentences: at least one for each of the two phases."""
    step_count = math.ceil((settings.epochs or DEFAULT_EPOCHS) * labeled_count / BATCH_SIZE)
    return max(step_count, 2 if settings.epochs else MIN_DEFAULT_STEPS)


def _encode_labels(sentences: Sequence[str], labels: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Validate `labels`, and return the sorted intents and each label's index among them."""
    if len(sentences) != len(labels):
        raise UserError(f"got {len(sentences)} sentences but {len(labels)} labels; each sentence needs one label")
    # `label != label` detects NaN, which dataframes use for missing values.
    names = ["" if label is None or label != label else str(label).strip() for label in labels]
    if "" in names:
        raise UserError(f"the label of sentence {names.index('') + 1} is empty; add a label or remove the sentence")
    intents, label_ids = np.unique(names, return_inverse=True)
    if len(intents) < 2:
        cause = f"every sentence has the label {names[0]!r}" if names else "there are no labeled sentences"
        raise UserError(f"{cause}; at least 2 intents are required")
    if len(intents) == len(names):
        raise UserError("every label is unique; provide several sentences per intent, and check the label column")
    by_casefold: dict[str, str] = {}
    for intent in intents.tolist():
        if (first := by_casefold.setdefault(intent.casefold(), intent)) != intent:
            logger.warning("Labels %r and %r differ only in case and are treated as separate intents", first, intent)
    return intents.tolist(), label_ids


def _sample_unlabeled(unlabeled: Mapping[str, Sequence[str]], max_sentences: int, seed: int) -> list[list[str]]:
    """Return a sample of each language, about `max_sentences` in total, as balanced as the smaller languages allow."""
    if not unlabeled:
        logger.warning("No unlabeled text was given, so the language discriminator and self-training are disabled")
    rng, samples = np.random.default_rng(seed), []
    for index, (language, lines) in enumerate(sorted(unlabeled.items(), key=lambda item: len(item[1]))):
        if isinstance(lines, str) or len(lines) < MIN_UNLABELED_SENTENCES:
            raise UserError(
                f"language {language!r} has {1 if isinstance(lines, str) else len(lines)} unlabeled sentence(s); "
                f"provide at least {MIN_UNLABELED_SENTENCES} or omit the language"
            )
        quota = max(MIN_UNLABELED_SENTENCES, max_sentences // (len(unlabeled) - index))
        samples.append([lines[line_index] for line_index in rng.permutation(len(lines))[:quota].tolist()])
        max_sentences -= len(samples[-1])
    return samples


class EncoderTrainer:
    """The training loop. The first half of the steps is supervised, and the second half is semi-supervised.

    `inputs` contains the labeled sentences, whose intents are `label_ids`, followed by the unlabeled ones.
    `language_ids` [sentences] is 0 for a labeled sentence and at least 1 for an unlabeled one.
    """

    def __init__(
        self,
        inputs: EncoderInputs,
        encoder_parameters: list[nn.Parameter],
        label_ids: np.ndarray,
        language_ids: np.ndarray,
        settings: Settings,
    ) -> None:
        self.inputs, self.settings, device = inputs, settings, inputs.device
        self.rng = np.random.default_rng(settings.seed)
        self.language_ids = torch.from_numpy(language_ids).to(device)
        self.labeled_indices, self.unlabeled_indices = np.split(np.arange(len(language_ids)), [len(label_ids)])
        self.targets = torch.zeros(len(language_ids), label_ids.max() + 1, device=device)
        self.targets[torch.from_numpy(self.labeled_indices), torch.from_numpy(label_ids)] = 1
        self._pretrain_classifier(label_ids)
        self.optimizer = self._build_optimizer(encoder_parameters)
        dim = self.classifier.centers.shape[1]
        self.feature_bank = torch.zeros(len(language_ids), dim, device=device)  # each sentence's latest features
        is_adversarial = settings.adversarial_weight and len(self.unlabeled_indices)
        self.discriminator = LanguageDiscriminator(dim, language_ids.max(), device) if is_adversarial else None

    def train_encoder(self) -> Head:
        """Update the encoder in place, and return the trained head. Raises `UserError` if the loss diverges."""
        step_count = count_steps(len(self.labeled_indices), self.settings)
        scheduler = torch.optim.lr_scheduler.LambdaLR(  # linear warmup, then linear decay
            self.optimizer,
            lambda step: min((step + 1) / WARMUP_FRACTION, (step_count - step) / (1 - WARMUP_FRACTION)) / step_count,
        )
        labeled_batches, unlabeled_batches = map(self._iterate_batches, (self.labeled_indices, self.unlabeled_indices))
        uses_unlabeled = len(self.unlabeled_indices) and (self.discriminator or self.settings.self_training_weight)
        relabel_interval = math.ceil(len(self.unlabeled_indices) / BATCH_SIZE) + 1
        losses = []
        for step in tqdm(range(step_count), "fine-tuning", disable=None, leave=False):
            is_semi_supervised = uses_unlabeled and step >= step_count // 2
            should_relabel = is_semi_supervised and (step - step_count // 2) % relabel_interval == 0
            if should_relabel and self.settings.self_training_weight:
                self._update_pseudo_labels()
            labeled = next(labeled_batches)
            losses.append(self.train_step(labeled, next(unlabeled_batches) if is_semi_supervised else labeled[:0]))
            scheduler.step()
            if (step + 1) % math.ceil(step_count / 4) == 0 or step + 1 == step_count:
                mean_loss, losses = float(torch.stack(losses).mean()), []
                if not math.isfinite(mean_loss):
                    raise UserError(f"the loss is {mean_loss} at step {step + 1}; lower --learning-rate")
                logger.info("step %d of %d: supervised cross-entropy %.3f", step + 1, step_count, mean_loss)
        return self._build_head()

    def train_step(self, labeled: np.ndarray, unlabeled: np.ndarray) -> Tensor:
        """Update the discriminator and then the encoder, with one forward pass on the given sentence indices.

        Returns the cross-entropy of the `labeled` sentences.
        """
        indices = np.concatenate([labeled, unlabeled])
        features = self.classifier(self.inputs.encode(indices, True))
        self.feature_bank[indices] = features.detach()
        labeled_features, unlabeled_features = features.split([len(labeled), len(unlabeled)])
        loss, cross_entropy = self._compute_intent_loss(labeled_features, labeled)
        if len(unlabeled) and (weight := self.settings.self_training_weight):
            loss = loss + weight * self._compute_intent_loss(unlabeled_features, unlabeled)[0]
        if len(unlabeled) and self.discriminator:
            batch = labeled_features, unlabeled_features, self.language_ids[unlabeled] - 1
            self.discriminator.update_weights(*batch)
            loss = loss - self.settings.adversarial_weight * self.discriminator.compute_loss(*batch)
        _step_optimizer(self.optimizer, loss)
        return cross_entropy.detach()

    def _compute_intent_loss(self, features: Tensor, indices: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy plus the weighted center loss, and the cross-entropy alone."""
        cross_entropy = self.classifier.compute_cross_entropy(features, self.targets[indices])
        center_loss = self.classifier.compute_center_loss(features, self.targets[indices])
        return cross_entropy + self.settings.centre_weight * center_loss, cross_entropy

    def _pretrain_classifier(self, label_ids: np.ndarray) -> None:
        """Create the classifier, and fit it to the frozen encoder's outputs on a sample that covers every intent."""
        first_of_each_intent = np.unique(label_ids, return_index=True)[1]
        sample = self.rng.permutation(self.labeled_indices)[:PRETRAINING_SENTENCES]
        indices: np.ndarray = np.union1d(sample, first_of_each_intent)
        pooled = self.inputs.encode_in_batches(indices)
        self.classifier = IntentClassifier(pooled.shape[1], self.targets.shape[1], self.settings.norm).to(pooled.device)
        self.classifier.initialize_from_centroids(pooled, self.targets[torch.from_numpy(indices)].argmax(1))
        optimizer = self._build_optimizer([])
        for _ in range(PRETRAINING_STEPS):
            batch: np.ndarray = self.rng.permutation(len(indices))[:PRETRAINING_BATCH_SIZE]
            features = self.classifier(functional.dropout(pooled[batch], 0.1))
            _step_optimizer(optimizer, self._compute_intent_loss(features, indices[batch])[0])

    def _build_optimizer(self, encoder_parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        parameter_groups: list[dict] = [
            {"params": encoder_parameters, "lr": self.settings.learning_rate},
            {"params": self.classifier.projection.parameters(), "lr": PROJECTION_LR},
            {"params": [self.classifier.centers, *self.classifier.output_layer.parameters()], "lr": CLASSIFIER_LR},
        ]
        return torch.optim.Adam(parameter_groups, fused=True)

    @torch.no_grad()
    def _update_pseudo_labels(self) -> None:
        unlabeled = torch.from_numpy(self.unlabeled_indices)
        self.feature_bank[unlabeled] = features = self.classifier(self.inputs.encode_in_batches(self.unlabeled_indices))
        encoded = self.feature_bank.any(1).nonzero()[:, 0]  # with few epochs, some labeled sentences have no features
        labels, predictions = self.targets[encoded[: -len(features)]], self.classifier.output_layer(features).softmax(1)
        self.targets[unlabeled] = compute_pseudo_labels(
            self.feature_bank[encoded], self.language_ids[encoded], labels, predictions
        )

    def _build_head(self) -> Head:
        head = self.classifier.export_head()
        if not self.settings.intent_part:
            return head
        indices: np.ndarray = self.rng.permutation(len(self.language_ids))[:WHITENING_SENTENCES]
        features = head.project_features(self.inputs.encode_in_batches(indices).cpu().numpy())
        return replace(head, whitening_matrix=fit_whitening_matrix(features, self.language_ids[indices].cpu().numpy()))

    def _iterate_batches(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        while True:
            yield from np.array_split(self.rng.permutation(indices), math.ceil(len(indices) / BATCH_SIZE))


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    nn.utils.clip_grad_norm_([parameter for group in optimizer.param_groups for parameter in group["params"]], 1.0)
    optimizer.step()
    optimizer.zero_grad()
