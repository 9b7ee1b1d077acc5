"""Tables with a row for each two object classes, which start from the frequency prior."""

import torch
from torch import Tensor, nn

from .features import PairBatch


class PriorTable(nn.Module):
    """A (C, C, K + 1) table. The checkpointer calls `fill` on each one that the weights lack."""

    table: Tensor
    bias: Tensor

    def __init__(
        self, num_classes: int, num_predicates: int, *, trained: bool, log: bool = False
    ) -> None:
        """With `log`, the table starts as log(prior + 0.001) and not as the prior itself."""
        super().__init__()
        self.trained, self.log = trained, log
        values = torch.zeros(num_classes, num_classes, num_predicates + 1)
        if trained:
            # By this name it gets the solver's settings for biases, as in the paper's recipe.
            self.bias = nn.Parameter(values)
        else:
            self.register_buffer("table", values)

    @property
    def values(self) -> Tensor:
        return self.bias if self.trained else self.table

    @torch.no_grad()
    def fill(self, prior: Tensor) -> None:
        self.values.copy_(torch.log(prior + 1e-3) if self.log else prior)

    def forward(self, batch: PairBatch, labels: Tensor | None = None) -> Tensor:
        """(P, K + 1), by the batch's labels unless other (N,) `labels` are given."""
        subjects, objects = (batch.labels if labels is None else labels)[batch.pairs].T
        return self.values.flatten(0, 1).index_select(0, subjects * len(self.values) + objects)
