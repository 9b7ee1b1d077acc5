"""What the readers share: their options, and a builder for formats that are parsed whole.

Such a reader collects each image in a `GraphBuilder`, and passes them all to `build_dataset`.
"""

import pickle
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...graph.dataset import SceneGraphDataset
from ...graph.scene_graph import SceneGraph, graph_from_parsed
from ...graph.vocabulary import Vocabulary, clean_name
from ...utils.errors import (
    DanglingRelation,
    InputError,
    UnknownName,
    abbreviate,
    brief,
    check_choice,
    skippable,
    warn_once,
)
from ...utils.files import open_binary
from ...utils.images import AS_STORED, read_header, stored_boxes, stored_size
from .image_paths import ImageFinder
from .keys import BOX_FORMAT_KEYS
from .label_map import read_label_map
from .records import Box, json_files
from .text import MAX_NORMALIZED


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each format uses the options that apply to it.

    Attributes:
        format: The name of the file's format. None detects it.
        fallback: The vocabulary to use if the file declares none.
        any_names: If there is no `fallback` either, take the names that the file uses.
        image_root: The folder that image file names are relative to. None searches near the file.
        split: The split to open, or None for all images.
        names: A file of class names, for a format that only numbers its classes.
        image_data: The list of an h5 file's images, if it is not found beside it.
        truth: The ground truth, for predictions that leave their names or their sizes to it.
        exhaustive: Whether `unread_labels` searches whole files, and not only their start.
        described_by: The dataset descriptions (YAML files) that led here, to detect a cycle.
    """

    format: str | None = None
    fallback: Vocabulary | None = None
    any_names: bool = False
    image_root: Path | None = None
    split: str | None = None
    names: Path | None = None
    image_data: Path | None = None
    truth: SceneGraphDataset | None = None
    exhaustive: bool = False
    described_by: tuple[Path, ...] = ()

    def given_vocabulary(self) -> Vocabulary | None:
        """Return the vocabulary in the file `names`, or else the `fallback`."""
        return read_label_map(self.names) if self.names else self.fallback


# A key or a column's heading that suggests relations or attributes.
LABEL_KEY = re.compile(
    r"(\w+_)?(rel(ation(ship)?)?|triplet?|edge|predicate|hoi|linking|attr(ibute)?)s?"
    r"(_?(\d+|(annotation|list|label|name|triplet)s?|ids))?",
    re.IGNORECASE,
)
# A JSON key whose value is a list or an object with content, a predicate, or another box format.
_FILLED_KEY = re.compile(
    rb'"(\w{1,40})"\s*:\s*(?:[\[{]\s*(?=[^\s\]}])'
    rb'|(?<="predicate":)\s*"|(?:(?<=box_format":)|(?<=box_mode":))\s*(?!\s|"(?i:xyxy)"|0|null))'
)
_SEARCHED_BYTES = 1 << 20
_SEARCHED_FILES = 20


class PackedDataset(SceneGraphDataset):
    """A dataset whose graphs are serialised into one buffer, which forked workers share.

    They would each copy a list of graphs, because reading an object changes its reference count.
    An unknown size is read from the image file, if that exists. Normalised boxes become pixels
    whenever the size is known.
    """

    def __init__(self, path: Path, vocabulary: Vocabulary, graphs: Iterable[SceneGraph]) -> None:
        self.path = path
        self.vocabulary = vocabulary
        self._buffer = bytearray()
        ids, paths, starts = [], [], [0]
        for graph in graphs:
            ids.append(graph.image_id)
            paths.append(graph.image_path or "")
            fields = {key: x for key, x in vars(graph).items() if x is not None}
            self._buffer += pickle.dumps(fields | {"vocabulary": None})
            starts.append(len(self._buffer))
        self._ids, self._paths, self._starts = map(np.array, (ids, paths, starts))

    def __len__(self) -> int:
        return len(self._ids)

    def place(self, index: int) -> str:
        return f"{self.path}, image {index + 1} (id {self.image_id_at(index)!r})"

    def image_id_at(self, index: int) -> str:
        return str(self._ids[index])

    def image_path_at(self, index: int) -> str | None:
        return str(self._paths[index]) or None

    def _read(self, index: int) -> SceneGraph:
        fields = pickle.loads(self._buffer[self._starts[index] : self._starts[index + 1]])
        graph = graph_from_parsed(fields | {"vocabulary": self.vocabulary})
        needs_header = (self.is_drawn_upright or not graph.width) and not self.boxes_are_upright
        if needs_header and graph.image_path and (header := read_header(graph.image_path)):
            orientation = header[1] if self.is_drawn_upright else AS_STORED
            width, height = stored_size(header[0], orientation)  # Swapping is its own inverse.
            size = graph.width or width, graph.height or height
            graph.boxes = stored_boxes(graph.boxes, 1 if graph.normalized else size, orientation)
            graph.width, graph.height = stored_size(size, orientation)
        return graph.in_pixels() if graph.width else graph


@dataclass(slots=True)
class GraphBuilder:
    """The objects and relations of one image, collected by name while a file is read.

    Attributes:
        image_id, image_path, width, height, normalized: As in a SceneGraph. `build_dataset`
            completes a relative path.
        split: The split that the image is in, if the file has splits.
        object_indices: Each object's index, by the key under which it was added.
        boxes: x1, y1, x2, y2 of each object.
        labels, verified_labels: The class name of each object, and the classes that were checked.
        attributes: Rows of object index and attribute name.
        relations: Rows of subject index, object index and predicate name.
        scores, attribute_scores, relation_scores: By row. If only some have one, the others get 1.
    """

    image_id: str
    image_path: str | None = None
    width: Any = None
    height: Any = None
    normalized: bool = False
    split: str = ""
    object_indices: dict[Hashable, int] = field(default_factory=dict)
    boxes: list[tuple[float, ...]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    verified_labels: list[str] | None = None
    attributes: list[tuple[int, str]] = field(default_factory=list)
    relations: list[tuple[int, int, str]] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    attribute_scores: dict[int, float] = field(default_factory=dict)
    relation_scores: dict[int, float] = field(default_factory=dict)

    def add_object(
        self, key: Hashable, box: tuple[float, ...], label: str, score: float | None = None
    ) -> int:
        """Add an object and return its index.

        An object whose `key` is known already keeps its first values. With the key None, an object
        is identified by its label and box.
        """
        label = _checked_name(label)
        key = (label, box) if key is None else key
        index = self.object_indices.setdefault(key, len(self.boxes))
        if index == len(self.boxes):
            self.boxes.append(box)
            self.labels.append(label)
        if score is not None:
            self.scores.setdefault(index, score)
        return index

    def index_of(self, role: str, key: Hashable) -> int:
        """Return the index of a relation's "subject" or "object", which was added under `key`."""
        if key not in self.object_indices:
            raise DanglingRelation(f"its {role} {brief(key)} is not among the image's objects")
        return self.object_indices[key]

    def relate(
        self, subject: Hashable, target: Hashable, predicate: str, score: float | None = None
    ) -> None:
        """Add a relation between the objects that were added under two keys."""
        indices = self.index_of("subject", subject), self.index_of("object", target)
        self.add_relation(*indices, predicate, score)

    def add_relation(
        self, subject: int, target: int, predicate: str, score: float | None = None
    ) -> None:
        """Add a relation between two objects, given their indices."""
        self.relations.append((subject, target, _checked_name(predicate)))
        if score is not None:
            self.relation_scores[len(self.relations) - 1] = score

    def build(self, vocabulary: Vocabulary) -> SceneGraph:
        """Return the graph, with each name replaced by its id in `vocabulary`."""

        def with_ids(kind: str, rows: list[Any], index_columns: int) -> np.ndarray:
            objects = np.array([row[:-1] for row in rows], dtype=np.int64)
            ids = vocabulary.ids(kind, [row[-1] for row in rows])
            return np.column_stack([objects.reshape(-1, index_columns), ids])

        def column(scores: dict[int, float], rows: list) -> list[float] | None:
            return [scores.get(row, 1.0) for row in range(len(rows))] if scores else None

        verified = self.verified_labels
        return SceneGraph.from_relations(
            with_ids("predicates", self.relations, 2),
            vocabulary=vocabulary,
            image_id=self.image_id,
            image_path=self.image_path,
            width=self.width,
            height=self.height,
            normalized=self.normalized,
            boxes=self.boxes,
            labels=vocabulary.ids("objects", self.labels),
            verified_labels=None if verified is None else vocabulary.ids("objects", verified),
            attributes=with_ids("attributes", self.attributes, 1),
            scores=column(self.scores, self.boxes),
            attribute_scores=column(self.attribute_scores, self.attributes),
            triplet_scores=column(self.relation_scores, self.relations),
        )


