"""Merging the predicates of different datasets into common words."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .dataset import SceneGraphDataset
from .renaming import plain_name, read_aliases

DROPPED = "-"


def read_merges(path: Path) -> dict[str, str]:
    """Each line has a predicate's new name, or "-" to drop it, and then its old ones."""
    merges: dict[str, str] = {}
    for first, *old in read_aliases(path):
        new = " ".join(first.split())  # a no-break space too
        for name in filter(None, map(plain_name, [new, *old])):
            if merges.setdefault(name, new) != new:
                raise InputError(f"{path}: {name!r} is listed under {merges[name]!r} and {new!r}")
    return merges


def with_merged_predicates(
    dataset: SceneGraphDataset, merges: dict[str, str]
) -> tuple[Vocabulary, Iterator[SceneGraph]]:
    """Boxes and relations alone. A predicate that is not listed keeps its name."""
    new = [merges.get(plain_name(name), name) for name in dataset.vocabulary.predicates]
    kept = [name for name in dict.fromkeys(new) if name != DROPPED]
    names = Vocabulary(dataset.vocabulary.objects, kept)
    ids = np.array([-1 if name == DROPPED else kept.index(name) for name in new], dtype=np.int64)

    def merged(graph: SceneGraph) -> SceneGraph:
        rows = np.column_stack([graph.relations[:, :2], ids[graph.predicates]])
        own = ["boxes", "labels", "image_id", "width", "height", "normalized"]
        bare = SceneGraph.from_relations(
            np.unique(rows[rows[:, 2] >= 0], axis=0), **{key: getattr(graph, key) for key in own}
        )
        return replace(bare, vocabulary=names)

    return names, map(merged, dataset.distinct())
