"""Graphs that are already in memory, as a dataset."""

from collections.abc import Iterable
from pathlib import Path

from ..graph import SceneGraph
from .dataset import SceneGraphDataset
from .stream import in_one_vocabulary


class InMemoryDataset(SceneGraphDataset):
    def __init__(self, graphs: Iterable[SceneGraph]) -> None:
        self.path = Path("<graphs>")
        self.vocabulary, renumbered = in_one_vocabulary(graphs, None)
        self._graphs = list(renumbered)

    def __len__(self) -> int:
        return len(self._graphs)

    def _read(self, index: int) -> SceneGraph:
        return self._graphs[index]

    def _read_id(self, index: int) -> str:
        return self._graphs[index].image_id

    def place(self, index: int) -> str:
        return f"graph {index}"
