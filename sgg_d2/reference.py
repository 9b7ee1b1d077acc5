"""What the paper's code does to labels on loading. Protocols do it too, and readers never."""

import numpy as np

from .graph import SceneGraph

# GQA generates these two for nearly every pair. The paper's Visual Genome loader discards them.
DISCARDED_PREDICATES = ("to the left of", "to the right of")


def kept_relations(graph: SceneGraph) -> np.ndarray:
    """(R, 3): the graph's relations, less those with a discarded predicate."""
    names = graph.names.predicates
    discarded = [names.index(name) for name in DISCARDED_PREDICATES if name in names]
    relations = graph.relations
    return relations[~np.isin(graph.predicates, discarded)] if discarded else relations
