"""From all that a model scores to the few boxes and triplets that are worth showing."""

from dataclasses import replace

import numpy as np

from ..graph import SceneGraph

# Two boxes are one object from this IoU, within a class and across classes.
SAME_CLASS_IOU, ANY_CLASS_IOU = 0.5, 0.8
# So is a box with this share of it inside another of its class, or of another inside it.
CONTAINED = 0.9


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
        near = (iou >= SAME_CLASS_IOU) | (shared >= CONTAINED * areas[kept].clip(max=areas[row]))
        if not ((iou >= ANY_CLASS_IOU) | (near & (labels[kept] == labels[row]))).any():
            kept.append(row)
    return np.array(kept, dtype=np.int64)


def best_triplets(graph: SceneGraph, top_k: int, threshold: float) -> SceneGraph:
    """Of triplets that are stored best first: one for each two objects, and each wording once.

    With a `top_k` of 0, every triplet that reaches `threshold` stays.
    """
    assert graph.triplet_scores is not None
    rows: list[int] = np.flatnonzero(graph.triplet_scores >= threshold).tolist()
    if top_k:
        candidates, rows, said = zip(rows, graph.relations[rows].tolist()), [], set[object]()
        for row, (s, o, predicate) in candidates:
            keys = {frozenset((s, o)), (graph.labels[s], predicate, graph.labels[o])}
            if len(rows) < top_k and said.isdisjoint(keys):
                rows.append(row)
                said |= keys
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
