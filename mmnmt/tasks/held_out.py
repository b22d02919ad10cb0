"""The fairseq dataset and dictionary for validation, fairseq-generate and fairseq-interactive."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypedDict

import numpy as np
import torch
from fairseq.data import Dictionary, FairseqDataset, data_utils
from torch import Tensor

from mmnmt.data.dataset import Split
from mmnmt.data.examples import Examples, RaggedTokens, RegionFeatures
from mmnmt.data.objectives import Objective, apply_objectives
from mmnmt.tasks.selection import ValidationSubset
from mmnmt.visual.store import Features
from mmnmt.vocab.vocabulary import EOS, PAD, Vocabulary


class NetInput(TypedDict):
    """The model's keyword arguments in a fairseq sample."""

    src_tokens: Tensor  # [sentences, max_length], right-padded
    src_lengths: Tensor  # [sentences]
    images: RegionFeatures | None


class HeldOutSample(TypedDict, total=False):
    """fairseq's sample. It is empty on a rank that has no batch left."""

    id: Tensor  # [sentences]: indices into the dataset
    nsentences: int
    ntokens: int
    examples: Examples
    net_input: NetInput
    target: Tensor  # [sentences, max_length], right-padded


class HeldOutDataset(FairseqDataset):
    """The sentences of `subsets` of `split`, in a fixed order.

    Validation takes at most `max_subset_size` evenly spaced sentences of each subset. Generation passes None, and gets
    all. `backtranslation_languages` maps a language index to those that its round trips may go through.
    """

    def __init__(
        self,
        split: Split,
        subsets: Sequence[ValidationSubset],
        vocabulary: Vocabulary,
        max_subset_size: int | None,
        features: Features | None,
        backtranslation_languages: Mapping[int, np.ndarray],
    ) -> None:
        self.name, self.subsets, self.features = split.path.stem, subsets, features
        self.is_validation = max_subset_size is not None
        self.shard = slice(None)  # of the sentence indices; only these are batched
        strides = [
            (direction, -(-direction.pair.record_count // max_subset_size) if max_subset_size else 1)
            for direction, _ in subsets
        ]
        selected = [list(islice(split.iter_sentences(direction), 0, None, stride)) for direction, stride in strides]
        self.subset_indices = np.repeat(np.arange(len(subsets)), [len(pairs) for pairs in selected])
        subset_languages = np.array([vocabulary.languages.index(direction.target) for direction, _ in subsets])
        languages = subset_languages[self.subset_indices]
        self.tags = np.array([vocabulary.get_tag_id(direction.target) for direction, _ in subsets])[self.subset_indices]
        sources, targets = (
            RaggedTokens.from_sequences([pair[side] for pairs in selected for pair in pairs]) for side in (0, 1)
        )
        objectives = np.array([subset.objective for subset in subsets])[self.subset_indices]
        rng = np.random.default_rng(0)
        self.examples = apply_objectives(Examples(sources, targets, languages), objectives, rng)
        self.pivot_languages = np.full(len(languages), -1)  # the pivot language index of a round trip, or -1
        for row in np.flatnonzero(objectives == Objective.backtranslation):
            self.pivot_languages[row] = rng.choice(backtranslation_languages[int(languages[row])])
        if features:
            names = [name for direction, stride in strides for name in split.get_image_names(direction.pair)[::stride]]
            self.feature_rows = features.get_indices(names)
        self.sizes = np.maximum(sources.lengths + 2, targets.lengths + 1)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> int:
        return index

    def num_tokens(self, index: int) -> int:
        return self.sizes[index]

    size = num_tokens

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return self.sizes[indices]

    def ordered_indices(self) -> np.ndarray:
        return np.arange(len(self))[self.shard][np.argsort(self.sizes[self.shard], kind="stable")]

    def collater(self, indices: list[int]) -> HeldOutSample:
        """Return fairseq's sample for the sentences `indices`, sorted by target language as the model requires."""
        if not indices:
            return {}
        rows = np.array(sorted(indices, key=self.examples.languages.__getitem__))
        images = self.features.read_batch(self.feature_rows[rows]) if self.features else None
        examples = replace(self.examples[rows], images=images)
        sources = examples.sources.prepend_token(self.tags[rows]).append_token(EOS).tolist()
        return {
            "id": torch.from_numpy(rows),
            "nsentences": len(rows),
            "ntokens": examples.target_token_count,
            "examples": examples,
            "net_input": {
                "src_tokens": _pad_sequences(sources),
                "src_lengths": torch.tensor([len(ids) for ids in sources]),
                "images": images,
            },
            "target": _pad_sequences(examples.targets.append_token(EOS).tolist()),
        }


def _pad_sequences(sentences: Sequence[Sequence[int]]) -> Tensor:
    return data_utils.collate_tokens([torch.as_tensor(ids) for ids in sentences], PAD)


class TextDictionary(Dictionary):
    """fairseq's view of `vocabulary`. It encodes and decodes raw text, so no `--bpe` or `--post-process` is needed.

    `encode_line` tokenizes within the shortlist of `target_language`, so that the model can generate any constraint.
    """

    def __init__(self, vocabulary: Vocabulary, target_language: str | None) -> None:
        super().__init__()
        self.vocabulary, self.target_language = vocabulary, target_language
        self.symbols, self.count = vocabulary.pieces, [1] * len(vocabulary)
        self.indices = {piece: token_id for token_id, piece in enumerate(self.symbols)}

    def string(self, tensor: Tensor, *_: Any, **__: Any) -> str:
        return " ".join(self.vocabulary.decode([tensor.tolist()])[0].splitlines())

    def encode_line(self, line: str, *_: Any, append_eos: bool = True, **__: Any) -> Tensor:
        (token_ids,) = self.vocabulary.encode([line], self.target_language)
        return torch.tensor(token_ids + [EOS] * append_eos, dtype=torch.int)
