"""The one record: ground truth, detections and predictions are all a SceneGraph.

Shapes: N objects, A attribute labels, P pairs, R triplets, C object classes, K predicates.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .utils.arrays import (
    Shape,
    check_box_count,
    check_finite,
    check_range,
    first_occurrences,
    floats,
    indices,
    pixel_count,
)
from .utils.errors import DanglingRelation, InputError
from .utils.images import decode_image, read_file
from .vocabulary import Vocabulary

# What the model is given: nothing or detections; true boxes; also their labels; also the pairs.
MODES = ("sgdet", "sgcls", "predcls", "forced")


class Triplet(NamedTuple):
    subject: str
    predicate: str
    object: str
    score: float | None
    subject_index: int
    object_index: int


def triplet_scores(
    box_scores: np.ndarray, pairs: np.ndarray, predicate_probs: np.ndarray | None = None
) -> np.ndarray:
    """Return each triplet's score: subject score * object score * predicate probability.

    The factors are multiplied in that order, because rounding decides ties in a ranking.

    Args:
        box_scores: (N,) the score of each object.
        pairs: (n, 2) each triplet's subject and object index.
        predicate_probs: (n,) the probability of each triplet's predicate. None counts as 1.
    """
    scores = box_scores[pairs[:, 0]] * box_scores[pairs[:, 1]]
    return scores if predicate_probs is None else scores * predicate_probs


_FLOAT_FIELDS = (
    *("boxes", "scores", "class_probs", "class_boxes", "features", "attribute_scores"),
    *("predicate_probs", "pair_features", "triplet_scores"),
)
_NO_ROWS = {
    **dict.fromkeys(("attributes", "pairs"), np.zeros((0, 2), dtype=np.int64)),
    **dict.fromkeys(("triplet_pairs", "predicates"), np.zeros(0, dtype=np.int64)),
}


@dataclass(eq=False, repr=False, kw_only=True)
class SceneGraph:
    """The objects of one image, their attributes and the relations between them.

    Only `boxes` and `labels` are required. Values are checked and made into arrays on
    construction. Probability vectors have background in their **last** column, as in Detectron2.

    Attributes:
        boxes: (N, 4) x1, y1, x2, y2 in pixels of the original image; in 0..1 if `normalized`.
        labels, scores: (N,) class ids and their scores.
        class_probs: (N, C + 1). class_boxes: (N, C + 1, 4), or (N, 1, 4) for one box in all.
        features: (N, any).
        attributes: (A, 2) object index and attribute id. attribute_scores: (A,).
        pairs: (P, 2) subject and object index.
        predicate_probs: (P, K + 1). pair_features: (P, any).
        triplet_pairs, predicates: (R,) each triplet's row in `pairs`, and its predicate id.
        triplet_scores: (R,) which include both boxes' scores.
        verified_labels: ids of the classes that a person checked for in this image.
        image_path, image_loader: the image's file, or a call that returns that file's bytes.
    """

    boxes: np.ndarray
    labels: np.ndarray
    vocabulary: Vocabulary | None = None

    image_id: str = ""
    width: int | None = None
    height: int | None = None
    normalized: bool = False
    image_path: str | None = None
    image_loader: Callable[[], bytes] | None = None
    verified_labels: np.ndarray | None = None

    scores: np.ndarray | None = None
    class_probs: np.ndarray | None = None
    class_boxes: np.ndarray | None = None
    features: np.ndarray | None = None
    attributes: np.ndarray = field(default_factory=_NO_ROWS["attributes"].copy)
    attribute_scores: np.ndarray | None = None

    pairs: np.ndarray = field(default_factory=_NO_ROWS["pairs"].copy)
    predicate_probs: np.ndarray | None = None
    pair_features: np.ndarray | None = None

    triplet_pairs: np.ndarray = field(default_factory=_NO_ROWS["triplet_pairs"].copy)
    predicates: np.ndarray = field(default_factory=_NO_ROWS["predicates"].copy)
    triplet_scores: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.image_id = str(self.image_id)
        self.width = pixel_count("width", self.width)
        self.height = pixel_count("height", self.height)
        if (self.width is None) != (self.height is None):
            raise InputError("give both width and height, or neither")

        names = self.vocabulary
        classes, predicates = (len(names.objects), len(names.predicates)) if names else (None, None)
        self.boxes = floats("boxes", self.boxes, (None, 4))
        check_box_count(n := len(self.boxes))
        self.labels = indices("labels", self.labels, (n,), classes)
        if self.verified_labels is not None:
            self.verified_labels = indices("verified", self.verified_labels, (None,), classes)
        self.attributes = indices("attributes", self.attributes, (None, 2))
        if len(self.attributes):
            owners, ids = self.attributes.T
            check_range("attributes' objects", owners, n)
            check_range("attributes", ids, len(names.attributes) if names else None)
        self.pairs = indices("subjects and objects", self.pairs, (None, 2), n)
        p = len(self.pairs)
        self.triplet_pairs = indices("triplet_pairs", self.triplet_pairs, (None,), p)
        r = len(self.triplet_pairs)
        self.predicates = indices("predicates", self.predicates, (r,), predicates)

        self._check("scores", (n,), np.float64)
        self._check("attribute_scores", (len(self.attributes),), np.float64)
        self._check("triplet_scores", (r,), np.float64)
        self._check("class_probs", (n, None if classes is None else classes + 1))
        self._check("predicate_probs", (p, None if predicates is None else predicates + 1))
        self._check("class_boxes", (n, None, 4))
        self._check("features", (n, None))
        self._check("pair_features", (p, None))

    def _check(self, name: str, shape: Shape, dtype: type = np.float32) -> None:
        if (value := getattr(self, name)) is not None:
            setattr(self, name, floats(name, value, shape, dtype))

    @classmethod
    def _from_parsed(cls, fields: dict[str, Any]) -> "SceneGraph":
        """For a reader whose arrays are right in type, shape and range: only NaN is looked for."""
        check_box_count(len(fields["boxes"]))
        for name in _FLOAT_FIELDS:
            if (values := fields.get(name)) is not None:
                check_finite(name, values)
        graph = object.__new__(cls)  # fields that default to None are the class's
        vars(graph).update(_NO_ROWS, **fields)
        return graph

    @classmethod
    def empty(cls, **fields: Any) -> "SceneGraph":
        """A graph with no objects."""
        return cls(boxes=np.zeros((0, 4)), labels=np.zeros(0), **fields)

    @classmethod
    def from_relations(cls, relations: Any, **fields: Any) -> "SceneGraph":
        """Build a graph from (R, 3) rows of subject index, object index and predicate id."""
        rows = indices("relations", relations, (None, 3))
        count = len(floats("boxes", fields.get("boxes"), (None, 4)))
        check_range("subjects and objects", rows[:, :2], count, DanglingRelation)
        first, triplet_pairs = first_occurrences(rows[:, 0] * count + rows[:, 1])
        return cls(
            pairs=rows[first, :2], triplet_pairs=triplet_pairs, predicates=rows[:, 2], **fields
        )

    @property
    def relations(self) -> np.ndarray:
        """(R, 3): each triplet's subject index, object index and predicate id."""
        return np.column_stack([self.pairs[self.triplet_pairs], self.predicates])

    @property
    def names(self) -> Vocabulary:
        """The vocabulary, for code that cannot do without one."""
        if self.vocabulary is None:
            raise InputError(f"the graph of image {self.image_id!r} has no vocabulary")
        return self.vocabulary

    def triplets(self) -> list[Triplet]:
        """The triplets by name, in stored order. A model stores its best first."""
        classes = [self.names.objects[label] for label in self.labels]
        scores = self.triplet_scores
        return [
            Triplet(
                subject=classes[s],
                predicate=self.names.predicates[p],
                object=classes[o],
                score=None if scores is None else float(scores[i]),
                subject_index=s,
                object_index=o,
            )
            for i, (s, o, p) in enumerate(self.relations.tolist())
        ]

    def implied_scores(self, pairs: np.ndarray, predicates: np.ndarray) -> np.ndarray:
        """(n,) for triplets that state none: both boxes' scores, times any probability."""
        box_scores = np.ones(len(self.boxes)) if self.scores is None else self.scores
        probs = None if self.predicate_probs is None else self.predicate_probs[pairs, predicates]
        return triplet_scores(box_scores, self.pairs[pairs], probs)

    def ids_by_kind(self) -> dict[str, np.ndarray]:
        """The id behind each use of a name."""
        attributes = self.attributes[:, 1]
        return {"objects": self.labels, "predicates": self.predicates, "attributes": attributes}

    def attribute_rows(self) -> list[list[int]]:
        """For each object, its rows in `attributes` and `attribute_scores`."""
        rows: list[list[int]] = [[] for _ in self.boxes]
        for row, owner in enumerate(self.attributes[:, 0].tolist()):
            rows[owner].append(row)
        return rows

    @property
    def has_picture(self) -> bool:
        return self.image_loader is not None or os.path.isfile(self.image_path or "")

    def image_bytes(self) -> bytes:
        """The image's file, as stored."""
        if self.image_loader is not None:
            return self.image_loader()
        if self.image_path is None:
            raise InputError(f"image {self.image_id!r} has labels but no picture")
        return read_file(self.image_path)

    def read_image(self) -> np.ndarray:
        """(H, W, 3) uint8 RGB, as stored: EXIF rotation is not applied."""
        return decode_image(self.image_bytes(), self.image_path or f"image {self.image_id!r}")

    def with_vocabulary(self, vocabulary: Vocabulary) -> "SceneGraph":
        """The same graph, renumbered by name. A name that it uses must be in `vocabulary`."""
        old = self.names
        if old is vocabulary or old == vocabulary:
            return self

        def ids(kind: str, values: np.ndarray) -> np.ndarray:
            return vocabulary.ids(kind, [getattr(old, kind)[i] for i in values])

        def columns(kind: str, values: np.ndarray | None) -> np.ndarray | None:
            if values is None:
                return None
            used = np.flatnonzero(values[:, :-1].any(axis=(0, *range(2, values.ndim))))
            shape = (len(values), len(getattr(vocabulary, kind)) + 1, *values.shape[2:])
            moved = np.zeros(shape, values.dtype)
            moved[:, ids(kind, used)], moved[:, -1] = values[:, used], values[:, -1]
            return moved

        verified, class_boxes = self.verified_labels, self.class_boxes
        shared_box = class_boxes is not None and class_boxes.shape[1] == 1
        owners, attributes = self.attributes.T
        return replace(
            self,
            vocabulary=vocabulary,
            labels=ids("objects", self.labels),
            verified_labels=None if verified is None else ids("objects", verified),
            class_probs=columns("objects", self.class_probs),
            class_boxes=class_boxes if shared_box else columns("objects", class_boxes),
            attributes=np.column_stack([owners, ids("attributes", attributes)]),
            predicates=ids("predicates", self.predicates),
            predicate_probs=columns("predicates", self.predicate_probs),
        )

    def in_units_of(self, other: "SceneGraph") -> "SceneGraph":
        """The same graph with boxes that are normalised if `other`'s are, and else in pixels."""
        if self.normalized == other.normalized:
            return self
        if not len(self.boxes):
            return replace(self, normalized=other.normalized)
        width, height = (self.width, self.height) if self.width else (other.width, other.height)
        if width is None or height is None:
            raise InputError(
                "boxes must be converted between pixels and 0..1, but the image's size is unknown"
            )
        size = np.array([width, height] * 2)
        boxes = self.boxes / size if other.normalized else self.boxes * size
        return replace(self, boxes=boxes, normalized=other.normalized, width=width, height=height)

    def in_pixels(self) -> "SceneGraph":
        return self.in_units_of(SceneGraph.empty()) if self.normalized else self

    def to_networkx(self) -> Any:
        """A MultiDiGraph with a node for each object, by its index, and an edge for each triplet.

        Nodes have "name", "box", "score" and "attributes"; edges have "predicate" and "score".
        """
        try:
            import networkx
        except ImportError:
            raise InputError("to convert a graph, run: pip install networkx") from None
        result = networkx.MultiDiGraph(image_id=self.image_id)
        for index, rows in enumerate(self.attribute_rows()):
            result.add_node(
                index,
                name=self.names.objects[self.labels[index]],
                box=self.boxes[index].tolist(),
                score=None if self.scores is None else float(self.scores[index]),
                attributes=[self.names.attributes[i] for i in self.attributes[rows, 1]],
            )
        for x in self.triplets():
            result.add_edge(x.subject_index, x.object_index, predicate=x.predicate, score=x.score)
        return result

    def draw(self, path: str | os.PathLike[str], *, min_score: float = 0.0) -> None:
        """Save the boxes beside the graph, as a .png or an .svg, with what reaches `min_score`."""
        from .viewer.draw import draw_scene_graph

        draw_scene_graph(self, Path(path), min_score=min_score)

    def _repr_png_(self) -> bytes | None:
        """For notebooks."""
        from .viewer.draw import render

        return None if self.vocabulary is None else render(self, "png")

    def __repr__(self) -> str:
        counts = f"{len(self.boxes)} objects, {len(self.predicates)} triplets"
        return f"SceneGraph({self.image_id!r}, {counts})"
