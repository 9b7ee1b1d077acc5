"""Run a model on batches of images: of one shape, and no larger than the GPU's memory allows."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

logger = logging.getLogger(__name__)

GPU_BATCH_SIZE = 8
DOES_NOT_FIT = "the image does not fit in the GPU's memory, even alone"

BatchFunction = Callable[[list[Any]], Sequence[Any]]


def default_batch_size(on_gpu: bool) -> int:
    """Return how many images run together by default. A CPU gains nothing from a batch."""
    return GPU_BATCH_SIZE if on_gpu else 1


def run_in_groups(
    function: BatchFunction, items: Sequence[Any], key: Callable[[Any], Hashable]
) -> list[Any]:
    """Call `function` on each group of items with an equal `key`. Results keep the items' order."""
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[key(item)].append(index)
    results: list[Any] = [None] * len(items)
    for indices in groups.values():
        for index, result in zip(indices, function([items[i] for i in indices]), strict=True):
            results[index] = result
    return results


class ShrinkingBatches:
    """Calls a function on batches, and halves their size whenever the GPU runs out of memory.

    Attributes:
        size: The most items that go into one call. It never grows again.
    """

    def __init__(self, function: BatchFunction, size: int) -> None:
        self._function = function
        self.size = size

    def __call__(self, items: Sequence[Any]) -> list[Any]:
        """Return each item's result, or None for an item that does not fit even alone."""
        results: list[Any] = []
        while batch := list(items[len(results) : len(results) + self.size]):
            outputs = self._try(batch)
            if outputs is not None:
                results += outputs
            elif len(batch) == 1:
                results.append(None)
            else:
                self.size = len(batch) // 2
                logger.warning(f"The GPU ran out of memory, so the batch size is now {self.size}.")
        return results

    def _try(self, batch: list[Any]) -> Sequence[Any] | None:
        # The next try must come after the `except` block, whose traceback holds the tensors.
        try:
            return self._function(batch)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # torch's own error, and CUDA's
                raise
            return None
