"""Build and store the graphs of formats that must be parsed whole.

A reader collects each image in a `GraphBuilder`, and keeps the finished graphs in a
`PackedDataset`: a few flat arrays, which forked workers share. Workers would each copy a list of
Python objects, because reading an object changes its reference count.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..utils.errors import skippable
from ..utils.images import image_size
from ..vocabulary import Vocabulary

_ARRAY_FIELDS = ("boxes", "labels", "attributes", "pairs", "triplet_pairs", "predicates")
_OPTIONAL_FIELDS = ("verified_labels", "scores")


class _RaggedArray:
    """Arrays of different lengths, stored end to end."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._values = np.concatenate(parts) if parts else np.zeros(0)
        self._starts = np.cumsum([0, *map(len, parts)])

    def __getitem__(self, index: int) -> np.ndarray:
        return self._values[self._starts[index] : self._starts[index + 1]].copy()


class PackedDataset(SceneGraphDataset):
    """A dataset that holds its graphs in a few flat arrays.

    It keeps image ids, paths and sizes, boxes, labels, attributes and triplets; also box scores
    and verified labels, if every graph has them. An unknown size is read from the image file, if
    that exists. Normalised boxes become pixels whenever the size is known.
    """

    def __init__(self, path: Path, vocabulary: Vocabulary, graphs: Iterable[SceneGraph]) -> None:
        self.path = path
        self.vocabulary = vocabulary
        graphs = list(graphs)
        self._ids = np.array([g.image_id for g in graphs], dtype=str)
        self._paths = np.array([g.image_path or "" for g in graphs], dtype=str)
        self._sizes = np.array([(g.width or 0, g.height or 0) for g in graphs], dtype=np.int64)
        self._normalized = np.array([g.normalized for g in graphs])
        self._arrays = {}
        for name in (*_ARRAY_FIELDS, *_OPTIONAL_FIELDS):
            parts = [getattr(graph, name) for graph in graphs]
            if all(part is not None for part in parts):
                self._arrays[name] = _RaggedArray(parts)

    def __len__(self) -> int:
        return len(self._ids)

    def place(self, index: int) -> str:
        return f"{self.path}, image {index + 1} (id {self._read_id(index)!r})"

    def _read_id(self, index: int) -> str:
        return str(self._ids[index])

    def _read(self, index: int) -> SceneGraph:
        image_path = str(self._paths[index]) or None
        width, height = self._sizes[index].tolist()
        if not width:
            width, height = (image_path and image_size(image_path)) or (None, None)
        arrays: dict = {name: ragged[index] for name, ragged in self._arrays.items()}
        if self._normalized[index] and width:
            arrays["boxes"] *= [width, height] * 2
        return SceneGraph(
            vocabulary=self.vocabulary,
            image_id=self._read_id(index),
            image_path=image_path,
            width=width,
            height=height,
            normalized=bool(self._normalized[index] and not width),
            **arrays,
        )


@dataclass(slots=True)
class GraphBuilder:
    """The objects and relations of one image, collected by name while a file is read.

    Attributes:
        image_fields: The SceneGraph fields that describe the image, such as `image_id`.
        object_indices: Each object's index, by the key under which it was added.
        boxes: x1, y1, x2, y2 of each object.
        labels: The class name of each object.
        attributes: Rows of object index and attribute name.
        relations: Rows of subject index, object index and predicate name.
    """

    image_fields: dict[str, Any]
    object_indices: dict[Hashable, int] = field(default_factory=dict)
    boxes: list[tuple[float, ...]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    attributes: list[tuple[int, str]] = field(default_factory=list)
    relations: list[tuple[int, int, str]] = field(default_factory=list)

    def add_object(self, key: Hashable, box: tuple[float, ...], label: str) -> int:
        """Add an object and return its index. A known `key` keeps its first box and label."""
        index = self.object_indices.setdefault(key, len(self.boxes))
        if index == len(self.boxes):
            self.boxes.append(box)
            self.labels.append(intern(label))
        return index

    def build(self, vocabulary: Vocabulary) -> SceneGraph:
        """Return the graph, with each name replaced by its id in `vocabulary`."""

        def with_ids(kind: str, rows: list[Any], index_columns: int) -> np.ndarray:
            objects = np.array([row[:-1] for row in rows], dtype=np.int64)
            ids = vocabulary.ids(kind, [row[-1] for row in rows])
            return np.column_stack([objects.reshape(-1, index_columns), ids])

        return SceneGraph.from_relations(
            with_ids("predicates", self.relations, 2),
            vocabulary=vocabulary,
            boxes=self.boxes,
            labels=vocabulary.ids("objects", self.labels),
            attributes=with_ids("attributes", self.attributes, 1),
            **self.image_fields,
        )


def collect_vocabulary(images: list[GraphBuilder]) -> Vocabulary:
    """Return the names that `images` use, sorted."""
    return Vocabulary(
        objects=sorted({name for image in images for name in image.labels}),
        predicates=sorted({name for image in images for _, _, name in image.relations}),
        attributes=sorted({name for image in images for _, name in image.attributes}),
    )


def build_dataset(
    path: Path, images: list[GraphBuilder], vocabulary: Vocabulary | None = None
) -> PackedDataset:
    """Return the dataset of a file that declares no vocabulary.

    `vocabulary` defaults to the names that `images` use.
    """
    vocabulary = vocabulary or collect_vocabulary(images)

    def graphs() -> Iterator[SceneGraph]:
        for image in images:
            with skippable(f"{path}, image {image.image_fields['image_id']!r}"):
                yield image.build(vocabulary)

    dataset = PackedDataset(path, vocabulary, graphs())
    dataset.declares_vocabulary = False
    return dataset


def find_image_folder(candidates: Sequence[Path], file_names: Iterable[str]) -> Path:
    """Return the first folder that holds one of the first 20 files, or else the first folder."""
    sample = list(islice(file_names, 20))
    for folder in candidates:
        if any((folder / name).is_file() for name in sample):
            return folder
    return candidates[0]
