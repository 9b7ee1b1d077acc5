"""Figures as functions of a weight for each image: all 1 for the result, drawn for its interval.

Weights have one more entry at the end, always 1, for the images that the truth lacks (number -1).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from .tally import Table, Tally

Metric = Callable[[np.ndarray], float | None]
ByGroup = Callable[[np.ndarray], np.ndarray]

BOOTSTRAP_SAMPLES = 1000


def undefined(weights: np.ndarray) -> None:
    return None


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.zeros(np.shape(part)), where=whole > 0)


def once_per_weights(function: ByGroup) -> ByGroup:
    """Several figures read one array of per-class values."""
    last: list = [None, None]

    def remembered(weights: np.ndarray) -> np.ndarray:
        if last[0] is not weights:
            last[:] = weights, function(weights)
        return last[1]

    return remembered


class Recall:
    """Shares of true items that are hit, within each of `count` groups. An empty group has 0."""

    def __init__(self, image: np.ndarray, group: np.ndarray | int = 0, count: int = 1) -> None:
        keys = image.astype(np.int64) * count + group
        cells, cell, self._sizes = np.unique(keys, return_inverse=True, return_counts=True)
        self._image, self._group = np.divmod(cells, max(count, 1))
        self._cell, self._count = cell, count

    def _ratio(self, part: np.ndarray, whole: np.ndarray | int, weights: np.ndarray) -> np.ndarray:
        weights = weights[self._image]
        sums = (np.bincount(self._group, weights * x, self._count) for x in (part, whole))
        return _share(*sums)

    def _hits(self, hit: np.ndarray) -> np.ndarray:
        return np.bincount(self._cell[hit], minlength=len(self._sizes))

    def mean_of_images(self, hit: np.ndarray) -> ByGroup:
        return once_per_weights(partial(self._ratio, self._hits(hit) / self._sizes, 1))

    def pooled(self, hit: np.ndarray) -> ByGroup:
        return once_per_weights(partial(self._ratio, self._hits(hit), self._sizes))


def mean(values: ByGroup) -> Metric:
    """The mean over groups, which for a single group is its value."""
    return lambda weights: float(values(weights).mean()) if values(weights).size else None


def by_name(key: str, values: ByGroup, names: Sequence[str]) -> dict[str, Metric]:
    def value(index: int, weights: np.ndarray) -> float:
        return float(values(weights)[index])

    return {f"{key}/{name}": partial(value, index) for index, name in enumerate(names)}


def weighted_sum(metrics: Mapping[str, Metric], factors: Mapping[str, float]) -> Metric:
    return lambda weights: sum(f * (metrics[key](weights) or 0) for key, f in factors.items())


class AveragePrecision:
    """All-point interpolated AP of each of `count` groups.

    `name` is a table of detections with "score" and `positive`; `truth` has the true items'
    "image" and "group". Equal scores rank by image, and then as they were given.
    """

    def __init__(self, tally: Tally, name: str, positive: str, truth: Table, count: int) -> None:
        self._truth, self._count = truth, count
        self._ranked = []
        self.predicted = np.zeros(count, dtype=bool)
        for group in range(count):
            rows = tally.group(name, group)
            self.predicted[group] = len(rows["image"]) > 0
            # What ranks below the last true positive cannot matter.
            lowest = rows["score"][rows[positive]].min(initial=np.inf)
            kept = np.flatnonzero(rows["score"] >= lowest)
            order = kept[np.argsort(-rows["score"][kept], kind="stable")]
            self._ranked.append((rows["image"][order], np.flatnonzero(rows[positive][order])))
        self.values = once_per_weights(self._values)

    def sizes(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self._truth["group"], weights[self._truth["image"]], self._count)

    def _values(self, weights: np.ndarray) -> np.ndarray:
        areas = np.zeros(self._count)
        for group, (image, positives) in enumerate(self._ranked):
            ranked = weights[image]
            gains = ranked[positives]
            precision = _share(gains.cumsum(), ranked.cumsum()[positives])
            areas[group] = (np.maximum.accumulate(precision[::-1])[::-1] * gains).sum()
        return _share(areas, self.sizes(weights))

    def weighted_mean(self, weights: np.ndarray) -> float:
        sizes = self.sizes(weights)
        return float(_share((self.values(weights) * sizes).sum(), sizes.sum()))


def bootstrap(metrics: Mapping[str, Metric], images: int, seed: int) -> dict[str, list[float]]:
    """Each figure's 95% percentile interval, over samples of the images with replacement."""
    rng = np.random.default_rng(seed)
    values: dict[str, list[float]] = {key: [] for key in metrics}
    for _ in range(BOOTSTRAP_SAMPLES):
        weights = np.bincount(rng.integers(images, size=images), minlength=images + 1).astype(float)
        weights[-1] = 1
        for key, metric in metrics.items():
            if (value := metric(weights)) is not None:
                values[key].append(value)
    return {key: np.percentile(x, [2.5, 97.5]).tolist() for key, x in values.items() if x}
