"""The recalls of the paper's Visual Genome evaluator. docs/evaluation.md defines them."""

import numpy as np

from ..errors import InputError
from ..graph import SceneGraph
from ..reference import clipped_boxes, kept_relations
from .matching import constrained_ranking, first_hits, same_labels

CUTOFFS = (20, 50, 100)
KEYS = tuple(f"{variant}/R@{k}" for variant in ("motifs", "imp") for k in CUTOFFS)


def image_recalls(truth: SceneGraph, prediction: SceneGraph | None) -> list[float] | None:
    """One image's value for each of KEYS, or None if it has no true relation to recall."""
    relations = kept_relations(truth)
    if not len(relations):
        return None
    if prediction is None:
        return [0.0] * len(KEYS)
    if truth.normalized or prediction.normalized:
        raise InputError("this protocol needs boxes in pixels, and these are normalised")

    ranked, scores = constrained_ranking(prediction)
    ranked, scores = ranked[: max(CUTOFFS)], scores[: max(CUTOFFS)]
    true_boxes, boxes = clipped_boxes(truth), prediction.boxes
    candidates = same_labels(truth.labels, relations, prediction.labels, ranked)

    # motifs: every listed relation counts, and rows without a positive score do not.
    positive = scores[candidates[1]] > 0
    scored = (candidates[0][positive], candidates[1][positive])
    motifs = first_hits(true_boxes, relations, boxes, ranked, scored)

    # imp: a pair's last relation alone counts, and boxes are cut to whole pixels.
    last = list({(s, o): row for row, (s, o, _) in enumerate(relations.tolist())}.values())
    imp = first_hits(np.trunc(true_boxes), relations, np.trunc(boxes), ranked, candidates)[last]
    return [np.count_nonzero(hits < k) / len(hits) for hits in (motifs, imp) for k in CUTOFFS]
