"""The frequency prior: how often each predicate joins two object classes.

A prior is float32 (C, C, K + 1), for C object classes and K predicates. It is indexed by subject
class, object class and predicate, with "no relation" last.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..graph import SceneGraph
from ..utils.errors import InputError
from ..utils.files import StrPath, atomic_write
from ..vocabulary import Vocabulary, kept_predicate_mask


def count_prior(
    graphs: Iterable[SceneGraph], vocabulary: Vocabulary, *, legacy: bool = False
) -> np.ndarray:
    """Return the frequency prior of a training set, counted as the paper does.

    Every ordered pair of two boxes counts once as "no relation", related or not. Images without
    relations are skipped.

    Args:
        graphs: The training set, in the ids of `vocabulary`.
        vocabulary: Gives the prior's size.
        legacy: Leave out the predicates that the paper's code discards.

    Returns:
        (C, C, K + 1) probabilities, which sum to 1 for each two classes.
    """
    classes = len(vocabulary.objects)
    counts = np.zeros((classes, classes, len(vocabulary.predicates) + 1), dtype=np.int32)
    counts[:, :, -1] = 1
    for graph in graphs:
        relations = graph.relations
        if legacy:
            relations = relations[kept_predicate_mask(graph.predicates, graph.names)]
        if len(relations):
            subjects, objects, predicates = relations.T
            np.add.at(counts, (graph.labels[subjects], graph.labels[objects], predicates), 1)
            present, n = np.unique(graph.labels, return_counts=True)
            counts[present[:, None], present, -1] += np.outer(n, n) - np.diag(n)
    return (counts / counts.sum(axis=2, keepdims=True)).astype(np.float32)


def from_paper_layout(table: np.ndarray) -> np.ndarray:
    """Convert the paper's (C + 1, C + 1, K + 1) table, with each background first, to a prior."""
    return np.roll(table[1:, 1:], -1, axis=2)


def read_prior(path: StrPath, vocabulary: Vocabulary) -> np.ndarray:
    """Read a prior from an .npy file in the paper's layout and in the order of `vocabulary`."""
    try:
        with open(path, "rb") as file:
            table = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    classes = len(vocabulary.objects) + 1
    shape = (classes, classes, len(vocabulary.predicates) + 1)
    if table.shape != shape:
        raise InputError(
            f"{path}: the prior has shape {table.shape}, but the vocabulary needs {shape}"
        )
    if table.dtype.kind != "f" or not ((table >= 0) & (table <= 1)).all():
        raise InputError(f"{path}: a prior must hold probabilities")
    return from_paper_layout(table).astype(np.float32)


def write_prior(path: StrPath, prior: np.ndarray) -> None:
    """Write a prior as an .npy file in the paper's layout."""
    table = np.zeros((len(prior) + 1, len(prior) + 1, prior.shape[2]), dtype=np.float32)
    table[:, :, 0] = 1
    table[1:, 1:] = np.roll(prior, 1, axis=2)
    with atomic_write(Path(path)) as file:
        np.save(file, table)
