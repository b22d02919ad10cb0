from collections import Counter

import pytest

from mmnmt.vocab.extension import extend_model
from mmnmt.vocab.training import train_model
from mmnmt.vocab.vocabulary import Vocabulary
from tests.support.sentences import EDGE_CASE_STRINGS, generate_sentences

PARENT_TEXT, NEW_TEXT = generate_sentences("de", 300) + generate_sentences("en", 300), generate_sentences("ru", 300)


def get_word_counts(lines):
    return Counter(" ".join(lines).split(" "))


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def parent(request):
    return Vocabulary(train_model(get_word_counts(PARENT_TEXT), ["de", "en"], 500, False, request.param, 1.0), {})


def extend_vocabulary(parent, counts, max_new_pieces=1000, min_count=2):
    return Vocabulary(extend_model(parent.model, counts, ["ru"], max_new_pieces, min_count, 1.0), {})


def test_extended_model_uses_new_pieces_and_round_trips(parent):
    extended = extend_vocabulary(parent, get_word_counts(NEW_TEXT + EDGE_CASE_STRINGS))
    assert extended.pieces[: len(parent) + 1] == [*parent.pieces, "__ru__"]
    assert sum(map(len, extended.encode(NEW_TEXT))) < sum(map(len, parent.encode(NEW_TEXT))) / 5
    assert not {id_ for ids in extended.encode(NEW_TEXT) for id_ in ids} & set(extended.byte_ids)
    assert (
        extended.decode(extended.encode(NEW_TEXT + PARENT_TEXT + EDGE_CASE_STRINGS))
        == NEW_TEXT + PARENT_TEXT + EDGE_CASE_STRINGS
    )


def test_extend_model_orders_merges_by_frequency_within_limits(parent):
    counts = {"ααβ": 5, "γγγγ": 4, "δ12,": 9}
    characters = ["γ", "α", "δ", "β"]
    assert extend_vocabulary(parent, counts, max_new_pieces=2).pieces[len(parent) + 1 :] == characters[:2]
    assert extend_vocabulary(parent, counts, min_count=6).pieces[len(parent) + 1 :] == [*characters, "γγ", "▁δ"]
    unlimited = extend_vocabulary(parent, counts)
    assert [[unlimited.pieces[id_] for id_ in ids] for ids in unlimited.encode(["ααβ", "γγγγ"])] == [
        ["▁ααβ"],
        ["▁γγγγ"],
    ]
    assert not any("1" in piece or "," in piece for piece in unlimited.pieces[len(parent) :])


def test_parent_language_is_tokenized_without_new_pieces(parent):
    model, shortlist = extend_vocabulary(parent, get_word_counts(NEW_TEXT)).model, range(4, len(parent))
    extended = Vocabulary.from_files(
        Vocabulary(model, {"de": shortlist}, {"de": len(parent)}, (len(parent), 1)).to_files()
    )
    assert extended.encode(NEW_TEXT, "de") == parent.encode(NEW_TEXT) != extended.encode(NEW_TEXT)
