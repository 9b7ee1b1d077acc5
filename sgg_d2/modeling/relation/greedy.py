"""Give each of some items a label, so that items which coincide get different ones."""

from collections.abc import Callable

import numpy as np


def greedy_labels(probs: np.ndarray, rivals: Callable[[int, int], np.ndarray]) -> np.ndarray:
    """Take the likeliest label of any unlabelled item, deny it to that item's rivals, and repeat.

    Args:
        probs: (n, labels) probabilities, without background.
        rivals: Given an item and its label, it returns the (n,) mask of the items that lose it.

    Returns:
        (n,) labels.
    """
    probs = probs.copy()
    labels = np.full(len(probs), -1)
    best = probs.max(axis=1, initial=0)
    for _ in range(len(probs)):
        item = int(best.argmax())
        labels[item] = label = int(probs[item].argmax())
        best[item] = -1
        losers = rivals(item, label) & (labels < 0)
        probs[losers, label] = 0
        best[losers] = probs[losers].max(axis=1)
    return labels
