"""SceneGraphDataset, which every format's reader returns, and views of such a dataset."""

from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any, overload

from ..utils.errors import InputError, located, skippable
from ..utils.files import separate_split
from .scene_graph import SceneGraph
from .vocabulary import Vocabulary


class SceneGraphDataset(Sequence[SceneGraph]):
    """A sequence of the scene graphs in a file, each read when it is accessed.

    A subclass sets `vocabulary` and `path`, and implements `__len__`, `_read`, `image_id_at` and
    `place`. If its graphs have image files, it also implements `image_path_at`.

    Attributes:
        vocabulary: The names that the graphs' ids refer to.
        path: The file that was opened.
        mode: For predictions, the evaluation mode that the file states.
        is_predicted: Whether the file states that `predict` or `detect` wrote it.
        default_protocol: The evaluation protocol to use if the user names none.
        declares_vocabulary: False if the vocabulary is only the names that the file happens to use.
        has_splits: Whether the file divides its images into splits.
        split: The split that was opened, if any.
        boxes_are_upright: True if the boxes refer to the image after EXIF rotation, and not to
            its stored pixels.
        is_drawn_upright: True if the file's boxes and sizes are those of the images after EXIF
            rotation. They are turned back as they are read, unless `boxes_are_upright`.
        ids_are_file_names: True if the image ids are the names of the image files, as in YOLO.
        guesses_image_paths: True if an image's path may be only a guess from its id, as in GQA.
        unread: Descriptions of any content of the file that a SceneGraph cannot hold.
        dropped: Descriptions of labels that a SceneGraph could hold, but that were not read. Every
            command warns of them, and they are problems to `check`.
        made_with: For predictions, the settings that the file states, as keyword arguments of
            `write_jsonl`.
        category_names: A COCO file's class names by category id. COCO results refer to these ids.
        notes: What a reader of scores on this file should know. `evaluate` repeats it.
        answers: For a language model's answers, the counts that `evaluate` gives under this key.
        unusable_boxes: For predictions, why a protocol that compares boxes must refuse them.
        cause_of_stray_boxes: The likely mistake, if most boxes of such a file leave their images.
    """

    vocabulary: Vocabulary
    path: Path
    mode: str | None = None
    is_predicted: bool = False
    default_protocol: str = "sg-benchmark-vg"
    declares_vocabulary: bool = True
    has_splits: bool = False
    split: str | None = None
    boxes_are_upright: bool = False
    is_drawn_upright: bool = False
    ids_are_file_names: bool = False
    guesses_image_paths: bool = False
    unread: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    made_with: Mapping[str, Any] | None = None
    category_names: Mapping[str, str] | None = None
    notes: tuple[str, ...] = ()
    answers: Mapping[str, Any] | None = None
    unusable_boxes: str | None = None
    cause_of_stray_boxes: str = (
        "they may be those of a resized image, or its width and height may be swapped"
    )

    @abstractmethod
    def _read(self, index: int) -> SceneGraph:
        """Read the graph at 0 <= index < len(self). An error must name the graph's place."""

    @abstractmethod
    def image_id_at(self, index: int) -> str:
        """Return `self[index].image_id`, if possible without reading the whole graph."""

    def image_path_at(self, index: int) -> str | None:
        """Return `self[index].image_path`, if possible without reading the whole graph."""
        return None

    @abstractmethod
    def place(self, index: int) -> str:
        """Describe where a graph is stored, for messages.

        If the dataset repeats one stored row, all the repeats have the same place.
        """

    @property
    def detections(self) -> "SceneGraphDataset | None":
        """A detector's boxes that come with the dataset (a TSV's `predictedbbox`), if any."""
        return None

    def source_files(self) -> list[Path]:
        """Return the files that hold the labels or images, which a command must not overwrite."""
        return [separate_split(self.path)[0]]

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
        """The first index of each image id. Two stored rows with one id raise an InputError."""
        positions: dict[str, int] = {}
        for index in range(len(self)):
            with skippable():
                image_id = self.image_id_at(index)
                first = positions.setdefault(image_id, index)
                if first != index and self.place(first) != self.place(index):
                    raise InputError(
                        f"{self.place(index)}: image id {image_id!r} is already used at "
                        f"{self.place(first)}"
                    )
        return positions

    def get(self, image_id: str) -> SceneGraph | None:
        """Return the graph of an image, or None if the dataset does not have it."""
        index = self.positions.get(image_id)
        return None if index is None else self._read(index)

    def distinct(self) -> Iterator[SceneGraph]:
        """Iterate over each image once, even if a TSV's linelist repeats it."""
        return map(self._read, self.positions.values())

    def readable(self) -> Iterator[tuple[str, SceneGraph]]:
        """Iterate as `distinct` does, with each graph's place. Bad rows are `skippable`."""
        for index in self.positions.values():
            with skippable():
                yield self.place(index), self._read(index)

    def with_vocabulary(self, vocabulary: Vocabulary) -> "SceneGraphDataset":
        """Return a view whose ids are renumbered to those of `vocabulary`, matched by name."""
        if vocabulary == self.vocabulary:
            return self
        view = DatasetView(self, partial(SceneGraph.with_vocabulary, vocabulary=vocabulary))
        view.vocabulary = vocabulary
        view.declares_vocabulary = True
        return view

    def __repr__(self) -> str:
        return f"SceneGraphDataset({str(self.path)!r}, {len(self)} images)"


