"""Match predictions to ground-truth items (triplets, boxes or attributes), in float64.

Labels are compared first, so that overlaps are computed only for the few rows whose labels agree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .batch import FlatGraphs, TripletRows

NEVER = np.iinfo(np.int32).max  # The rank of a ground-truth item that no prediction hits.

# Maps (n,) indices of ground-truth boxes and (n,) indices of predicted boxes to (n,) overlaps.
BoxOverlaps = Callable[[np.ndarray, np.ndarray], np.ndarray]


def row_mask(rows: np.ndarray, count: int) -> np.ndarray:
    """Return a (count,) mask that is true at the indices `rows`."""
    mask = np.zeros(count, dtype=bool)
    mask[rows] = True
    return mask


class Candidates(NamedTuple):
    """Possible matches: entry i joins ground-truth row `gt[i]` with predicted row `pred[i]`."""

    gt: np.ndarray
    pred: np.ndarray

    def select(self, index: np.ndarray) -> "Candidates":
        """Return the candidates that a mask or an array of positions picks."""
        return Candidates(self.gt[index], self.pred[index])

    def pred_mask(self, num_pred: int) -> np.ndarray:
        """Return (num_pred,) whether each predicted row is in one of the candidates."""
        return row_mask(self.pred, num_pred)


@dataclass
class TripletMatches:
    """The matches behind a protocol's main recall, on one batch.

    Attributes:
        counted: (T,) the rows of the batch's ground-truth triplets that the protocol counts.
        pred: The predicted graphs, with the boxes and labels that the protocol uses.
        pred_rows: The R predicted triplets that compete.
        hits: Joins positions in `counted` with the `pred_rows` that hit them, at any rank.
        box_overlaps: How the protocol compares two boxes.
        min_score: A prediction with a lower score cannot hit.
    """

    counted: np.ndarray
    pred: FlatGraphs
    pred_rows: TripletRows
    hits: Candidates
    box_overlaps: BoxOverlaps
    min_score: float = -np.inf

    @cached_property
    def pred_ranks(self) -> np.ndarray:
        """(R,) each prediction's rank within its image, from 0."""
        return ranks_in_image(self.pred_rows.image, self.pred_rows.scores)

    @cached_property
    def gt_ranks(self) -> np.ndarray:
        """(T,) the best rank that hits each counted triplet, or NEVER."""
        return first_hit_ranks(self.hits, self.pred_ranks, len(self.counted))


def join(gt_keys: np.ndarray, pred_keys: np.ndarray) -> Candidates:
    """Pair up all rows with equal keys, ordered by prediction and then by ground-truth row."""
    order = np.argsort(gt_keys, kind="stable")
    distinct, starts, sizes = np.unique(gt_keys[order], return_index=True, return_counts=True)
    if not len(distinct):
        return Candidates(order, order)
    groups = np.searchsorted(distinct, pred_keys).clip(max=len(distinct) - 1)
    pred_rows = np.flatnonzero(distinct[groups] == pred_keys)
    starts = starts[groups[pred_rows]]
    sizes = sizes[groups[pred_rows]]
    offsets = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return Candidates(order[np.repeat(starts, sizes) + offsets], np.repeat(pred_rows, sizes))


def iou(a: np.ndarray, b: np.ndarray, extra: int) -> np.ndarray:
    """Return (n,) the IoU of each box in `a` with the box in the same row of `b`.

    Args:
        a, b: (n, 4) x1, y1, x2, y2.
        extra: A box is x2 - x1 + `extra` wide. Protocols that count both end pixels pass 1.
    """

    def area(low: np.ndarray, high: np.ndarray, floor: float = -np.inf) -> np.ndarray:
        sides = np.maximum(high - low + extra, floor)
        return sides[:, 0] * sides[:, 1]

    inside = area(np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:]), floor=0)
    union = area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - inside
    return np.divide(inside, union, out=np.zeros_like(inside), where=inside > 0)


def pairwise_iou(a: np.ndarray, b: np.ndarray, extra: int) -> np.ndarray:
    """Return (len(a), len(b)) the IoU of every two boxes. A box is x2 - x1 + `extra` wide."""
    return iou(a.repeat(len(b), axis=0), np.tile(b, (len(a), 1)), extra).reshape(len(a), len(b))


