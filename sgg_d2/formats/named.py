"""Collecting a dataset whose files have names and no vocabulary."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from sys import intern
from typing import Any

import numpy as np

from ..errors import skippable
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .packed import PackedDataset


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
