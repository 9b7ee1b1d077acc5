"""Recall, average precision and bootstrap confidence intervals.

A metric is a function of one weight for each image. Weights of 1 give the reported value, and a
bootstrap sample weights each image by how often it was drawn. The weights have one extra entry at
the end, which is always 1. It serves the images that the ground truth lacks, whose number is -1.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from .tally import Columns, Tally

Metric = Callable[[np.ndarray], float | None]  # Maps image weights to a value; None is undefined.
GroupMetric = Callable[[np.ndarray], np.ndarray]  # Gives a value for each class or predicate.

BOOTSTRAP_SAMPLES = 1000


def unit_weights(num_images: int) -> np.ndarray:
    """Return the weights under which every image counts once."""
    return np.ones(num_images + 1)


def undefined(weights: np.ndarray) -> None:
    """Stand in for a metric that cannot be computed from the input."""
    return None


def _divide_or_zero(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(np.shape(part)), where=whole > 0)


def _cache_last_call(function: GroupMetric) -> GroupMetric:
    """Reuse the result while the weights are the same array, as many metrics read one result."""
    last: dict[str, np.ndarray] = {}

    def cached(weights: np.ndarray) -> np.ndarray:
        if last.get("weights") is not weights:
            last.update(weights=weights, result=function(weights))
        return last["result"]

    return cached


class Recall:
    """The share of ground-truth items that are hit, in each group. An empty group has 0.

    Args:
        image: (n,) the image number of each ground-truth item.
        group: (n,) the group of each item, such as its predicate. By default all form one group.
        num_groups: The number of groups.
    """

    def __init__(self, image: np.ndarray, group: np.ndarray | int = 0, num_groups: int = 1) -> None:
        # A cell holds the items of one group in one image.
        keys = image.astype(np.int64) * num_groups + group
        cells, self._item_cell, self._sizes = np.unique(
            keys, return_inverse=True, return_counts=True
        )
        self._cell_image, self._cell_group = np.divmod(cells, max(num_groups, 1))
        self._num_groups = num_groups

    def _ratio(self, part: np.ndarray, whole: np.ndarray | int, weights: np.ndarray) -> np.ndarray:
        cell_weights = weights[self._cell_image]
        return _divide_or_zero(
            np.bincount(self._cell_group, cell_weights * part, self._num_groups),
            np.bincount(self._cell_group, cell_weights * whole, self._num_groups),
        )

    def _hits_per_cell(self, hit: np.ndarray) -> np.ndarray:
        return np.bincount(self._item_cell[hit], minlength=len(self._sizes))

    def mean_of_images(self, hit: np.ndarray) -> GroupMetric:
        """Return the mean of the images' recalls. `hit` is an (n,) mask of the items."""
        return _cache_last_call(partial(self._ratio, self._hits_per_cell(hit) / self._sizes, 1))

    def pooled(self, hit: np.ndarray) -> GroupMetric:
        """Return all hits divided by all items. `hit` is an (n,) mask of the items."""
        return _cache_last_call(partial(self._ratio, self._hits_per_cell(hit), self._sizes))


def mean(values: GroupMetric) -> Metric:
    """Return the mean over the groups, which for a single group is its value."""
    return lambda weights: float(values(weights).mean()) if values(weights).size else None


def by_name(
    key: str, values: GroupMetric, names: Sequence[str], gt_groups: np.ndarray
) -> dict[str, Metric]:
    """Return one metric for each group, under the key "`key`/name".

    `gt_groups` is the group of each ground-truth item. A group without any is undefined.
    """

    def value(index: int, weights: np.ndarray) -> float:
        return float(values(weights)[index])

    has_items = np.bincount(gt_groups, minlength=len(names)) > 0
    return {
        f"{key}/{name}": partial(value, index) if has_items[index] else undefined
        for index, name in enumerate(names)
    }


def weighted_sum(metrics: Mapping[str, Metric], factors: Mapping[str, float]) -> Metric:
    """Return the sum of the metrics that `factors` names, each times its factor. None adds 0."""
    return lambda weights: sum(f * (metrics[key](weights) or 0) for key, f in factors.items())


class AveragePrecision:
    """The all-point interpolated AP of each group.

    Detections with equal scores rank by image, and then in the order in which they were given.

    Args:
        tally, table: The detections are the tally's table of this name, which was filled by
            `Tally.add_detections` and has a column "score".
        positive: The name of the column that marks the true positives.
        gt: The "image" and the "group" of each ground-truth item.
        num_groups: The number of groups.

    Attributes:
        values: The AP of each group, as a function of the image weights.
        has_detections: (num_groups,) whether each group was predicted at all.
    """

    def __init__(
        self, tally: Tally, table: str, positive: str, gt: Columns, num_groups: int
    ) -> None:
        self._gt = gt
        self._num_groups = num_groups
        self._ranked = []
        self.has_detections = np.zeros(num_groups, dtype=bool)
        for group in range(num_groups):
            rows = tally.group(table, group)
            self.has_detections[group] = len(rows["image"]) > 0
            # What ranks below the last true positive cannot change the AP.
            lowest = rows["score"][rows[positive]].min(initial=np.inf)
            kept = np.flatnonzero(rows["score"] >= lowest)
            order = kept[np.argsort(-rows["score"][kept], kind="stable")]
            self._ranked.append((rows["image"][order], np.flatnonzero(rows[positive][order])))
        self.values = _cache_last_call(self._compute)

    def gt_counts(self, weights: np.ndarray) -> np.ndarray:
        """Return the weighted number of ground-truth items in each group."""
        return np.bincount(self._gt["group"], weights[self._gt["image"]], self._num_groups)

    def _compute(self, weights: np.ndarray) -> np.ndarray:
        areas = np.zeros(self._num_groups)
        for group, (image, positives) in enumerate(self._ranked):
            ranked_weights = weights[image]
            gains = ranked_weights[positives]
            precision = _divide_or_zero(gains.cumsum(), ranked_weights.cumsum()[positives])
            areas[group] = (np.maximum.accumulate(precision[::-1])[::-1] * gains).sum()
        return _divide_or_zero(areas, self.gt_counts(weights))

    def weighted_mean(self, weights: np.ndarray) -> float:
        """Return wmAP: the mean AP, with each group weighted by its ground-truth items."""
        counts = self.gt_counts(weights)
        return float(_divide_or_zero((self.values(weights) * counts).sum(), counts.sum()))


def bootstrap(metrics: Mapping[str, Metric], num_images: int, seed: int) -> dict[str, list[float]]:
    """Return each metric's 95% confidence interval as [low, high], by the percentile bootstrap.

    The images are sampled with replacement. A metric that is undefined in every sample is left out.
    """
    rng = np.random.default_rng(seed)
    values: dict[str, list[float]] = {key: [] for key in metrics}
    for _ in range(BOOTSTRAP_SAMPLES):
        drawn = rng.integers(num_images, size=num_images)
        weights = np.bincount(drawn, minlength=num_images + 1).astype(float)
        weights[-1] = 1
        for key, metric in metrics.items():
            if (value := metric(weights)) is not None:
                values[key].append(value)
    return {key: np.percentile(x, [2.5, 97.5]).tolist() for key, x in values.items() if x}