class DatasetView(SceneGraphDataset):
    """A dataset that reads its graphs from another, and starts with that one's attributes.

    Args:
        source: The other dataset.
        change: Is applied to each graph as it is read.
        rows: The indices in `source` of the graphs to keep. By default all are kept.
    """

    def __init__(
        self,
        source: SceneGraphDataset,
        change: Callable[[SceneGraph], SceneGraph] | None = None,
        rows: Sequence[int] | None = None,
    ) -> None:
        self.source = source
        self._change = change
        self._rows = range(len(source)) if rows is None else array("q", rows)
        for name in SceneGraphDataset.__annotations__:
            setattr(self, name, getattr(source, name))

    @property
    def detections(self) -> SceneGraphDataset | None:
        detections = self.source.detections
        if detections is None:
            return None
        return detections.with_vocabulary(self.vocabulary.union(detections.vocabulary))

    def source_files(self) -> list[Path]:
        return [*super().source_files(), *self.source.source_files()]

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self, index: int) -> SceneGraph:
        graph = self.source[self._rows[index]]
        if self._change is None:
            return graph
        with located(self.place(index)):
            return self._change(graph)

    def image_id_at(self, index: int) -> str:
        return self.source.image_id_at(self._rows[index])

    def image_path_at(self, index: int) -> str | None:
        return self.source.image_path_at(self._rows[index])

    def place(self, index: int) -> str:
        return self.source.place(self._rows[index])


class InMemoryDataset(SceneGraphDataset):
    """A dataset of graphs that are held in memory, renumbered to one vocabulary.

    Args:
        path, places: The file that they were read from, and the `place` of each in it.
    """

    def __init__(
        self,
        graphs: Iterable[SceneGraph],
        path: Path = Path("<graphs>"),
        places: Sequence[str] = (),
    ) -> None:
        self.path = path
        self.vocabulary, renumbered = unify_vocabulary(graphs, None)
        self._graphs = list(renumbered)
        self._places = places

    def __len__(self) -> int:
        return len(self._graphs)

    def _read(self, index: int) -> SceneGraph:
        return self._graphs[index]

    def image_id_at(self, index: int) -> str:
        return self._graphs[index].image_id

    def image_path_at(self, index: int) -> str | None:
        return self._graphs[index].image_path

    def place(self, index: int) -> str:
        return self._places[index] if self._places else f"graph {index}"


def unify_vocabulary(
    graphs: Iterable[SceneGraph],
    vocabulary: Vocabulary | None,
    fallback: Vocabulary | None = None,
    repeats: bool = False,
) -> tuple[Vocabulary, Iterator[SceneGraph]]:
    """Choose one vocabulary for `graphs`, and renumber them to it as they are read.

    Args:
        graphs: A dataset, or any other iterable of graphs. It is read only once.
        vocabulary: The vocabulary to use. With None, it is the dataset's, the union of a list's,
            or else the first graph's.
        fallback: The vocabulary to use if those have none either.
        repeats: Whether to keep a dataset's repeated images. By default each image comes once.

    Returns:
        The chosen vocabulary, and an iterator over the renumbered graphs. A graph without a
        vocabulary is assumed to use the chosen one.
    """
    chosen = vocabulary or getattr(graphs, "vocabulary", None)
    if isinstance(graphs, SceneGraphDataset) and not repeats:
        graphs = graphs.distinct()
    if chosen is None:
        rest = iter(graphs)
        # A predictor's names can grow, so all of a list's graphs are asked.
        asked = list(rest if isinstance(graphs, (list, tuple)) else islice(rest, 1))
        graphs = chain(asked, rest)
        distinct = {id(x.vocabulary): x.vocabulary for x in asked if x.vocabulary}
        chosen = reduce(Vocabulary.union, distinct.values()) if distinct else fallback
    if chosen is None:
        raise InputError("the graphs have no vocabulary; pass vocabulary=")

    def renumber(graph: SceneGraph) -> SceneGraph:
        if graph.vocabulary is chosen:
            return graph
        with located(f"image {graph.image_id!r}"):
            if graph.vocabulary is None:
                return replace(graph, vocabulary=chosen)
            return graph.with_vocabulary(chosen)

    return chosen, map(renumber, graphs)
