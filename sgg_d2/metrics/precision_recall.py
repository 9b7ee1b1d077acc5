"""Non-interpolated average precision, and precision, recall and F1 at a score threshold.

Each figure is a function of the image weights, as described in `statistics`.
"""

from collections.abc import Iterable

import numpy as np

from .tally import Columns


def lowest_passing_score(threshold: float) -> float:
    """Return the lowest score that reaches `threshold`."""
    # Probabilities are stored as float32, and a stored 0.7 must pass the threshold 0.7.
    return min(threshold, float(np.float32(threshold)))


class PrecisionRecall:
    """The precision and recall figures of one ranking. An undefined figure is None.

    Args:
        predictions: The "image" and the "score" of all predictions, in one or more tables.
        hits: The "image" and the "score" of the predictions that are true positives.
        gt_image: The image number of each ground-truth item.
        threshold: The lowest score that counts for precision, recall and F1.
    """

    def __init__(
        self, predictions: Iterable[Columns], hits: Columns, gt_image: np.ndarray, threshold: float
    ) -> None:
        threshold = lowest_passing_score(threshold)
        # Precision is needed only at these scores, which are called levels.
        self._levels = np.unique(np.append(hits["score"], threshold))
        self._threshold_level = int(np.searchsorted(self._levels, threshold))
        self._gt_image = gt_image
        self._hits = _count_by_level([hits], self._levels)
        self._predictions = _count_by_level(predictions, self._levels)
        self._last_weights: np.ndarray | None = None

    def _update_counts(self, weights: np.ndarray) -> None:
        """Count the weighted items, unless the last call has done so for the same weights."""
        if weights is self._last_weights:
            return
        self._last_weights = weights
        self._num_gt = float(weights[self._gt_image].sum())
        self._num_hits = self._at_or_above_each_level(self._hits, weights)
        self._num_predicted = self._at_or_above_each_level(self._predictions, weights)

    def _at_or_above_each_level(self, cells: Columns, weights: np.ndarray) -> np.ndarray:
        cell_weights = weights[cells["image"]] * cells["count"]
        counts = np.bincount(cells["level"], cell_weights, len(self._levels))
        return counts[::-1].cumsum()[::-1]

    def average_precision(self, weights: np.ndarray) -> float | None:
        """Return the sum, over distinct scores, of the precision times the gain in recall.

        Predictions with equal scores enter together, so their order does not matter.
        """
        self._update_counts(weights)
        gains = -np.diff(self._num_hits, append=0)
        rising = gains > 0
        precision = self._num_hits[rising] / self._num_predicted[rising]
        return _ratio((precision * gains[rising]).sum(), self._num_gt)

    def precision(self, weights: np.ndarray) -> float | None:
        """Return the share of true positives among the predictions that reach the threshold."""
        self._update_counts(weights)
        level = self._threshold_level
        return _ratio(self._num_hits[level], self._num_predicted[level])

    def recall(self, weights: np.ndarray) -> float | None:
        """Return the share of ground-truth items that are hit at the threshold."""
        self._update_counts(weights)
        return _ratio(self._num_hits[self._threshold_level], self._num_gt)

    def f1(self, weights: np.ndarray) -> float | None:
        """Return 2 * true positives / (predictions + ground-truth items), at the threshold."""
        self._update_counts(weights)
        level = self._threshold_level
        return _ratio(2 * self._num_hits[level], self._num_predicted[level] + self._num_gt)


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _count_by_level(tables: Iterable[Columns], levels: np.ndarray) -> Columns:
    """Return the "count" of rows for each "image" and "level", the highest that a row reaches.

    Rows below the lowest level are dropped. The many low scores of an image share a few levels,
    so the result is much shorter than the tables, which keeps the bootstrap fast.
    """
    keys = [np.zeros(0, dtype=np.int64)]
    counts = [np.zeros(0, dtype=np.int64)]
    for table in tables:
        kept = table["score"] >= levels[0]
        level = np.searchsorted(levels, table["score"][kept], side="right") - 1
        row_keys = table["image"][kept].astype(np.int64) * len(levels) + level
        table_keys, table_counts = np.unique(row_keys, return_counts=True)
        keys.append(table_keys)
        counts.append(table_counts)
    image, level = np.divmod(np.concatenate(keys), len(levels))
    return {"image": image, "level": level, "count": np.concatenate(counts)}
