"""`--criterion mmnmt`: the options and logged metrics of the loss, which `TrainStep` computes."""

import math
from dataclasses import dataclass, field
from typing import Any

from fairseq import utils
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from mmnmt.errors import UserError
from mmnmt.training.step import TOKEN_COUNT_SUFFIX


@dataclass
class FusedCriterionConfig(FairseqDataclass):
    label_smoothing: float = field(
        default=0.1, metadata={"help": "probability mass spread over the target language's shortlist"}
    )


@register_criterion("mmnmt", dataclass=FusedCriterionConfig)
class FusedCriterion(FairseqCriterion):
    """Checkpoints store this class name, and fairseq compares it on resume."""

    def __init__(self, task: Any, label_smoothing: float) -> None:
        super().__init__(task)
        if not 0 <= label_smoothing < 1:
            raise UserError(f"--label-smoothing must be in [0, 1), got {label_smoothing}")
        self.label_smoothing = label_smoothing

    @classmethod
    def reduce_metrics(cls, logging_outputs: list[dict[str, float | Tensor]]) -> None:
        """Log the losses in bits per token, and each auxiliary loss as a mean over its own token count."""
        token_count = float(sum(output["ntokens"] for output in logging_outputs))
        for name in ("loss", "nll_loss"):
            bits = float(sum(output[name] for output in logging_outputs)) / math.log(2)
            metrics.log_scalar(name, bits / token_count, token_count, round=3)
        for name in (
            key.removesuffix(TOKEN_COUNT_SUFFIX) for key in logging_outputs[0] if key.endswith(TOKEN_COUNT_SUFFIX)
        ):
            total, count = (
                float(sum(output[key] for output in logging_outputs)) for key in (name, name + TOKEN_COUNT_SUFFIX)
            )
            metrics.log_scalar(name, total / max(count, 1), count, round=3)
        metrics.log_derived("ppl", lambda meters: utils.get_perplexity(meters["nll_loss"].avg))

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
