"""Find out why each ground-truth triplet was missed. docs/analysis.md defines the causes.

Shapes: T ground-truth triplets, R predicted triplets, N predicted boxes.
"""

from dataclasses import dataclass

import numpy as np

from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, iterate_with_progress
from ..graph import SceneGraph
from ..metrics.batch import FlatGraphs, TripletRows
from ..metrics.matching import NEVER, iou, union_boxes
from ..metrics.protocols.base import MIN_IOU
from ..utils.errors import InputError

HIT, NOT_FOUND, WRONG_CLASS, NOT_PROPOSED, WRONG_PREDICATE, TOO_LOW, NOT_IN_FILE = range(7)
CAUSES = (
    "hit",
    "subject or object not found",
    "wrong class",
    "pair not proposed",
    "wrong predicate",
    "ranked too low",
    "pair not in the file",
)


@dataclass
class ImageDiagnosis:
    """How the predictions for one image match its ground-truth triplets.

    Attributes:
        rows: The R predictions: each pair with its best predicate, by descending score.
        hits: (T, R) whether each prediction hits each ground-truth triplet.
        ranks: (T,) the first row that hits, from 0, or NEVER.
        pred_predicates: (T,) the predicate of the row whose boxes match the ground-truth pair
            best, or -1 if no row's boxes match it.
        miss_causes: (T,) the index into CAUSES that applies if the triplet is beyond the cut-off.
    """

    rows: TripletRows
    hits: np.ndarray
    ranks: np.ndarray
    pred_predicates: np.ndarray
    miss_causes: np.ndarray

    def causes(self, k: int) -> np.ndarray:
        """Return (T,) indices into CAUSES, when only the top `k` rows count."""
        return np.where(self.ranks < k, HIT, self.miss_causes)


@dataclass
class RunDiagnosis:
    """How one prediction file matches the T ground-truth triplets of a whole dataset.

    Attributes:
        gt_predicates: (T,) each triplet's predicate.
        pred_predicates: (T,) as in `ImageDiagnosis`.
        pair_ids: (T,) a number that triplets share if they are on the same pair of the same image.
        causes: (T,) indices into CAUSES.
        has_phrase: (T,) whether two predicted boxes of the right classes have the right union.
    """

    run: Run
    gt_predicates: np.ndarray
    pred_predicates: np.ndarray
    pair_ids: np.ndarray
    causes: np.ndarray
    has_phrase: np.ndarray

    @property
    def predicts_a_true_predicate(self) -> np.ndarray:
        """(T,) whether the prediction for each triplet's pair is any of that pair's predicates."""
        return np.isin(self.pair_ids, self.pair_ids[self.pred_predicates == self.gt_predicates])


def pairwise_iou(a: np.ndarray, b: np.ndarray, extra: int) -> np.ndarray:
    """Return (len(a), len(b)) the IoU of every two boxes. A box is x2 - x1 + `extra` wide."""
    return iou(a.repeat(len(b), axis=0), np.tile(b, (len(a), 1)), extra).reshape(len(a), len(b))


def diagnose_image(truth: SceneGraph, prediction: SceneGraph, limit: int | None) -> ImageDiagnosis:
    """Match one image as the graph-constrained recalls do, and give each miss its cause.

    Args:
        truth, prediction: The image's graphs, with the same ids and units.
        limit: How many triplets per image the file keeps: 0 for all, or None if unknown.
    """
    gt_boxes, extra = _gt_boxes(truth)
    box_iou = pairwise_iou(gt_boxes, prediction.boxes, extra)
    same_class_iou = box_iou * (truth.labels[:, None] == prediction.labels)
    rows = FlatGraphs([prediction]).best_per_pair
    rows = rows[np.argsort(-rows.scores, kind="stable")]
    subjects, objects, predicates = truth.relations.T
    pair_iou = np.minimum(
        same_class_iou[subjects][:, rows.subjects], same_class_iou[objects][:, rows.objects]
    )
    pair_matches = pair_iou >= MIN_IOU
    hits = pair_matches & (predicates[:, None] == rows.predicates) & (rows.scores > 0)
    is_hit = hits.any(axis=1)
    has_pair = pair_matches.any(axis=1)

    def both_detected(ious: np.ndarray) -> np.ndarray:
        """Return (T,) whether the subject and the object each have a predicted box of their own."""
        on_subject = ious[subjects] >= MIN_IOU
        on_object = ious[objects] >= MIN_IOU
        enough_boxes = ((on_subject | on_object).sum(axis=1) > 1) | (subjects == objects)
        return on_subject.any(axis=1) & on_object.any(axis=1) & enough_boxes

    num_boxes = len(prediction.boxes)
    is_complete = limit == 0 or len(rows) >= num_boxes * (num_boxes - 1)
    causes = np.select(
        [is_hit, has_pair, both_detected(same_class_iou), both_detected(box_iou)],
        [TOO_LOW, WRONG_PREDICATE, NOT_PROPOSED if is_complete else NOT_IN_FILE, WRONG_CLASS],
        default=NOT_FOUND,
    )
    ranks = np.full(len(predicates), NEVER)
    pred_predicates = np.full(len(predicates), -1)
    if len(rows):
        ranks[is_hit] = hits[is_hit].argmax(axis=1)
        pred_predicates[has_pair] = rows.predicates[pair_iou[has_pair].argmax(axis=1)]
    return ImageDiagnosis(rows, hits, ranks, pred_predicates, causes)


