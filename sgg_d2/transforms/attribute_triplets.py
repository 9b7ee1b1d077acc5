"""Open Images' way to state an attribute: a triplet "box is attribute" on two equal boxes."""

import numpy as np

from ..graph import SceneGraph
from ..vocabulary import Vocabulary

IS = "is"


def vocabulary_with_is(vocabulary: Vocabulary) -> Vocabulary:
    """With the attributes as further object classes, and "is" as a further predicate."""
    if not vocabulary.attributes:
        return vocabulary
    return vocabulary.union(Vocabulary(vocabulary.attributes, [IS]))


def with_is_rows(graph: SceneGraph, names: Vocabulary) -> SceneGraph:
    """The graph in triplet form and in `names`, with a box and a triplet for each attribute.

    Such a triplet scores the attribute's score times its box's.
    """
    graph = graph.with_vocabulary(names)
    box_scores = np.ones(len(graph.boxes)) if graph.scores is None else graph.scores
    relations, scores = graph.relations, graph.triplet_scores
    pairs, predicates, probs = graph.triplet_pairs, graph.predicates, graph.predicate_probs
    if probs is not None and len(probs) and not len(relations):  # only pairs: their best predicates
        pairs, predicates, scores = np.arange(len(probs)), probs[:, :-1].argmax(axis=1), None
        relations = np.column_stack([graph.pairs, predicates])
    if scores is None:
        scores = graph.implied_scores(pairs, predicates)

    owners, attributes = graph.attributes.T
    own_scores = 1.0 if graph.attribute_scores is None else graph.attribute_scores
    copies = len(graph.boxes) + np.arange(len(owners))
    is_rows = np.column_stack([owners, copies, names.ids("predicates", [IS] * len(owners))])
    classes = names.ids("objects", [names.attributes[i] for i in attributes])
    about = ("image_id", "width", "height", "normalized", "verified_labels")
    return SceneGraph.from_relations(
        np.concatenate([relations, is_rows]),
        vocabulary=names,
        boxes=np.concatenate([graph.boxes, graph.boxes[owners]]),
        labels=np.concatenate([graph.labels, classes]),
        triplet_scores=np.concatenate([scores, box_scores[owners] * own_scores]),
        **{name: getattr(graph, name) for name in about},
    )