@lru_cache(maxsize=1 << 16)  # also so that equal names are one object in memory
def _checked_name(name: str) -> str:
    cleaned = clean_name(name)
    if not cleaned:
        raise InputError("a name is empty")
    return cleaned


def corners(box: Sequence[float]) -> Box:
    """Convert x, y, width and height to x1, y1, x2, y2."""
    x, y, width, height = box
    return x, y, x + width, y + height


def to_corners(box: Sequence[float], box_format: object) -> Box:
    """Convert a box to x1, y1, x2, y2 from the format that its file states."""
    a, b, c, d = box
    match str(box_format).lower().removeprefix("boxmode.").removesuffix("_abs"):
        case "xyxy" | "x1y1x2y2" | "0":  # The numbers are Detectron2's BoxMode.
            return a, b, c, d
        case "xywh" | "coco" | "1":
            return corners(box)
        case "cxcywh":
            return a - c / 2, b - d / 2, a + c / 2, b + d / 2
        case "yxyx":
            return b, a, d, c
    raise InputError(f"its box format is {brief(box_format)}; choose from xyxy, xywh, cxcywh, yxyx")


def name_of(what: str, number: int, names: Sequence[str] | Mapping[int, str]) -> str:
    """Return the name that a file calls `number`. `what` is "class" or "predicate"."""
    numbers = names.keys() if isinstance(names, Mapping) else range(len(names))
    if number not in numbers:
        known = f"those from {min(numbers)} to {max(numbers)}" if numbers else "none"
        raise UnknownName(f"the {what} {number} has no name; there are {known}")
    return names[number]


