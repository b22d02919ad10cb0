"""sacrebleu's metrics on detokenized text, and its paired bootstrap test.

Both work on sufficient statistics, which add up across sentences, directions and ranks.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.base import Metric
from sacrebleu.metrics.bleu import MAX_NGRAM_ORDER
from sacrebleu.tokenizers.tokenizer_base import BaseTokenizer
from sentencepiece import SentencePieceProcessor

from mmnmt.corpus.languages import get_base_language
from mmnmt.errors import UserError

METRIC_LABELS = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++", "spbleu": "spBLEU"}
BLEU_TOKENIZERS = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}

# Statistics per sentence. BLEU has two lengths, then the matching and total n-grams of each order. chrF has the
# hypothesis, reference and matching n-grams of each order, and chrF++ adds two word orders.
STATISTIC_SIZES = {
    "bleu": 2 + 2 * MAX_NGRAM_ORDER,
    "chrf": 3 * CHRF.CHAR_ORDER,
    "chrf++": 3 * (CHRF.CHAR_ORDER + 2),
    "spbleu": 2 + 2 * MAX_NGRAM_ORDER,
}

BOOTSTRAP_RESAMPLES, BOOTSTRAP_SEED = 1000, 12345  # sacrebleu's defaults
MAX_INDICES_PER_CHUNK = 2**21  # bounds the memory of resampling

type Statistics = dict[str, np.ndarray]  # metric name -> counts of shape [sentence_count, STATISTIC_SIZES[name]]


class SpBleuTokenizer(BaseTokenizer):
    """Tokenizes with the SentencePiece model at `path`. sacrebleu's spBLEU tokenizer can only download its model."""

    def __init__(self, path: Path) -> None:
        model = path.read_bytes()
        self.checksum = hashlib.sha256(model).hexdigest()[:8]
        self.processor = SentencePieceProcessor()
        try:
            self.processor.LoadFromSerializedProto(model)
        except RuntimeError:
            raise UserError(f"--spbleu-model {path} is not a SentencePiece model; pass FLORES's .model file") from None

    def signature(self) -> str:
        return f"spm-{self.checksum}"

    def __call__(self, line: str) -> str:
        return " ".join(self.processor.encode(line, out_type=str))


def find_unavailable_metrics(language: str) -> dict[str, str]:
    """Return the metrics that this environment cannot compute for `language`, each with the cause.

    BLEU with another tokenizer would not be comparable with published scores, so none is substituted.
    """
    if get_base_language(language) == "ja" and not (find_spec("MeCab") and find_spec("ipadic")):
        return {"bleu": "the ja-mecab tokenizer needs mecab-python3, which has no wheel for Python 3.15, and ipadic"}
    return {}


class Scorer:
    """Computes BLEU, chrF, chrF++ and, given `spbleu_tokenizer`, spBLEU for the target `language`.

    Each positional `references` argument of a method is one reference stream, with a line per hypothesis.
    """

    def __init__(self, language: str, spbleu_tokenizer: SpBleuTokenizer | None = None) -> None:
        self.metrics: dict[str, Metric] = {}
        if "bleu" not in find_unavailable_metrics(language):
            self.metrics["bleu"] = _get_bleu(BLEU_TOKENIZERS.get(get_base_language(language) or "", "13a"))
        self.metrics |= {"chrf": CHRF(), "chrf++": CHRF(word_order=2)}
        if spbleu_tokenizer is not None:
            spbleu = self.metrics["spbleu"] = BLEU(tokenize="none", force=True)
            spbleu.tokenizer, spbleu.tokenizer_signature = spbleu_tokenizer, spbleu_tokenizer.signature()

    def compute_statistics(self, hypotheses: Sequence[str], *references: Sequence[str]) -> Statistics:
        """Return each metric's sufficient statistics, of shape [len(hypotheses), STATISTIC_SIZES[metric]]."""
        if any(len(stream) != len(hypotheses) for stream in references):  # sacrebleu would truncate silently
            raise ValueError(f"got {len(hypotheses)} hypotheses but {list(map(len, references))} references")
        return {
            name: np.array(metric._extract_corpus_statistics(hypotheses, references), dtype=np.int64)
            for name, metric in self.metrics.items()
        }

    def compute_scores(self, hypotheses: Sequence[str], *references: Sequence[str]) -> dict[str, float]:
        """Return each metric's corpus-level score, in [0, 100]."""
        return compute_pooled_scores([self.compute_statistics(hypotheses, *references)])

    def get_signatures(self) -> dict[str, str]:
        """Return each metric's sacrebleu signature. It includes the reference count, so call this after scoring."""
        return {name: metric.get_signature().format() for name, metric in self.metrics.items()}


