"""Matching predictions to true items, for every protocol. All in float64.

Labels are joined first, and overlaps are computed only for the few rows that agree in them.
"""

from typing import NamedTuple

import numpy as np

from .batch import Rows

NEVER = np.iinfo(np.int32).max  # the rank of a true item that nothing hits


class Candidates(NamedTuple):
    """Each true item with each prediction that has the same labels, as two lists of rows."""

    true: np.ndarray
    predicted: np.ndarray

    def where(self, mask: np.ndarray) -> "Candidates":
        return Candidates(self.true[mask], self.predicted[mask])


def join(true_keys: np.ndarray, predicted_keys: np.ndarray) -> Candidates:
    """All rows with equal keys, by prediction and then by true item."""
    order = np.argsort(true_keys, kind="stable")
    distinct, starts, sizes = np.unique(true_keys[order], return_index=True, return_counts=True)
    if not len(distinct):
        return Candidates(order, order)
    groups = np.searchsorted(distinct, predicted_keys).clip(max=len(distinct) - 1)
    rows = np.flatnonzero(distinct[groups] == predicted_keys)
    starts, sizes = starts[groups[rows]], sizes[groups[rows]]
    steps = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return Candidates(order[np.repeat(starts, sizes) + steps], np.repeat(rows, sizes))


def iou(a: np.ndarray, b: np.ndarray, extra: int) -> np.ndarray:
    """IoU of matching rows of two (n, 4) arrays, each side being x2 - x1 + `extra`."""

    def area(low: np.ndarray, high: np.ndarray, floor: float = -np.inf) -> np.ndarray:
        sides = np.maximum(high - low + extra, floor)
        return sides[:, 0] * sides[:, 1]

    inside = area(np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:]), floor=0)
    union = area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - inside
    return np.divide(inside, union, out=np.zeros_like(inside), where=inside > 0)


def relation_overlap(
    candidates: Candidates,
    true: tuple[np.ndarray, Rows],
    predicted: tuple[np.ndarray, Rows],
    *,
    extra: int,
    phrase: bool = False,
) -> np.ndarray:
    """The lesser of the subjects' and the objects' IoU or, for a `phrase`, that of the unions.

    `true` and `predicted` are each side's boxes and rows.
    """
    (s, o), (other_s, other_o) = (
        (boxes[rows.subjects[picked]], boxes[rows.objects[picked]])
        for (boxes, rows), picked in zip((true, predicted), candidates)
    )
    if phrase:
        return iou(_union(s, o), _union(other_s, other_o), extra)
    return np.minimum(iou(s, other_s, extra), iou(o, other_o, extra))


def _union(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.hstack([np.minimum(a[:, :2], b[:, :2]), np.maximum(a[:, 2:], b[:, 2:])])


def ranks_in_image(image: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Each row's place, from 0, among its image's by descending score. Ties keep their order.

    `image` must be sorted.
    """
    positions = np.arange(len(image))
    order = positions
    if ((scores[1:] > scores[:-1]) & (image[1:] == image[:-1])).any():  # files are often sorted
        order = np.lexsort((-scores, image))
    ranks = np.empty_like(positions)
    ranks[order] = positions - np.searchsorted(image, np.arange(image.max(initial=0) + 1))[image]
    return ranks


def first_hits(hits: Candidates, ranks: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` true items, the best rank that hits it. One row may hit several."""
    first = np.full(count, NEVER, dtype=np.int32)
    np.minimum.at(first, hits.true, ranks[hits.predicted].astype(np.int32))
    return first


def first_of_each(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """The position of each group's lowest entry by `keys`, and on ties of its earliest."""
    order = np.lexsort((*reversed(keys), groups))
    return order[np.flatnonzero(np.diff(groups[order], prepend=-1))]


def match_greedily(passing: Candidates, overlaps: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Which predictions are true positives, when none gets a second choice.

    By descending score, each takes the true item that it overlaps most, unless that is taken.
    `passing` are the candidates whose `overlaps` pass the threshold.
    """
    choices = passing.where(first_of_each(passing.predicted, -overlaps))
    positive = np.zeros(len(scores), dtype=bool)
    positive[choices.predicted[first_of_each(choices.true, -scores[choices.predicted])]] = True
    return positive


def claim_in_order(
    passing: Candidates, overlaps: np.ndarray, ranks: np.ndarray, count: int
) -> np.ndarray:
    """The rank that claims each true item, when each row takes the best one that is still free."""
    order = np.lexsort((-overlaps, ranks[passing.predicted]))
    claimed_by: dict[int, int] = {}
    used = set()
    for true, predicted in zip(passing.true[order].tolist(), passing.predicted[order].tolist()):
        if true not in claimed_by and predicted not in used:
            claimed_by[true] = predicted
            used.add(predicted)
    claims = np.array(list(claimed_by.items()), dtype=np.int64).reshape(-1, 2)
    return first_hits(Candidates(*claims.T), ranks, count)