def detect_normalized(images: list[GraphBuilder]) -> None:
    """Mark the boxes as normalised if no coordinate of any image is above MAX_NORMALIZED."""
    maxima = [max(box) for image in images for box in image.boxes]
    normalized = bool(maxima) and max(maxima) <= MAX_NORMALIZED
    for image in images:
        image.normalized = normalized


def build_dataset(
    path: Path,
    images: list[GraphBuilder],
    options: ReadOptions,
    vocabulary: Vocabulary | None = None,
    folders: Sequence[str] = (),
    label_keys: Set[str] | None = None,
) -> PackedDataset:
    """Return the dataset of `images`, or of those that are in `options.split`.

    Args:
        vocabulary: The names that the file declares, if any. The others that it uses follow them.
        folders: The format's usual folders of images, in which to look for the images' paths.
        label_keys: The keys that were read, if `unread_labels` should search `path` for others.
    """
    if folders:
        files = [image.image_path for image in images if image.image_path]
        find = ImageFinder(path, files, options.image_root, folders)
        for image in images:
            image.image_path = image.image_path and find(image.image_path)
    used = Vocabulary.of_used(
        objects={name for image in images for name in image.labels},
        predicates={name for image in images for _, _, name in image.relations},
        attributes={name for image in images for _, name in image.attributes},
    )
    names = vocabulary.union(used) if vocabulary else used
    splits = dict.fromkeys(image.split for image in images)
    if options.split and any(splits):
        check_choice(f"{path}: the split", options.split.lower(), splits)
        if blank := [image.image_id for image in images if not image.split]:
            warn_once(f"{path}: the images {abbreviate(blank)} have no split, and are left out.")
        images = [image for image in images if image.split == options.split.lower()]

    def graphs() -> Iterator[SceneGraph]:
        for image in images:
            with skippable(f"{path}, image {image.image_id!r}"):
                yield image.build(names)

    dataset = PackedDataset(path, names, graphs())
    dataset.declares_vocabulary = vocabulary is not None
    dataset.has_splits = any(splits)
    if label_keys is not None:
        dataset.dropped = unread_labels(json_files(path), label_keys, options)
    counts = {
        "boxes": [(len(x.scores), len(x.boxes)) for x in images],
        "triplets": [(len(x.relation_scores), len(x.relations)) for x in images],
    }
    for what, rows in counts.items():
        scored, total = np.reshape(rows, (-1, 2)).sum(axis=0)
        if 0 < scored < total:
            note = f"{total - scored:,} {what} of {path.name} have no score though others do"
            dataset.notes += (f"{note}, and count as 1",)
    return dataset


def unread_labels(files: Sequence[Path], known: Set[str], options: ReadOptions) -> tuple[str, ...]:
    """Return a message for each key of JSON `files` that seems to hold labels but is not `known`.

    A box format other than corners raises an InputError, unless its key is `known`.
    """
    places: dict[str, Path] = {}
    for file in files if options.exhaustive else files[:_SEARCHED_FILES]:
        with open_binary(file) as stream:
            blocks = iter(partial(stream.read, _SEARCHED_BYTES), b"")
            text = b""
            for block in islice(blocks, None if options.exhaustive else 1):
                text = text[-100:] + block  # A key may span two blocks.
                places = dict.fromkeys(map(bytes.decode, _FILLED_KEY.findall(text)), file) | places
    unknown = {key: file for key, file in sorted(places.items()) if key not in known}
    for key in unknown.keys() & BOX_FORMAT_KEYS:
        raise InputError(f'{unknown[key]}: "{key}" must be "xyxy" in this format, or be left out')
    return tuple(
        f'{file}: the labels under "{key}" are not read; docs/formats.md lists the keys that are'
        for key, file in unknown.items()
        if LABEL_KEY.fullmatch(key)
    )
