"""Initialization of an extended model: related languages, and embeddings for the new pieces."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mmnmt.checkpoint.stored import StoredModel
from mmnmt.corpus.languages import find_language, find_matching_languages
from mmnmt.data.dataset import BinarizedDataset
from mmnmt.data.examples import compute_range_offsets
from mmnmt.errors import UserError
from mmnmt.extension.data import sample_pairs
from mmnmt.nn.language import DELTA_TABLE_SUFFIX

EMBEDDING_KEY = "embedding.weight"
ALIGNMENT_SAMPLE_SIZE = 100_000  # sentence pairs, over all language pairs
MAX_ALIGNMENT_LINKS = 10_000_000  # per language pair; bounds the memory of IBM Model 1
EM_ITERATIONS = 6
PRIOR_LINK_COUNT = 1.0  # a piece with this expected link count takes half of its embedding from its translations


def parse_related_languages(spec: str | None, new_languages: Sequence[str], parent: StoredModel) -> dict[str, str]:
    """Parse `--like` into a mapping from new language to parent language.

    `spec` is one language for all `new_languages`, as in `it`, or a list of assignments, as in `ro=it,is=da`.
    """
    related_languages: dict[str, str] = {}
    for entry in spec.split(",") if spec else ():
        language, _, related = entry.strip().rpartition("=")
        if not new_languages or (language and not find_matching_languages(language, new_languages)):
            raise UserError(
                f"--like {entry} names no new language: this corpus adds {', '.join(new_languages) or 'none'}"
            )
        languages = [find_language(language, new_languages)] if language else new_languages
        related_languages |= dict.fromkeys(languages, parent.resolve_target_language(related))
    return related_languages


def find_closest_language(word_counts: Mapping[str, float], parent: StoredModel) -> str:
    """Return the target language of `parent` whose shortlist overlaps most with the pieces of `word_counts`.

    The score is an IDF-weighted cosine similarity, so that neither a large shortlist nor a common piece dominates.
    """
    vocabulary, piece_counts = parent.vocabulary, np.zeros(len(parent.vocabulary))
    for token_ids, count in zip(vocabulary.encode(word_counts), word_counts.values(), strict=True):
        np.add.at(piece_counts, token_ids, count)
    shortlists = list(map(vocabulary.get_shortlist, parent.targets))
    idf = np.log((len(shortlists) + 1) / np.bincount(np.concatenate(shortlists), minlength=len(piece_counts)).clip(1))
    scores = [np.sqrt(piece_counts[ids]) @ idf[ids] ** 2 / np.linalg.norm(idf[ids]) for ids in shortlists]
    return parent.targets[int(np.argmax(scores))]


def initialize_weights(
    parent: StoredModel, dataset: BinarizedDataset, related_languages: Mapping[str, str], init_method: str
) -> dict[str, Tensor]:
    """Return the state dict of `parent`, reindexed for the vocabulary and languages of `dataset`.

    Pieces are matched by their text, and the embeddings of new pieces are initialized by `init_method`. A new language
    copies the tag embedding and the language-specific parameters of its entry in `related_languages`.
    """
    old, new, weights = parent.vocabulary, dataset.vocabulary, parent.load_weights()
    parent_languages = [related_languages.get(language, language) for language in new.languages]
    language_indices = list(map(old.languages.index, parent_languages))
    weights |= {name: deltas[language_indices] for name, deltas in weights.items() if name.endswith(DELTA_TABLE_SUFFIX)}

    piece_to_parent_id = {piece: token_id for token_id, piece in enumerate(old.pieces)}
    parent_ids = torch.tensor([piece_to_parent_id.get(piece, -1) for piece in new.pieces])
    parent_ids[list(map(new.get_tag_id, new.languages))] = torch.tensor(list(map(old.get_tag_id, parent_languages)))
    parent_embedding, new_ids = weights[EMBEDDING_KEY], (parent_ids < 0).nonzero()[:, 0]
    embedding = parent_embedding[parent_ids]
    if init_method == "random":
        noise = torch.randn((len(new_ids), embedding.shape[1]), generator=torch.Generator().manual_seed(0))
        embedding[new_ids] = noise * parent_embedding.std(0) + parent_embedding.mean(0)
    else:
        for token_id in new_ids.tolist():
            embedding[token_id] = parent_embedding[old.tokenize_piece(new.pieces[token_id])].mean(0)
    if init_method == "aligned":
        embedding[new_ids] = _average_with_translations(embedding, (parent_ids >= 0).numpy(), dataset)[new_ids]
    return weights | {EMBEDDING_KEY: embedding}


def _average_with_translations(embedding: Tensor, is_trained: np.ndarray, dataset: BinarizedDataset) -> Tensor:
    """Return `embedding` with each untrained row averaged with the trained rows of the pieces aligned to it.

    `embedding` has shape [vocab_size, embed_dim] and `is_trained` [vocab_size]. Rows are weighted by link count.
    """
    split = dataset.get_split("train")
    pairs = [pair for pair in split.pairs if not (pair.from_parent or pair.is_monolingual)]
    weighted_sums, total_counts = PRIOR_LINK_COUNT * embedding, torch.full((len(embedding), 1), PRIOR_LINK_COUNT)
    for pair in pairs:
        sample = sample_pairs(split, pair, ALIGNMENT_SAMPLE_SIZE // len(pairs) + 1)
        first_ids, second_ids, link_counts = estimate_link_counts(sample)
        for token_ids, aligned_ids in ((first_ids, second_ids), (second_ids, first_ids)):
            mask = is_trained[aligned_ids] & ~is_trained[token_ids] & (link_counts > 0.01)
            rows, counts = torch.from_numpy(token_ids[mask]), torch.from_numpy(link_counts[mask, None]).float()
            weighted_sums.index_add_(0, rows, counts * embedding[aligned_ids[mask]])
            total_counts.index_add_(0, rows, counts)
    return weighted_sums / total_counts


def estimate_link_counts(pairs: Sequence[Sequence[np.ndarray]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Align the token ids of sentence `pairs` with IBM Model 1 (Brown et al. 1993).

    Both directions are trained jointly, and a link's posterior is the geometric mean of the two (alignment by
    agreement, Liang et al. 2006). Returns three arrays with one entry for each pair of co-occurring pieces: the id on
    the first side, the id on the second side, and the expected number of links between them.
    """
    lengths = np.array([[len(first), len(second)] for first, second in pairs])
    lengths = lengths[: max(1, int(np.searchsorted(np.cumsum(lengths.prod(1)), MAX_ALIGNMENT_LINKS)))]
    token_ids = [np.concatenate([pair[side] for pair in pairs[: len(lengths)]]).astype(np.int64) for side in (0, 1)]
    # Every token has a candidate link to every token on the other side. `positions` has shape [2, link_count].
    sentence_indices = np.repeat(np.arange(len(lengths)), lengths.prod(1))
    starts = (np.cumsum(lengths, 0) - lengths)[sentence_indices].T
    positions = starts + np.stack(np.divmod(compute_range_offsets(lengths.prod(1)), lengths[sentence_indices, 1]))
    keys, key_indices = np.unique(token_ids[0][positions[0]] << 32 | token_ids[1][positions[1]], return_inverse=True)
    piece_ids = keys >> 32, keys & (2**32 - 1)
    link_counts: np.ndarray = np.ones(len(keys))
    for _ in range(EM_ITERATIONS):
        posteriors = np.ones(len(key_indices))
        for side in (0, 1):  # each token of `side` is generated by one token of the other side
            condition_ids = piece_ids[1 - side]
            likelihood = (link_counts / np.bincount(condition_ids, link_counts)[condition_ids])[key_indices] + 1e-12
            posteriors *= likelihood / np.bincount(positions[side], likelihood)[positions[side]]
        link_counts = np.bincount(key_indices, np.sqrt(posteriors)) + 1e-12
    return *piece_ids, link_counts
