"""From all that a model scores to the few boxes and triplets that are worth showing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..graph import SceneGraph
from .adjustment import adjustment_factors

# Two boxes are one object from this IoU, within a class and across classes.
SAME_CLASS_IOU, ANY_CLASS_IOU = 0.5, 0.8
# So is a box with this share of it inside a better one of its class.
CONTAINED = 0.9
# A rare predicate says more, so a triplet is worth its score over its frequency to this power.
RARITY = 0.4


def distinct_boxes(
    boxes: np.ndarray, labels: np.ndarray, scores: np.ndarray, threshold: float
) -> np.ndarray:
    """The rows that reach `threshold` and repeat no better box, best first."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    order, kept = np.argsort(-scores, kind="stable"), list[int]()
    for row in order[(scores[order] >= threshold) & (areas[order] > 0)].tolist():
        low = np.maximum(boxes[kept, :2], boxes[row, :2])
        shared = (np.minimum(boxes[kept, 2:], boxes[row, 2:]) - low).clip(min=0).prod(axis=1)
        iou = shared / (areas[kept] + areas[row] - shared)
        near = (iou >= SAME_CLASS_IOU) | (shared >= CONTAINED * areas[row])
        if not ((iou >= ANY_CLASS_IOU) | (near & (labels[kept] == labels[row]))).any():
            kept.append(row)
    return np.array(kept, dtype=np.int64)


def best_triplets(
    graph: SceneGraph,
    top_k: int,
    threshold: float,
    counts: Sequence[int] | None = None,
    varied: bool = False,
) -> SceneGraph:
    """Of the triplets that reach `threshold`, `top_k` with at most one for each two objects.

    Args:
        top_k: with 0, all stay. Either way their order is kept.
        counts: of the predicates in training.
        varied: leave out a triplet within one class, and one whose two classes are related
            already, unless that was once and on two other objects.
    """
    assert graph.triplet_scores is not None
    rows: list[int] = np.flatnonzero(graph.triplet_scores >= threshold).tolist()
    if top_k:
        worth, ends = graph.triplet_scores, graph.relations[:, :2]
        worth = worth * adjustment_factors(counts, RARITY)[graph.predicates] if counts else worth
        candidates, rows = sorted(rows, key=lambda row: -worth[row]), []
        for row in candidates:
            objects, classes = set(ends[row]), set(graph.labels[ends[row]])
            alike = [set(ends[x]) for x in rows if set(graph.labels[ends[x]]) == classes]
            dull = len(classes) == 1 or len(alike) > 1 or any(objects & x for x in alike)
            if objects not in alike and not (varied and dull):
                rows.append(row)
            if len(rows) == top_k:
                break
        rows.sort()
    pairs, triplet_pairs = np.unique(graph.triplet_pairs[rows], return_inverse=True)
    probs, features = graph.predicate_probs, graph.pair_features
    return replace(
        graph,
        pairs=graph.pairs[pairs],
        predicate_probs=None if probs is None else probs[pairs],
        pair_features=None if features is None else features[pairs],
        triplet_pairs=triplet_pairs,
        predicates=graph.predicates[rows],
        triplet_scores=graph.triplet_scores[rows],
    )
