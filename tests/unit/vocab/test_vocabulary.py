import hashlib
import io
import pickle
import random
from collections import Counter

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mmnmt.errors import UserError
from mmnmt.vocab.shortlists import count_copies, select_shortlists
from mmnmt.vocab.training import convert_model, parse_model, train_model
from mmnmt.vocab.vocabulary import BOS, EOS, PAD, UNK, Vocabulary
from tests.support.sentences import EDGE_CASE_STRINGS, generate_random_text, generate_sentences

LANGUAGES = ["ru", "de", "en"]
TEXT = {language: generate_sentences(language, 300) for language in LANGUAGES}
WORD_COUNTS = Counter(" ".join(line for lines in [*TEXT.values(), EDGE_CASE_STRINGS * 20] for line in lines).split(" "))


def train_external_model(**options):
    """Return a model with spm_train's defaults: NFKC, other special ids, no byte fallback."""
    model = io.BytesIO()
    lines = iter(TEXT["de"] + TEXT["en"])
    SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, vocab_size=200, minloglevel=2, **options)
    return model.getvalue()


MODELS = {
    "bpe": lambda: train_model(WORD_COUNTS, LANGUAGES, 900, True, "bpe", 1.0),
    "unigram": lambda: train_model(WORD_COUNTS, LANGUAGES, 600, True, "unigram", 1.0),
    "external": lambda: convert_model(
        parse_model(train_external_model(user_defined_symbols=["__de__"]), "it"), LANGUAGES
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def vocabulary(request):
    base = Vocabulary(MODELS[request.param](), dict.fromkeys(LANGUAGES, ()))
    counts = {code: np.bincount(np.concatenate(base.encode(TEXT[code])), minlength=len(base)) for code in LANGUAGES}
    return Vocabulary(base.model, select_shortlists(base, counts, np.zeros((2, len(base)), int), 8192))


@pytest.mark.parametrize("language", [None, "ru", "de"])
def test_encode_round_trips_without_special_ids(vocabulary, language):
    rng = random.Random(language)
    lines = ["", "two\nlines", *EDGE_CASE_STRINGS, *TEXT["en"], *(generate_random_text(rng, "") for _ in range(2000))]
    encoded = vocabulary.encode(lines, language)
    assert vocabulary.decode(encoded) == lines
    used = {id_ for ids in encoded for id_ in ids}
    assert used.isdisjoint({BOS, PAD, EOS, UNK, *map(vocabulary.get_tag_id, LANGUAGES)})
    assert language is None or used <= set(vocabulary.get_shortlist(language).tolist())


def test_model_file_matches_plain_sentencepiece(vocabulary):
    processor = SentencePieceProcessor(model_proto=vocabulary.model)
    assert vocabulary.encode(TEXT["de"]) == processor.encode(TEXT["de"])
    assert (processor.bos_id(), processor.pad_id(), processor.eos_id(), processor.unk_id()) == (BOS, PAD, EOS, UNK)
    assert vocabulary.pieces[vocabulary.get_tag_id("deu_Latn")] == "__de__"


def test_shortlists_hold_common_and_language_pieces(vocabulary):
    russian, german = ({vocabulary.pieces[id_] for id_ in vocabulary.get_shortlist(code)} for code in ("ru", "de"))
    assert {"</s>", "<0x00>", "<0xFF>", "▁", "Q", "~", "7"} <= russian & german
    assert "ß" in german - russian
    assert russian.isdisjoint({"<s>", "<pad>", "<unk>", "__ru__", "__de__"})
    assert [vocabulary.pieces[id_] for id_ in vocabulary.encode(["tß"], "ru")[0]] == ["▁", "t", "<0xC3>", "<0x9F>"]


def test_shortlist_has_capitals_of_its_characters():
    base = Vocabulary(train_model({"жук": 9, "Ж": 9, "Ю": 9}, ["ru"], 400, False, "bpe", 1.0), {})
    counts = np.bincount(base.encode(["жук"])[0], minlength=len(base))
    ids = select_shortlists(base, {"ru": counts}, np.zeros((2, len(base)), int), 8192)["ru"]
    assert {base.pieces[id_] for id_ in ids} & {"Ж", "Ю"} == {"Ж"}


def test_decode_handles_special_ids_and_invalid_utf8(vocabulary):
    ids = [vocabulary.get_tag_id("de"), *vocabulary.encode(["a"])[0], vocabulary.byte_ids[0xC3], UNK, EOS, PAD]
    assert vocabulary.decode([np.array(ids)]) == ["a\ufffd"]


def test_vocabulary_round_trips_through_files_and_pickle(vocabulary, tmp_path):
    vocabulary.save(tmp_path)
    for copy in (Vocabulary.load(tmp_path), pickle.loads(pickle.dumps(vocabulary))):
        assert copy.languages == ("ru", "de", "en") and copy.checksum == vocabulary.checksum
        assert copy.encode(EDGE_CASE_STRINGS, "de") == vocabulary.encode(EDGE_CASE_STRINGS, "de")
    assert Vocabulary(vocabulary.model, {"ru": [EOS]}).checksum != vocabulary.checksum
    (tmp_path / "sentencepiece.model").write_bytes(vocabulary.model[:100])
    with pytest.raises(UserError, match="missing or corrupt"):
        Vocabulary.load(tmp_path)


def test_normalization_is_stored_without_changing_checksum(vocabulary):
    recorded, legacy = (Vocabulary(vocabulary.model, {"de": [EOS]}, normalization=name) for name in ("nfc", None))
    for copy in (Vocabulary.from_files(recorded.to_files()), pickle.loads(pickle.dumps(recorded))):
        assert (copy.normalization, copy.checksum) == ("nfc", legacy.checksum)
    assert legacy.checksum == hashlib.sha256(b"".join(legacy.to_files().values())).hexdigest()[:16]
    with pytest.raises(UserError, match="upgrade mmnmt"):
        Vocabulary(vocabulary.model, {}, normalization="nfkc")


@pytest.mark.parametrize("trained", ["café", "cafe\u0301"])
def test_normalize_source_follows_training_text_of_legacy_vocabulary(trained):
    model = train_model({trained: 100}, ["fr"], 400, False, "bpe", 1.0)
    assert Vocabulary(model, {}).normalize_source("\ufeffcafe\u0301") == trained
    assert Vocabulary(model, {}, normalization="nfc").normalize_source("cafe\u0301") == "café"


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_train_model_reports_largest_valid_size(model_type):
    with pytest.raises(UserError, match=r"set --vocab-size to \d+ or less") as error:
        train_model(WORD_COUNTS, LANGUAGES, 64000, True, model_type, 1.0)
    largest = int(str(error.value).split()[-3])
    assert len(Vocabulary(train_model(WORD_COUNTS, LANGUAGES, largest, True, model_type, 1.0), {})) == largest


def test_train_model_rejects_too_small_size():
    with pytest.raises(UserError, match="100 pieces are too few for this corpus's characters"):
        train_model(WORD_COUNTS, LANGUAGES, 100, True, "bpe", 1.0)


def test_convert_model_preserves_segmentation():
    model = train_external_model(model_type="bpe")
    converted = Vocabulary(convert_model(parse_model(model, "it"), LANGUAGES), {})
    pieces = [[converted.pieces[id_] for id_ in ids] for ids in converted.encode(TEXT["en"])]
    assert pieces == SentencePieceProcessor(model_proto=model).encode(TEXT["en"], out_type=str)
    with pytest.raises(UserError, match="it is not a SentencePiece model"):
        parse_model(b"<unk>\t0\n<s>\t0\n", "it")


def test_count_copies_counts_each_pair_once():
    both, either = count_copies(np.array([5, 5, 6, EOS, 7, EOS]), np.array([5, 7, EOS, 6, 7, EOS]), 8)
    assert (both[5:].tolist(), either[5:].tolist()) == ([1, 0, 1], [1, 2, 2])


def test_capped_shortlist_keeps_common_and_frequent_pieces(vocabulary):
    counts = {"de": np.arange(len(vocabulary)) * (np.arange(len(vocabulary)) > 6)}
    max_size = len(vocabulary) - 50
    (shortlist,) = select_shortlists(vocabulary, counts, np.zeros((2, len(vocabulary)), int), max_size).values()
    assert len(shortlist) == max_size and set(vocabulary.common_ids) <= set(shortlist)
    others = np.setdiff1d(np.arange(len(vocabulary)), vocabulary.common_ids)
    assert np.setdiff1d(others, shortlist).tolist() == others[:50].tolist()
