"""Select each language's target vocabulary shortlist from the token frequencies of the training data."""

import numpy as np

from mmnmt.vocab.vocabulary import EOS, Vocabulary

# The fraction of a language's tokens that its shortlist covers. The rest are resegmented, which trains short pieces.
TOKEN_COVERAGE = 0.9995
MAX_COPIED_PIECES = 512
# A piece counts as copied if it is on both sides of at least this fraction of the pairs that contain it.
MIN_COPY_RATE = 0.25


def count_copies(first_ids: np.ndarray, second_ids: np.ndarray, vocab_size: int) -> np.ndarray:
    """Count the pairs that contain each piece on both sides, and on at least one side. Returns [2, vocab_size].

    `first_ids` and `second_ids` are the concatenated sentences of each side, each sentence terminated by EOS.
    """
    unique_keys = []  # a key is sentence_index * vocab_size + token_id
    for ids in (first_ids, second_ids):
        is_eos = ids == EOS
        keys = np.sort((np.cumsum(is_eos) - is_eos) * vocab_size + ids)
        unique_keys.append(keys[np.diff(keys, prepend=-1) != 0])
    merged = np.sort(np.concatenate(unique_keys), kind="stable")  # the stable sort merges sorted runs in one pass
    both_counts = np.bincount(merged[1:][merged[1:] == merged[:-1]] % vocab_size, minlength=vocab_size)
    return np.stack([both_counts, np.bincount(merged % vocab_size, minlength=vocab_size) - both_counts])


def select_shortlists(
    vocabulary: Vocabulary, piece_counts: dict[str, np.ndarray], copy_counts: np.ndarray, max_size: int
) -> dict[str, np.ndarray]:
    """Return up to `max_size` token ids for each language of `piece_counts`, whose values have shape [vocab_size].

    In order of priority: `vocabulary.common_ids`, the copied pieces according to `copy_counts` (see `count_copies`),
    the language's frequent pieces, and their characters, also in upper case. Names, numbers and parts of URLs are
    copied in translation; with those pieces in every shortlist, a language can copy a name that its own text lacks
    without splitting it.
    """
    common_ids = vocabulary.common_ids
    both_counts, either_counts = copy_counts
    is_copied = (both_counts >= 2) & (both_counts >= MIN_COPY_RATE * either_counts)
    copied_ids = _sort_by_frequency(np.where(is_copied, both_counts, 0))
    copied_ids = copied_ids[~np.isin(copied_ids, common_ids)][: min(MAX_COPIED_PIECES, max_size // 8)]
    ids_by_character = {piece: id_ for id_, piece in enumerate(vocabulary.pieces) if len(piece) == 1}
    shortlists = {}
    for language, counts in piece_counts.items():
        ids = _sort_by_frequency(counts)
        frequent_ids = ids[: np.searchsorted(np.cumsum(counts[ids]), TOKEN_COVERAGE * counts.sum()) + 1].tolist()
        characters = "".join(vocabulary.pieces[id_] for id_ in frequent_ids)
        character_ids = [ids_by_character[char] for char in characters + characters.upper() if char in ids_by_character]
        selected_ids = list(dict.fromkeys([*common_ids.tolist(), *copied_ids.tolist(), *frequent_ids, *character_ids]))
        shortlists[language] = np.array(selected_ids[: max(max_size, len(common_ids))])
    return shortlists


def _sort_by_frequency(counts: np.ndarray) -> np.ndarray:
    """Return the indices of the nonzero `counts`, most frequent first."""
    return np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
