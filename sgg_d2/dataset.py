"""What every format's reader returns."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, overload

from .graph import SceneGraph
from .utils.errors import InputError, located, skippable
from .utils.files import separate_split
from .vocabulary import Vocabulary

_TRAITS = (
    *("mode", "default_protocol", "declares_vocabulary"),
    *("has_splits", "split", "boxes_are_upright", "category_names"),
    *("ids_are_file_names", "unread", "made_with"),
)


class SceneGraphDataset(Sequence[SceneGraph]):
    """The scene graphs of a file, read when they are asked for.

    Attributes:
        vocabulary: the names behind the graphs' ids.
        path: the file that was opened.
        mode: for predictions, the mode that the file states.
        detections: outside detections that come with the dataset (a TSV's `predictedbbox`).
    """

    vocabulary: Vocabulary
    path: Path
    mode: str | None = None
    default_protocol = "sg-benchmark-vg"
    # False where the names are only those that the file happens to use.
    declares_vocabulary = True
    has_splits = False
    split: str | None = None  # the one that was opened
    # True where boxes are for the photo as viewers turn it, and not as it is stored.
    boxes_are_upright = False
    ids_are_file_names = False
    # What the file holds that no SceneGraph does, in words.
    unread: tuple[str, ...] = ()
    # For predictions, the settings that the file states, as `write_jsonl` takes them.
    made_with: Mapping[str, Any] | None = None
    # A COCO file's classes by their ids, which a list of COCO results refers to.
    category_names: Mapping[str, str] | None = None

    def _take_traits(self, source: "SceneGraphDataset") -> None:
        """For a view of `source`."""
        for name in _TRAITS:
            setattr(self, name, getattr(source, name))

    @property
    def detections(self) -> "SceneGraphDataset | None":
        return None

    def source_files(self) -> list[Path]:
        """Those that hold its labels or pictures, which a command must not write to."""
        return [separate_split(self.path)[0]]

    @abstractmethod
    def _read(self, index: int) -> SceneGraph:
        """The graph at 0 <= index < len(self). Errors name their place."""

    @abstractmethod
    def _read_id(self, index: int) -> str: ...

    @abstractmethod
    def place(self, index: int) -> str:
        """Where a graph is stored, for messages. Repeats of one stored row share a place."""

    @overload
    def __getitem__(self, index: int) -> SceneGraph: ...

    @overload
    def __getitem__(self, index: slice) -> list[SceneGraph]: ...

    def __getitem__(self, index: int | slice) -> SceneGraph | list[SceneGraph]:
        if isinstance(index, slice):
            return [self._read(i) for i in range(len(self))[index]]
        return self._read(range(len(self))[index])

    def __iter__(self) -> Iterator[SceneGraph]:
        return map(self._read, range(len(self)))

    @cached_property
    def positions(self) -> dict[str, int]:
        """Each image id's first position. Two stored rows with one id are an error."""
        positions: dict[str, int] = {}
        for index in range(len(self)):
            with skippable():
                image_id = self._read_id(index)
                first = positions.setdefault(image_id, index)
                if first != index and self.place(first) != self.place(index):
                    raise InputError(
                        f"{self.place(index)}: image id {image_id!r} is already used at "
                        f"{self.place(first)}"
                    )
        return positions

    def get(self, image_id: str) -> SceneGraph | None:
        """The graph of an image, or None if the dataset lacks it."""
        index = self.positions.get(image_id)
        return None if index is None else self._read(index)

    def distinct(self) -> Iterator[SceneGraph]:
        """Each image once, without a linelist's repeats."""
        return map(self._read, self.positions.values())

    def with_vocabulary(self, vocabulary: Vocabulary) -> "SceneGraphDataset":
        """A view of this dataset, renumbered by name."""
        return self if vocabulary == self.vocabulary else _Renumbered(self, vocabulary)

    def __repr__(self) -> str:
        return f"SceneGraphDataset({str(self.path)!r}, {len(self)} images)"


class _Renumbered(SceneGraphDataset):
    def __init__(self, source: SceneGraphDataset, vocabulary: Vocabulary) -> None:
        self._source, self.vocabulary = source, vocabulary
        self._take_traits(source)
        self.path, self.declares_vocabulary = source.path, True

    @property
    def detections(self) -> SceneGraphDataset | None:
        detections = self._source.detections
        if detections is None:
            return None
        return detections.with_vocabulary(self.vocabulary.union(detections.vocabulary))

    def __len__(self) -> int:
        return len(self._source)

    def _read(self, index: int) -> SceneGraph:
        graph = self._source[index]
        with located(self.place(index)):
            return graph.with_vocabulary(self.vocabulary)

    def _read_id(self, index: int) -> str:
        return self._source._read_id(index)

    def place(self, index: int) -> str:
        return self._source.place(index)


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
