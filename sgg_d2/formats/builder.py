"""Ground truth in a few flat arrays, for formats that must be parsed whole.

Forked workers share such arrays. They would each copy a list of Python objects, because reading
one changes its reference count.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..utils.errors import skippable
from ..utils.images import image_size
from ..vocabulary import Vocabulary


class _Ragged:
    """Arrays of different lengths, stored end to end."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._values = np.concatenate(parts) if parts else np.zeros(0)
        self._starts = np.cumsum([0, *map(len, parts)])

    def __getitem__(self, index: int) -> np.ndarray:
        return self._values[self._starts[index] : self._starts[index + 1]].copy()


class PackedDataset(SceneGraphDataset):
    """Keeps the ids, paths, sizes, boxes, labels, scores, attributes and triplets of `graphs`.

    An unknown size is read from the image, if it is there, and normalised boxes then become pixels.
    """

    _ARRAYS = ("boxes", "labels", "attributes", "pairs", "triplet_pairs", "predicates")
    _OPTIONAL = ("verified_labels", "scores")

    def __init__(self, path: Path, vocabulary: Vocabulary, graphs: Iterable[SceneGraph]) -> None:
        self.path, self.vocabulary = path, vocabulary
        graphs = list(graphs)
        self._ids = np.array([g.image_id for g in graphs], dtype=str)
        self._paths = np.array([g.image_path or "" for g in graphs], dtype=str)
        self._sizes = np.array([(g.width or 0, g.height or 0) for g in graphs], dtype=np.int64)
        self._normalized = np.array([g.normalized for g in graphs])
        optional = [x for x in self._OPTIONAL if all(getattr(g, x) is not None for g in graphs)]
        names = (*self._ARRAYS, *optional)
        self._arrays = {name: _Ragged([getattr(g, name) for g in graphs]) for name in names}

    def __len__(self) -> int:
        return len(self._ids)

    def _read(self, index: int) -> SceneGraph:
        path = str(self._paths[index]) or None
        width, height = self._sizes[index].tolist()
        if not width:
            width, height = (path and image_size(path)) or (None, None)
        fields: dict = {name: ragged[index] for name, ragged in self._arrays.items()}
        fields.update(image_id=self._read_id(index), image_path=path, width=width, height=height)
        if self._normalized[index] and width:
            fields["boxes"] *= [width, height] * 2
        fields["normalized"] = bool(self._normalized[index] and not width)
        return SceneGraph(vocabulary=self.vocabulary, **fields)

    def _read_id(self, index: int) -> str:
        return str(self._ids[index])

    def place(self, index: int) -> str:
        return f"{self.path}, image {index + 1} (id {self._read_id(index)!r})"


def find_image_folder(candidates: Sequence[Path], file_names: Iterable[str]) -> Path:
    """The first folder that holds one of the first few images, or else the first folder."""
    sample = [name for name, _ in zip(file_names, range(20))]
    holding = (folder for folder in candidates if any((folder / n).is_file() for n in sample))
    return next(holding, candidates[0])


@dataclass(slots=True)
class NamedGraph:
    """One image so far. `about` holds the SceneGraph's fields that describe the image."""

    about: dict[str, Any]
    rows: dict[Hashable, int] = field(default_factory=dict)
    boxes: list[tuple[float, ...]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    attributes: list[tuple[int, str]] = field(default_factory=list)
    relations: list[tuple[int, int, str]] = field(default_factory=list)

    def add_object(self, key: Hashable, box: tuple[float, ...], label: str) -> int:
        """The row of the object that has this key. A later box or label for it changes nothing."""
        if (row := self.rows.setdefault(key, len(self.boxes))) == len(self.boxes):
            self.boxes.append(box)
            self.labels.append(intern(label))
        return row

    def graph(self, vocabulary: Vocabulary) -> SceneGraph:
        def numbered(kind: str, rows: list[Any], width: int) -> np.ndarray:
            ends = np.array([row[:-1] for row in rows], dtype=np.int64).reshape(-1, width)
            return np.column_stack([ends, vocabulary.ids(kind, [row[-1] for row in rows])])

        return SceneGraph.from_relations(
            numbered("predicates", self.relations, 2),
            vocabulary=vocabulary,
            boxes=self.boxes,
            labels=vocabulary.ids("objects", self.labels),
            attributes=numbered("attributes", self.attributes, 1),
            **self.about,
        )


def names_of(images: list[NamedGraph]) -> Vocabulary:
    """Those in use, sorted."""
    return Vocabulary(
        sorted({name for image in images for name in image.labels}),
        sorted({row[-1] for image in images for row in image.relations}),
        sorted({row[-1] for image in images for row in image.attributes}),
    )


def pack(
    path: Path, images: list[NamedGraph], vocabulary: Vocabulary | None = None
) -> PackedDataset:
    names = vocabulary or names_of(images)

    def graphs() -> Iterator[SceneGraph]:
        for image in images:
            with skippable(f"{path}, image {image.about['image_id']!r}"):
                yield image.graph(names)

    dataset = PackedDataset(path, names, graphs())
    dataset.declares_vocabulary = False
    return dataset
