import random

import pytest
import sacrebleu
import sentencepiece
from sacrebleu.significance import PairedTest

from mmnmt.errors import UserError
from mmnmt.evaluation.metrics import STATISTIC_SIZES, Scorer, SpBleuTokenizer, compute_p_values, compute_pooled_scores
from tests.unit.evaluation.fake_translator import SENTENCES

HYPOTHESES = ["The cat sat on the mat.", "", "A dog, it barks at night!"]
REFERENCES = ["The cat sat on a mat.", "Nothing came out.", "The dog barks at night!"]
BOOTSTRAP_REFERENCES = (SENTENCES["en"] * 10)[:37]


def test_scores_and_signatures_match_sacrebleu():
    scorer = Scorer("eng")
    scores = scorer.compute_scores(HYPOTHESES, REFERENCES)
    for name, metric in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF(), "chrf++": sacrebleu.CHRF(6, 2)}.items():
        assert scores[name] == metric.corpus_score(HYPOTHESES, [REFERENCES]).score
        assert scorer.get_signatures()[name] == metric.get_signature().format()


@pytest.mark.parametrize(
    ("codes", "tokenizer"),
    [
        ("zh zho cmn cmn_Hans cmn_Hant zh_TW zh-CN ZH zho_Hans yue yue_Hant yue_Hans", "zh"),
        ("ja jpn jpn_Jpan ja-JP JA", "ja-mecab"),
        ("ko kor kor_Hang ko_KR", "ko-mecab"),
        ("de jav kok zza toki_Latn not-a-code", "13a"),
    ],
)
def test_bleu_tokenizer_depends_on_language(codes, tokenizer):
    for code in codes.split():
        scorer = Scorer(code)
        scorer.compute_scores(["a"], ["a"])
        assert f"|tok:{tokenizer}" in scorer.get_signatures()["bleu"], code


def test_pooled_scores_equal_scores_of_concatenation():
    scorer = Scorer("en")
    parts = [scorer.compute_statistics(HYPOTHESES[part], REFERENCES[part]) for part in (slice(0, 1), slice(1, 3))]
    assert compute_pooled_scores(parts) == scorer.compute_scores(HYPOTHESES, REFERENCES)


def test_scorer_rejects_mismatched_line_counts():
    with pytest.raises(ValueError, match="reference"):
        Scorer("en").compute_scores(HYPOTHESES[:2], REFERENCES)


def test_spbleu_equals_bleu_on_sentencepiece_tokens(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(REFERENCES), model_prefix=tmp_path / "m", vocab_size=27, minloglevel=2
    )
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "m.model"))
    hypotheses, references = (
        [" ".join(pieces) for pieces in processor.encode(lines, out_type=str)] for lines in (HYPOTHESES, REFERENCES)
    )
    scorer = Scorer("en", SpBleuTokenizer(tmp_path / "m.model"))
    scores = scorer.compute_scores(HYPOTHESES, REFERENCES)
    assert scores["spbleu"] == sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none").score != scores["bleu"]
    assert {
        name: counts.shape[1] for name, counts in scorer.compute_statistics(["a"], ["a"]).items()
    } == STATISTIC_SIZES
    assert "|tok:spm-" in scorer.get_signatures()["spbleu"]
    with pytest.raises(UserError, match="not a SentencePiece model"):
        SpBleuTokenizer(tmp_path / "m.vocab")


def drop_random_words(seed):
    rng = random.Random(seed)
    return [" ".join(word for word in line.split() if rng.random() < 0.8) for line in BOOTSTRAP_REFERENCES]


@pytest.mark.parametrize("indices_per_chunk", [2**21, 37 * 7])
def test_p_values_match_sacrebleu_paired_bootstrap(monkeypatch, indices_per_chunk):
    monkeypatch.delenv("SACREBLEU_SEED", raising=False)
    monkeypatch.setattr("mmnmt.evaluation.metrics.MAX_INDICES_PER_CHUNK", indices_per_chunk)
    scorer, system, baseline = Scorer("en"), drop_random_words(1), drop_random_words(2)
    actual = compute_p_values(*(scorer.compute_statistics(lines, BOOTSTRAP_REFERENCES) for lines in (system, baseline)))
    _, expected = PairedTest(
        [("baseline", baseline), ("system", system)], scorer.metrics, [BOOTSTRAP_REFERENCES], "bs"
    )()
    labels = {"bleu": "BLEU", "chrf": "chrF2", "chrf++": "chrF2++"}
    assert actual == {name: expected[label][1].p_value for name, label in labels.items()}
    assert all(0.01 < value < 0.9 for value in actual.values())


@pytest.mark.parametrize(("system", "baseline"), [(drop_random_words(1),) * 2, (BOOTSTRAP_REFERENCES[:1], ["We"])])
def test_p_value_is_one_for_equal_systems_or_single_line(system, baseline):
    statistics = [
        Scorer("en").compute_statistics(lines, BOOTSTRAP_REFERENCES[: len(lines)]) for lines in (system, baseline)
    ]
    assert set(compute_p_values(*statistics).values()) == {1}
