"""Which label triples count as zero-shot."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..graph import SceneGraph
from ..utils.errors import InputError, brief, located
from ..vocabulary import Vocabulary


def zero_shot_test(
    names: Vocabulary, train: Iterable[SceneGraph] | None, listed: Iterable[Sequence[str]] | None
) -> Callable[[np.ndarray], np.ndarray] | None:
    """A test of (n, 3) ids of subject, predicate and object: unseen in `train`, or `listed`."""
    if train is None and listed is None:
        return None
    if train is not None and listed is not None:
        raise InputError("give a training set or a list of zero-shot triples, not both")

    def keys(triples: np.ndarray) -> np.ndarray:
        return triples @ np.array([2**42, 2**21, 1])

    triples = _listed(names, listed or ()) if train is None else _seen(names, train)
    known = np.append(np.unique(keys(triples)), np.iinfo(np.int64).max)
    return lambda x: (known[np.searchsorted(known, keys(x))] == keys(x)) == (train is None)


def _listed(names: Vocabulary, listed: Iterable[Sequence[str]]) -> np.ndarray:
    rows = []
    for index, triple in enumerate(listed):
        with located(f"zero-shot triple {index}"):
            if not isinstance(triple, (list, tuple)) or len(triple) != 3:
                raise InputError(f"expected subject, predicate and object, not {brief(triple)}")
            kinds = ("objects", "predicates", "objects")
            rows.append([names.ids(kind, [name])[0] for kind, name in zip(kinds, triple)])
    return np.array(rows, dtype=np.int64).reshape(-1, 3)


def _seen(names: Vocabulary, train: Iterable[SceneGraph]) -> np.ndarray:
    seen: set[tuple[int, ...]] = set()
    theirs = None
    for graph in train:
        if (graph.vocabulary or names) is not theirs:
            theirs = graph.vocabulary or names
            classes, predicates = (theirs.positions_in(names, k) for k in ("objects", "predicates"))
        s, o, p = graph.relations.T
        labels = classes[graph.labels]
        seen.update(zip(labels[s].tolist(), predicates[p].tolist(), labels[o].tolist()))
    triples = np.array(list(seen), dtype=np.int64).reshape(-1, 3)
    triples = triples[(triples >= 0).all(axis=1)]
    if not len(triples):
        raise InputError("the training set has no triplet with the ground truth's names")
    return triples
