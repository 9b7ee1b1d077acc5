"""Test a model in batches that shrink until they fit in the GPU's memory."""

import sys
from typing import Any

from torch import nn

from ..utils.batches import DOES_NOT_FIT, ShrinkingBatches
from ..utils.errors import InputError


class InFittingBatches(nn.Module):
    """Runs a model on a batch, or on ever smaller parts of it if the GPU runs out of memory."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training  # a test restores this mode when it ends
        self._batches = ShrinkingBatches(model, sys.maxsize)

    def forward(self, inputs: list[dict[str, Any]]) -> list[Any]:
        outputs = self._batches(inputs)
        for record, output in zip(inputs, outputs):
            if output is None:
                raise InputError(f"image {record.get('image_id')!r}: {DOES_NOT_FIT}")
        return outputs
