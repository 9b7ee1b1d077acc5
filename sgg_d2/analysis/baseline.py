"""The Freq+Overlap baseline, computed without torch on the boxes of a prediction file."""

from collections.abc import Iterator

import numpy as np

from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, iterate_with_progress
from ..graph import SceneGraph, triplet_scores
from .misses import pairwise_iou
from .prior import SparsePrior

_TRIPLETS_PER_IMAGE = 100  # As many as a test keeps by default.


def freq_overlap(
    prior: SparsePrior, truth: SceneGraphDataset, run: Run, mode: str
) -> Iterator[SceneGraph]:
    """Yield the baseline's predictions: the most frequent predicate for each overlapping pair.

    Args:
        prior: The frequency prior, in the ids of `run.names`.
        truth: The ground truth. It gives the objects in predcls, and also the pairs in forced mode.
        run: Gives the objects in the other modes.
        mode: What the baseline is given.
    """
    best_predicates, best_probs = prior.best_predicates()
    for gt in iterate_with_progress(truth):
        given = gt if mode in ("predcls", "forced") else run.prediction_for(gt)
        box_scores = np.ones(len(given.boxes)) if given.scores is None else given.scores
        if mode == "forced":
            pairs = gt.pairs[gt.triplet_pairs]
        else:
            touching = pairwise_iou(given.boxes, given.boxes, extra=int(not gt.normalized)) > 0
            np.fill_diagonal(touching, False)
            pairs = np.argwhere(touching)
        classes = tuple(given.labels[pairs].T)
        scores = triplet_scores(box_scores, pairs, best_probs[classes])
        order = np.argsort(-scores, kind="stable")
        if mode != "forced":
            order = order[scores[order] > 0][:_TRIPLETS_PER_IMAGE]
        yield SceneGraph.from_relations(
            np.column_stack([pairs, best_predicates[classes]])[order],
            image_id=gt.image_id,
            normalized=gt.normalized,
            vocabulary=run.names,
            boxes=given.boxes,
            labels=given.labels,
            scores=box_scores,
            attributes=given.attributes,
            attribute_scores=given.attribute_scores,
            triplet_scores=scores[order],
        )
