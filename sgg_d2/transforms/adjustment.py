"""Logit adjustment (Menon et al., 2021): favouring rare predicates at test time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph import SceneGraph
from ..utils.errors import InputError, brief
from ..vocabulary import Vocabulary

MAX_STRENGTH = 5.0


def check_strength(strength: float) -> float:
    if not 0 <= strength <= MAX_STRENGTH:
        raise InputError(
            f"the logit adjustment is {brief(strength)}, and must be from 0 to {MAX_STRENGTH:g}"
        )
    return strength


def count_predicates(sets: Iterable[Iterable[SceneGraph]], vocabulary: Vocabulary) -> np.ndarray:
    """(K,): how often each of the vocabulary's predicates occurs, by name."""
    counts = np.zeros(len(vocabulary.predicates) + 1, dtype=np.int64)  # the last takes the others
    for graphs in sets:
        ids = None
        for graph in graphs:
            ids = graph.names.positions_in(vocabulary, "predicates") if ids is None else ids
            np.add.at(counts, ids[graph.predicates], 1)
    return counts[:-1]


def adjustment_factors(counts: Sequence[int] | np.ndarray, strength: float) -> np.ndarray:
    """(K + 1,), the largest being 1, and 0 for "no relation".

    A predicate that training never had gains nothing: nothing is known of it.
    """
    counts = np.asarray(counts, dtype=np.float64)
    factors = np.where(counts > 0, counts, counts.max(initial=1)) ** -strength
    return np.append(factors / factors.max(), 0)


def adjusted(probs: Any, factors: Any) -> Any:
    """(P, K + 1) arrays or tensors. A pair's predicates keep their sum, and "no relation" its own.

    So the adjustment changes which predicate wins, and not whether a pair is related.
    """
    weighted = probs * factors
    total = weighted.sum(1)[:, None]
    result = weighted / (total + (total == 0)) * probs[:, :-1].sum(1)[:, None]
    return result + probs * (factors == 0)


def adjusted_graph(graph: SceneGraph, factors: np.ndarray) -> SceneGraph:
    """With each pair's new best predicate as its one triplet."""
    if not len(graph.pairs):
        return graph
    if graph.predicate_probs is None:
        raise InputError("logit adjustment needs each pair's probabilities, and it has none")
    probs = adjusted(graph.predicate_probs, factors.astype(np.float32))
    return replace(
        graph,
        predicate_probs=probs,
        triplet_pairs=np.arange(len(probs)),
        predicates=probs[:, :-1].argmax(axis=1),
        triplet_scores=None,
    )
