"""Tables with a row for each two object classes, which start from the frequency prior."""

import torch
from torch import Tensor, nn

from ...catalog import TrainingStatistics
from ...vocabulary import Vocabulary
from ..label_embeddings import check_filled
from .features import PairBatch


class PriorTable(nn.Module):
    """A (C, C, K + 1) table by subject class, object class and predicate."""

    table: Tensor
    bias: Tensor

    def __init__(
        self, num_classes: int, num_predicates: int, *, trained: bool, log: bool = False
    ) -> None:
        """
        Args:
            trained: Make the table a parameter, which training changes.
            log: Start from log(prior + 0.001), and not from the prior itself.
        """
        super().__init__()
        self.trained = trained
        self.log = log
        self._is_filled = False
        values = torch.zeros(num_classes, num_classes, num_predicates + 1)
        if trained:
            # By this name it gets the solver's settings for biases, as in the paper's recipe.
            self.bias = nn.Parameter(values)
        else:
            self.register_buffer("table", values)

    @property
    def values(self) -> Tensor:
        return self.bias if self.trained else self.table

    def set_vocabulary(self, vocabulary: Vocabulary, statistics: TrainingStatistics | None) -> None:
        """Fill the table from the training set's prior, unless loaded weights have filled it."""
        self._is_filled = bool(self.values.any())
        if not self._is_filled and statistics is not None:
            self.fill(torch.from_numpy(statistics.prior))

    @torch.no_grad()
    def fill(self, prior: Tensor) -> None:
        """Start the table from a (C, C, K + 1) prior."""
        self.values.copy_(torch.log(prior + 1e-3) if self.log else prior)
        self._is_filled = True

    def forward(self, batch: PairBatch, labels: Tensor | None = None) -> Tensor:
        """Return each pair's (P, K + 1) row, by the batch's labels or by other (N,) `labels`."""
        if not self._is_filled:  # looking waits for a GPU, so it is done once
            check_filled(self.values, "the frequency prior")
            self._is_filled = True
        labels = batch.labels if labels is None else labels
        subjects, objects = labels[batch.pairs].T
        return self.values.flatten(0, 1).index_select(0, subjects * len(self.values) + objects)
