"""Trains the rows of an extended model's new pieces and languages alone, or at a higher learning rate."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from mmnmt.errors import UserError
from mmnmt.nn.language import DELTA_TABLE_SUFFIX
from mmnmt.nn.transformer import Transformer
from mmnmt.vocab.vocabulary import Vocabulary


class NewEmbeddings:
    """Applies `--only-new` (`freeze_pretrained`) and `--new-lr-scale` (`lr_scale`) to `model`."""

    def __init__(self, model: Transformer, vocabulary: Vocabulary, freeze_pretrained: bool, lr_scale: float) -> None:
        self.freeze_pretrained, self.lr_scale = freeze_pretrained, lr_scale
        self._first_new_rows: dict[Tensor, int] = {}  # for each table with one row a piece or language
        if not freeze_pretrained and lr_scale == 1:
            return
        if vocabulary.parent_sizes is None:
            raise UserError("--only-new and --new-lr-scale need data from `mmnmt extend --mode grow`; leave them out")
        piece_count, language_count = vocabulary.parent_sizes
        tables = (table for name, table in model.named_parameters() if name.endswith(DELTA_TABLE_SUFFIX))
        self._first_new_rows = {model.embedding.weight: piece_count, **dict.fromkeys(tables, language_count)}
        if freeze_pretrained:
            for parameter in model.parameters():
                parameter.requires_grad_(parameter in self._first_new_rows)

    def mask_gradients(self) -> None:
        """Zero the gradients of frozen rows. No optimizer then moves them, unless it decays the weights."""
        for table, first_row in self._first_new_rows.items():
            if self.freeze_pretrained and table.grad is not None:
                table.grad[:first_row] = 0

    @contextmanager
    def scale_updates(self) -> Iterator[None]:
        """Multiply the new rows' change within the block by `lr_scale`. Adam would ignore a scaled gradient."""
        new_rows = [table.detach()[first_row:] for table, first_row in self._first_new_rows.items()]
        previous_rows = [rows.clone() for rows in new_rows]
        yield
        for rows, previous in zip(new_rows, previous_rows, strict=True):
            rows.lerp_(previous, 1 - self.lr_scale)
