"""Convert between JSON records and the arrays of a graph, for JSON Lines and the paper's TSV.

This is the hot path of scoring a large file. msgspec checks types and decodes base64 as it goes.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress
from operator import iadd
from typing import Any

import msgspec
import numpy as np

from ...graph.scene_graph import SceneGraph
from ...graph.vocabulary import Vocabulary
from ...utils.arrays import check_range, pack_numbers
from ...utils.errors import DanglingRelation, InputError, warn_once
from .keys import SCORE_KEYS
from .records import Box

Vector = bytes | list[float] | None  # base64 of little-endian float32 values, or plain numbers

_SCORE_KEY = re.compile(rf'"(?:{"|".join(SCORE_KEYS)})"(?=\s*:\s*"?[-.\d])'.encode())


def decode_scored(
    decode: Callable[[bytes], Any], text: bytes, key: str, lists: Sequence[str]
) -> Any:
    """Decode a record whose `lists` have their scores under `key`, or else other SCORE_KEYS."""
    record = decode(text)
    unscored = [x for x in lists if (rows := getattr(record, x, None)) and rows[0].score is None]
    # This search is much faster than the pattern's.
    if unscored and any(name != key and f'"{name}"'.encode() in text for name in SCORE_KEYS):
        rescored = decode(_SCORE_KEY.sub(f'"{key}"'.encode(), text))
        for name in unscored:
            setattr(record, name, getattr(rescored, name))
    return record


def _flatten(rows: Iterable[tuple]) -> list:
    return reduce(iadd, rows, [])  # This is faster than `chain`.


class Columns(dict[str, list]):
    """N msgspec Structs, transposed into a list of N values for each JSON key.

    Args:
        noun: What messages call one record, such as "triplet".
    """

    def __init__(self, noun: str, records: Sequence[Any], record_type: Any) -> None:
        keys = record_type.__struct_encode_fields__
        values = _flatten(map(msgspec.structs.astuple, records))
        super().__init__({key: values[i :: len(keys)] for i, key in enumerate(keys)})
        self._noun = noun

    def optional(self, key: str) -> list | None:
        """Return a column that all records have, or None if none has. A mix is an InputError."""
        values = self[key]
        if values and values[0] is not None and None not in values:
            return values
        if values.count(None) < len(values):
            raise InputError(f'{self._noun} {values.index(None)} has no "{key}", though others do')
        return None

    def vectors(self, key: str, length: int | None = None) -> np.ndarray | None:
        """Stack an optional column of `Vector`s into (N, length) float32.

        `length` defaults to that of the first vector.
        """
        if (values := self.optional(key)) is None:
            return None
        try:
            data = bytearray().join(values)
        except TypeError:  # Some of the vectors are lists of numbers.
            with np.errstate(over="ignore"):  # The graph's checks report an infinite value later.
                values = [x if type(x) is bytes else np.array(x, "<f4").tobytes() for x in values]
            data = bytearray().join(values)
        length = length or len(values[0]) // 4
        if set(map(len, values)) != {4 * length}:
            row, size = next((i, len(x)) for i, x in enumerate(values) if len(x) != 4 * length)
            raise InputError(
                f'"{key}" of {self._noun} {row} has {size / 4:g} values, but needs {length}'
            )
        return np.frombuffer(data, dtype="<f4").reshape(len(values), length)

    def pairs(self, subject_key: str, object_key: str, object_count: int) -> np.ndarray:
        """Return two columns of `Index` as (N, 2) pairs, or raise a DanglingRelation."""
        ends = self[subject_key] + self[object_key]
        pairs = pack_numbers("q", ends).reshape(2, -1).T
        if ends and max(ends) >= object_count:
            what = f'"{subject_key}" and "{object_key}" of the {self._noun}s'
            check_range(what, pairs, object_count, DanglingRelation)
        return pairs


def set_column(records: list[dict], key: str, values: np.ndarray | None) -> None:
    """Store each row of `values` under `key` in its record. Do nothing if `values` is None.

    An (N,) array gives plain numbers. With more axes, each row becomes base64 of float32 values.
    """
    if values is None:
        return
    rows = values.tolist() if values.ndim == 1 else map(encode_vector, values)
    for record, row in zip(records, rows):
        record[key] = row


def encode_vector(values: np.ndarray) -> str:
    """Return an array as base64 of little-endian float32 values, in row-major order."""
    return b64encode(values.astype("<f4", copy=False).tobytes()).decode("ascii")


@dataclass(frozen=True)
class ObjectSchema:
    """How a format stores an object. The defaults are those of our JSON Lines.

    Attributes:
        box, label, score, class_probs, class_boxes, attribute_scores: The JSON key of that field.
        background_first: Whether background comes first in vectors with one entry per class.
            In a SceneGraph it comes last.
        zero_is_padding: Whether an attribute with the score 0 is only padding.
    """

    box: str = "box"
    label: str = "label"
    score: str = "score"
    class_probs: str = "probs"
    class_boxes: str = "class_boxes"
    attribute_scores: str = "attribute_scores"
    background_first: bool = False
    zero_is_padding: bool = False

    @cached_property
    def detection_type(self) -> Any:
        """The msgspec Struct that decodes only an object's box, label and score."""
        fields: list = [("box", Box), ("label", str), ("score", float | None, None)]
        return msgspec.defstruct("Detection", fields, rename=vars(self), gc=False)

    @cached_property
    def record_type(self) -> Any:
        """The msgspec Struct that decodes every field of an object."""
        fields: list = [
            *((name, Vector, None) for name in ("class_probs", "class_boxes", "feature")),
            ("track_id", Any, None),
            ("attributes", list[str] | None, None),
            ("attribute_scores", list[float] | None, None),
        ]
        return msgspec.defstruct("Object", fields, bases=(self.detection_type,), rename=vars(self))

    def to_graph_order(self, values: np.ndarray | None) -> np.ndarray | None:
        """Move background from where the format stores it to the end of axis 1."""
        if values is None or not self.background_first:
            return values
        return np.concatenate([values[:, 1:], values[:, :1]], axis=1)

    def to_file_order(self, values: np.ndarray | None) -> np.ndarray | None:
        """Move background from the end of axis 1 to where the format stores it."""
        if values is None or not self.background_first:
            return values
        return np.roll(values, 1, axis=1)

    def parse(
        self, objects: Sequence[Any], vocabulary: Vocabulary, file: object, with_attributes: bool
    ) -> dict[str, Any]:
        """Return the SceneGraph fields that describe `objects`.

        Args:
            objects: Records of `record_type` or of `detection_type`. If only some of them have a
                score, the others get 1.
            vocabulary: Gives the ids of class and attribute names.
            file: The file that has the objects, for warnings.
            with_attributes: If False, any attributes are ignored.
        """
        count = len(objects)
        columns = Columns("object", objects, type(objects[0]) if objects else self.detection_type)
        fields: dict[str, Any] = {
            "boxes": pack_numbers("d", _flatten(columns[self.box])).reshape(count, 4),
            "labels": vocabulary.ids("objects", columns[self.label]),
        }
        scores = columns[self.score]
        unscored = scores.count(None)
        if 0 < unscored < count:
            warn_once(f"{file}: some boxes have no score though others do, and count as 1.")
            scores = [1 if x is None else x for x in scores]
        if unscored < count:
            fields["scores"] = pack_numbers("d", scores)
        if "feature" not in columns:  # These are records of `detection_type`.
            return fields

        width = len(vocabulary.objects) + 1
        if (class_boxes := columns.vectors(self.class_boxes)) is not None:
            if class_boxes.shape[1] not in (4, 4 * width):
                raise InputError(f'"{self.class_boxes}" must have 4 or {4 * width} values')
            fields["class_boxes"] = self.to_graph_order(class_boxes.reshape(count, -1, 4))
        fields["class_probs"] = self.to_graph_order(columns.vectors(self.class_probs, width))
        fields["features"] = columns.vectors("feature")
        # A user's own "track_id" of another kind is ignored, as any unknown key is.
        if all(type(x) is int and 0 <= x < 2**63 for x in columns["track_id"]):
            fields["track_ids"] = np.array(columns["track_id"])
        if with_attributes and any(columns["attributes"]):
            fields.update(self._parse_attributes(objects, vocabulary))
        return fields

    def _parse_attributes(self, objects: Sequence[Any], vocabulary: Vocabulary) -> dict[str, Any]:
        owners: list = []
        names: list = []
        scores: list = []
        for index, obj in enumerate(objects):
            count = len(obj.attributes or ())
            owners += [index] * count
            names += obj.attributes or ()
            scores += [1.0] * count if obj.attribute_scores is None else obj.attribute_scores
            if len(scores) != len(names):
                raise InputError(
                    f'"{self.attribute_scores}" of object {index} needs {count} values, one for '
                    "each attribute"
                )
        if self.zero_is_padding and 0 in scores:
            owners, names, scores = [list(compress(x, scores)) for x in (owners, names, scores)]
        ids = vocabulary.ids("attributes", names)
        has_scores = any(obj.attribute_scores for obj in objects)
        return {
            "attributes": np.column_stack([pack_numbers("q", owners), ids]),
            "attribute_scores": pack_numbers("d", scores) if has_scores else None,
        }

    def format(self, graph: SceneGraph) -> list[dict]:
        """Return a JSON record for each object of `graph`."""
        boxes = zip(graph.boxes.tolist(), graph.class_names())
        objects: list[dict] = [{self.box: box, self.label: name} for box, name in boxes]
        set_column(objects, self.score, graph.scores)
        if graph.names.attributes:
            for record, names, rows in zip(
                objects, graph.attribute_names(), graph.attribute_rows()
            ):
                record["attributes"] = names
                if graph.attribute_scores is not None:
                    record[self.attribute_scores] = graph.attribute_scores[rows].tolist()
        set_column(objects, self.class_probs, self.to_file_order(graph.class_probs))
        set_column(objects, self.class_boxes, self.to_file_order(graph.class_boxes))
        set_column(objects, "feature", graph.features)
        return objects