def list_common_metrics(parts: Sequence[Mapping[str, object]]) -> list[str]:
    """Return the keys that all `parts` have. A mean over only some directions would misrepresent the group."""
    return [name for name in parts[0] if all(name in part for part in parts)]


def compute_pooled_scores(parts: Sequence[Statistics]) -> dict[str, float]:
    """Return the scores of the sentences of all `parts` as one test set. The parts may be in different languages."""
    totals = {name: np.sum([part[name].sum(axis=0) for part in parts], axis=0) for name in list_common_metrics(parts)}
    return {name: compute_score(name, counts.tolist()) for name, counts in totals.items()}


def compute_score(metric: str, counts: list[float]) -> float:
    """Return the score of `metric` for `counts`, its `STATISTIC_SIZES[metric]` statistics summed over sentences."""
    return _get_default_metrics()[metric]._compute_score_from_stats(counts).score


def compute_p_values(system: Statistics, baseline: Statistics) -> dict[str, float]:
    """Return each metric's two-sided p-value for the difference between two systems on the same sentences.

    This is sacrebleu's paired bootstrap test (`--paired-bs`), with the same resamples and results. Its own entry
    point takes text in one language and holds every resample in memory; this one can pool a group of languages and is
    fast enough for hundreds of directions.
    """
    counts = [statistics[name] for name in system for statistics in (system, baseline)]
    boundaries = np.cumsum([array.shape[1] for array in counts])[:-1]
    totals = np.split(_sum_resamples(np.hstack(counts)), boundaries, axis=1)
    p_values = {}
    for name, system_totals, baseline_totals in zip(system, totals[::2], totals[1::2], strict=True):
        observed = _compute_difference(name, system[name].sum(axis=0).tolist(), baseline[name].sum(axis=0).tolist())
        resamples = zip(system_totals.tolist(), baseline_totals.tolist(), strict=True)
        resampled = np.array([_compute_difference(name, *resample) for resample in resamples])
        larger_count = int(np.sum(resampled - resampled.mean() > observed))
        # If no resample can differ from the test set (equal hypotheses, or one sentence), the formula gives 0.001.
        p_values[name] = (larger_count + 1) / (BOOTSTRAP_RESAMPLES + 1) if observed and np.ptp(resampled) else 1.0
    return p_values


def _compute_difference(metric: str, system_counts: list[float], baseline_counts: list[float]) -> float:
    return abs(compute_score(metric, system_counts) - compute_score(metric, baseline_counts))


def _sum_resamples(counts: np.ndarray) -> np.ndarray:
    """Sum `counts` [sentence_count, columns] over each bootstrap resample, giving [BOOTSTRAP_RESAMPLES, columns]."""
    rng, sentence_count, counts = np.random.default_rng(BOOTSTRAP_SEED), len(counts), counts.astype(np.float64)
    chunk_size = max(1, MAX_INDICES_PER_CHUNK // sentence_count)
    totals = []
    for start in range(0, BOOTSTRAP_RESAMPLES, chunk_size):
        resamples = rng.choice(sentence_count, size=(min(chunk_size, BOOTSTRAP_RESAMPLES - start), sentence_count))
        totals.append(np.array([np.bincount(indices, minlength=sentence_count) for indices in resamples]) @ counts)
    return np.concatenate(totals)


@cache
def _get_bleu(tokenizer: str) -> BLEU:
    """Return the shared instance for `tokenizer`, so that MeCab's dictionary is loaded once."""
    return BLEU(tokenize=tokenizer, force=True)


@cache
def _get_default_metrics() -> dict[str, Metric]:
    """Return an instance of each metric for scoring statistics, which does not depend on the tokenizer."""
    return {"bleu": _get_bleu("13a"), "spbleu": _get_bleu("13a"), "chrf": CHRF(), "chrf++": CHRF(word_order=2)}
