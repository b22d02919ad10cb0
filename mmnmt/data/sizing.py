"""The division of an update into micro-batches, and of those into segments with one target language each."""

import logging
import math
import re
from dataclasses import dataclass

from mmnmt.errors import UserError

logger = logging.getLogger(__name__)

MIN_SEGMENT_TOKENS = 64  # a shorter segment would often not hold a whole sentence


def parse_token_count(text: str) -> int:
    """Parse a token count. Suffixes are binary (`64k` is 2**16, `4M` is 2**22), so common world sizes divide it."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([km]?)", text.strip().lower())
    if not match or (count := round(float(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]])) < 1:
        raise UserError(f"a token count must be a positive number such as 25000, 64k or 4M, got {text!r}")
    return count


@dataclass(frozen=True)
class UpdateSize:
    token_count: int  # target tokens, over all ranks
    micro_batch_count: int  # over all ranks
    min_segment_count: int  # minimum number of segments in an update, so that no single language fills it

    @classmethod
    def from_max_tokens(
        cls, token_count: int, max_tokens: int, min_segment_count: int, world_size: int
    ) -> "UpdateSize":
        """Split `token_count` into the fewest micro-batches of at most `max_tokens` that `world_size` divides."""
        min_count = math.ceil(token_count / max_tokens)
        rounded_count = math.ceil(min_count / world_size) * world_size
        if rounded_count != min_count:
            logger.warning(
                "world size %d does not divide the %d micro-batches per update: rounded up to %d of %d tokens. The "
                "update size is unchanged, but the examples differ from those at a world size that divides %d.",
                *(world_size, min_count, rounded_count, token_count // rounded_count, min_count),
            )
        return cls(token_count, rounded_count, min_segment_count)

    @property
    def segments_per_micro_batch(self) -> int:
        max_count = self.token_count // self.micro_batch_count // MIN_SEGMENT_TOKENS
        return max(1, min(math.ceil(self.min_segment_count / self.micro_batch_count), max_count))
