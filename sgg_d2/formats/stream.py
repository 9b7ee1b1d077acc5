"""Giving a stream of graphs one vocabulary."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from ..errors import InputError, located
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .dataset import SceneGraphDataset


def in_one_vocabulary(
    graphs: Iterable[SceneGraph],
    vocabulary: Vocabulary | None,
    fallback: Vocabulary | None = None,
    repeats: bool = False,
) -> tuple[Vocabulary, Iterator[SceneGraph]]:
    """A vocabulary (the one given, the dataset's, the first graph's or `fallback`), and the graphs.

    A graph without a vocabulary is taken to use that one. `graphs` is read only once. A
    dataset gives each image once, unless its `repeats` are asked for.
    """
    names = vocabulary or getattr(graphs, "vocabulary", None)
    if isinstance(graphs, SceneGraphDataset) and not repeats:
        graphs = graphs.distinct()
    graphs = iter(graphs)
    if names is None and (first := next(graphs, None)) is not None:
        names, graphs = first.vocabulary, chain([first], graphs)
    names = names or fallback
    if names is None:
        raise InputError("the graphs have no vocabulary; pass vocabulary=")

    def renumbered(graph: SceneGraph) -> SceneGraph:
        if graph.vocabulary is names:
            return graph
        with located(f"image {graph.image_id!r}"):
            if graph.vocabulary is None:
                return replace(graph, vocabulary=names)
            return graph.with_vocabulary(names)

    return names, map(renumbered, graphs)