def diagnose_run(truth: SceneGraphDataset, run: Run, k: int) -> RunDiagnosis:
    """Diagnose every image that has a ground-truth triplet, when the top `k` predictions count."""
    per_image = []
    num_pairs = 0
    for gt in iterate_with_progress(truth):
        if len(gt.predicates):
            prediction = run.prediction_for(gt)
            diagnosis = diagnose_image(gt, prediction, run.limit)
            pair_ids = gt.triplet_pairs + num_pairs
            has_phrase = _has_phrase(gt, prediction)
            per_image.append(
                (
                    gt.predicates,
                    diagnosis.pred_predicates,
                    pair_ids,
                    diagnosis.causes(k),
                    has_phrase,
                )
            )
            num_pairs += len(gt.pairs)
    if not per_image:
        raise InputError(f"{truth.path} has no relation to recall")
    return RunDiagnosis(run, *map(np.concatenate, zip(*per_image)))


def _gt_boxes(truth: SceneGraph) -> tuple[np.ndarray, int]:
    """Return the boxes as the protocols see them, and what the protocols add to a box's width."""
    return (truth.boxes, 0) if truth.normalized else (FlatGraphs([truth]).clipped_boxes, 1)


def _has_phrase(truth: SceneGraph, prediction: SceneGraph) -> np.ndarray:
    """Return (T,) whether two predicted boxes of the right classes have each triplet's union."""
    gt_boxes, extra = _gt_boxes(truth)
    has_phrase = np.zeros(len(truth.pairs), dtype=bool)
    for row, pair in enumerate(truth.pairs):
        gt_union = union_boxes(*gt_boxes[pair, None])
        subjects, objects = (
            _possible_parts(gt_union, prediction, label, extra) for label in truth.labels[pair]
        )
        has_phrase[row] = _has_union(gt_union, prediction.boxes, subjects, objects, extra)
    return has_phrase[truth.triplet_pairs]


def _possible_parts(
    gt_union: np.ndarray, prediction: SceneGraph, label: int, extra: int
) -> np.ndarray:
    """Return the indices of a class's boxes that could be in a pair with the (1, 4) union.

    The boxes that are most like the union come first.
    """
    indices = np.flatnonzero(prediction.labels == label)
    boxes = prediction.boxes[indices]
    # A pair's union covers each of its boxes, so it matches no better than `gt_union` with one box.
    inside = np.hstack([np.maximum(boxes, gt_union)[:, :2], np.minimum(boxes, gt_union)[:, 2:]])
    area_outside = _areas(boxes, extra) - _areas(inside, extra)
    is_possible = area_outside <= _areas(gt_union, extra) / MIN_IOU - _areas(gt_union, extra)
    order = np.argsort(area_outside - _areas(inside, extra))
    return indices[order[is_possible[order]]]


def _areas(boxes: np.ndarray, extra: int) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2] + extra).clip(min=0).prod(axis=1)


def _has_union(
    gt_union: np.ndarray, boxes: np.ndarray, subjects: np.ndarray, objects: np.ndarray, extra: int
) -> bool:
    """Return whether one of the `subjects` and another of the `objects` have the (1, 4) union."""
    # The first few subjects usually settle it, so they are tried in groups of growing size.
    group_ends = [end for end in (1, 8, 64, 256, 1024) if end < len(subjects)]
    for group in np.split(subjects, group_ends):
        firsts = group.repeat(len(objects))
        seconds = np.tile(objects, len(group))
        unions = union_boxes(boxes[firsts], boxes[seconds])[firsts != seconds]
        if (pairwise_iou(gt_union, unions, extra) >= MIN_IOU).any():
            return True
    return False
