"""Ranking predicted triplets, and finding where each true one is first hit. All in float64."""

import numpy as np

from ..graph import SceneGraph

NEVER = np.iinfo(np.int64).max  # the rank of a true triplet that nothing hits


def iou_inclusive(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """IoU of matching rows of two (n, 4) arrays, each side being x2 - x1 + 1."""
    overlap = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2]) + 1).clip(min=0)
    inside = overlap.prod(axis=1)
    union = (a[:, 2:] - a[:, :2] + 1).prod(axis=1) + (b[:, 2:] - b[:, :2] + 1).prod(axis=1) - inside
    return np.divide(inside, union, out=np.zeros_like(inside), where=inside > 0)


def constrained_ranking(graph: SceneGraph) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's best predicate, best pair first. Ties keep the order of the pairs.

    Returns:
        (n, 3) subject index, object index and predicate; (n,) triplet scores.
    """
    box_scores = np.ones(len(graph.boxes)) if graph.scores is None else graph.scores
    pair_scores = box_scores[graph.pairs[:, 0]] * box_scores[graph.pairs[:, 1]]
    if graph.predicate_probs is not None and graph.predicate_probs[:, :-1].size:
        probs = graph.predicate_probs[:, :-1]
        relations = np.column_stack([graph.pairs, probs.argmax(axis=1)])
        scores = pair_scores * probs.max(axis=1)
    else:  # only triplets: each pair's best one stands for it
        rows, scores = graph.triplet_pairs, pair_scores[graph.triplet_pairs]
        scores = scores if graph.triplet_scores is None else graph.triplet_scores
        order = np.lexsort((graph.predicates, -scores, rows))
        best = order[np.unique(rows[order], return_index=True)[1]]
        relations, scores = graph.relations[best], scores[best]
    order = np.argsort(-scores, kind="stable")
    return relations[order], scores[order]


def same_labels(
    labels: np.ndarray, relations: np.ndarray, other_labels: np.ndarray, others: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of two (n, 3) lists of relations that agree in subject, predicate and object."""
    agree = relations[:, 2, None] == others[:, 2]
    for end in (0, 1):
        agree &= labels[relations[:, end], None] == other_labels[others[:, end]]
    rows, other_rows = np.nonzero(agree)
    return rows, other_rows


def first_hits(
    true_boxes: np.ndarray,
    true_relations: np.ndarray,
    boxes: np.ndarray,
    ranked: np.ndarray,
    candidates: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """For each true relation, the 0-based rank of the first prediction that hits it, or NEVER.

    A hit is one of the `candidates` (from `same_labels`) with both IoUs at 0.5 or more. One
    prediction may hit several true relations.
    """
    rows, ranks = candidates
    hit = np.ones(len(rows), dtype=bool)
    for end in (0, 1):
        true_ends, ends = true_boxes[true_relations[rows, end]], boxes[ranked[ranks, end]]
        hit &= iou_inclusive(true_ends, ends) >= 0.5
    first = np.full(len(true_relations), NEVER)
    np.minimum.at(first, rows[hit], ranks[hit])
    return first