def iou_by_index(gt_boxes: np.ndarray, pred_boxes: np.ndarray, extra: int) -> BoxOverlaps:
    """Return a function that gives the `iou` of the boxes at the given indices."""
    return lambda gt, pred: iou(gt_boxes[gt], pred_boxes[pred], extra)


def union_boxes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return (n, 4) the smallest box around each box in `a` and the box in the same row of `b`."""
    return np.hstack([np.minimum(a[:, :2], b[:, :2]), np.maximum(a[:, 2:], b[:, 2:])])


def triplet_overlaps(
    candidates: Candidates,
    gt_boxes: np.ndarray,
    gt_rows: TripletRows,
    pred_boxes: np.ndarray,
    pred_rows: TripletRows,
    *,
    extra: int,
    phrase: bool = False,
) -> np.ndarray:
    """Return each candidate's overlap: the lesser of the subjects' IoU and the objects' IoU.

    With `phrase`, it is the IoU of the two union boxes instead. `extra` is as in `iou`.
    """
    gt_subjects = gt_boxes[gt_rows.subjects[candidates.gt]]
    gt_objects = gt_boxes[gt_rows.objects[candidates.gt]]
    pred_subjects = pred_boxes[pred_rows.subjects[candidates.pred]]
    pred_objects = pred_boxes[pred_rows.objects[candidates.pred]]
    if phrase:
        gt_unions = union_boxes(gt_subjects, gt_objects)
        return iou(gt_unions, union_boxes(pred_subjects, pred_objects), extra)
    return np.minimum(iou(gt_subjects, pred_subjects, extra), iou(gt_objects, pred_objects, extra))


def ranks_in_image(image: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each row's rank within its image, from 0 for the highest score. Ties keep their order.

    `image` must be sorted.
    """
    order = positions = np.arange(len(image))
    # Files often list their rows best first, which saves the sort.
    if ((scores[1:] > scores[:-1]) & (image[1:] == image[:-1])).any():
        order = np.lexsort((-scores, image))
    image_starts = np.searchsorted(image, np.arange(image.max(initial=0) + 1))
    ranks = np.empty_like(positions)
    ranks[order] = positions - image_starts[image]
    return ranks


def first_hit_ranks(hits: Candidates, ranks: np.ndarray, num_gt: int) -> np.ndarray:
    """Return (num_gt,) the best of the `ranks` that hit each ground-truth item, or NEVER.

    One prediction may hit several items.
    """
    first = np.full(num_gt, NEVER, dtype=np.int32)
    np.minimum.at(first, hits.gt, ranks[hits.pred].astype(np.int32))
    return first


def argmin_per_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the position of the lowest value in each group. A tie goes to the earliest."""
    order = np.lexsort((values, groups))
    return order[np.flatnonzero(np.diff(groups[order], prepend=-1))]


def match_greedily(matches: Candidates, overlaps: np.ndarray, scores: np.ndarray) -> Candidates:
    """Return the matches that are true positives, when no prediction gets a second choice.

    In order of descending score, each prediction claims the ground-truth item that it overlaps
    most. If that item is taken, the prediction is a false positive.

    Args:
        matches: The candidates whose overlap passes the threshold.
        overlaps: The overlap of each of the `matches`.
        scores: The score of every prediction.
    """
    choices = matches.select(argmin_per_group(matches.pred, -overlaps))
    return choices.select(argmin_per_group(choices.gt, -scores[choices.pred]))


def match_with_second_choice(
    matches: Candidates, overlaps: np.ndarray, ranks: np.ndarray
) -> Candidates:
    """Return the matches that are true positives, when a prediction may take a second choice.

    In order of `ranks`, each prediction claims the item that it overlaps most among those that are
    still free. `matches` and `overlaps` are as in `match_greedily`.
    """
    order = np.lexsort((-overlaps, ranks[matches.pred]))
    claimed_by: dict[int, int] = {}
    used = set()
    for gt_row, pred_row in zip(matches.gt[order].tolist(), matches.pred[order].tolist()):
        if gt_row not in claimed_by and pred_row not in used:
            claimed_by[gt_row] = pred_row
            used.add(pred_row)
    claims = np.array(list(claimed_by.items()), dtype=np.int64).reshape(-1, 2)
    return Candidates(*claims.T)
