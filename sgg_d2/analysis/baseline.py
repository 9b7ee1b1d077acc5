"""Freq+Overlap without torch, on the boxes of a file."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, true_graphs
from ..graph import SceneGraph
from .misses import overlaps

_KEPT = 100  # triplets of an image, as a test keeps by default


def freq_overlap(
    prior: np.ndarray, truth: SceneGraphDataset, run: Run, mode: str
) -> Iterator[SceneGraph]:
    """What the baseline predicts when it is given what `mode` gives. `prior` is by `run.names`."""
    for true in true_graphs(truth):
        given = true if mode in ("predcls", "forced") else run.of(true)
        scores = np.ones(len(given.boxes)) if given.scores is None else given.scores
        pairs = true.pairs[true.triplet_pairs]
        if mode != "forced":
            touching = overlaps(given.boxes, given.boxes, int(not true.normalized)) > 0
            np.fill_diagonal(touching, False)
            pairs = np.argwhere(touching)
        probs = prior[given.labels[pairs[:, 0]], given.labels[pairs[:, 1]], :-1]
        ranked = scores[pairs].prod(axis=1) * probs.max(axis=1)
        order = np.argsort(-ranked, kind="stable")
        order = order if mode == "forced" else order[ranked[order] > 0][:_KEPT]
        own = {key: getattr(given, key) for key in ("boxes", "labels", "attributes")}
        graph = SceneGraph.from_relations(
            np.column_stack([pairs, probs.argmax(axis=1)])[order],
            **own,
            attribute_scores=given.attribute_scores,
            scores=scores,
            triplet_scores=ranked[order],
            vocabulary=run.names,
        )
        yield replace(graph, image_id=true.image_id, normalized=true.normalized)
