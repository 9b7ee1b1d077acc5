"""The JSON list of an image's objects, which the TSV and JSON Lines formats spell differently."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from ..graph import SceneGraph
from ..utils.arrays import packed
from ..utils.errors import InputError
from ..vocabulary import Vocabulary
from .text.json import Vector, columns, set_column, vectors


@dataclass(frozen=True)
class ObjectSpelling:
    """A format's key for each field of an object."""

    box: str
    label: str
    score: str
    class_probs: str
    class_boxes: str
    attribute_scores: str
    background_first: bool  # in vectors with one entry per class
    zero_is_padding: bool  # among attribute scores

    @cached_property
    def detection(self) -> Any:
        """The record type with a box, a label and a score, which skips all else."""
        return self._record_type([])

    @cached_property
    def record(self) -> Any:
        """The record type with every field."""
        vectors = [(name, Vector, None) for name in ("class_probs", "class_boxes", "feature")]
        lists = [
            ("attributes", list[str] | None, None),
            ("attribute_scores", list[float] | None, None),
        ]
        return self._record_type([*vectors, *lists])

    def _record_type(self, more: list) -> Any:
        box = ("box", tuple[float, float, float, float])
        fields = [box, ("label", str), ("score", float | None, None), *more]
        return msgspec.defstruct("Object", fields, rename=lambda n: getattr(self, n, n), gc=False)

    def to_memory(self, values: np.ndarray | None) -> np.ndarray | None:
        """Move background to the end of axis 1."""
        if values is None or not self.background_first:
            return values
        return np.concatenate([values[:, 1:], values[:, :1]], axis=1)

    def to_disk(self, values: np.ndarray | None) -> np.ndarray | None:
        return np.roll(values, 1, 1) if self.background_first and values is not None else values


def parse_objects(
    objects: Sequence[Any], vocabulary: Vocabulary, keys: ObjectSpelling, attributes: bool = True
) -> dict[str, Any]:
    """The SceneGraph fields in a list of `keys.record` or `keys.detection`."""
    count = len(objects)
    found = columns(objects, type(objects[0]) if objects else keys.record)
    fields: dict[str, Any] = {
        "boxes": packed("d", [*chain.from_iterable(found["box"])]).reshape(count, 4),
        "labels": vocabulary.ids("objects", found["label"]),
    }
    if (gaps := found["score"].count(None)) < count:
        scores = [1 if x is None else x for x in found["score"]] if gaps else found["score"]
        fields["scores"] = packed("d", scores)
    if "feature" not in found:
        return fields

    width = len(vocabulary.objects) + 1
    if (boxes := vectors("object", keys.class_boxes, found["class_boxes"])) is not None:
        if boxes.shape[1] not in (4, 4 * width):
            raise InputError(f'"{keys.class_boxes}" must have 4 or {4 * width} values')
        fields["class_boxes"] = keys.to_memory(boxes.reshape(count, -1, 4))
    probs = vectors("object", keys.class_probs, found["class_probs"], width)
    fields["class_probs"] = keys.to_memory(probs)
    fields["features"] = vectors("object", "feature", found["feature"])
    if attributes and any(found["attributes"]):
        fields.update(_parse_attributes(found, vocabulary, keys))
    return fields


def _parse_attributes(
    found: dict[str, tuple], vocabulary: Vocabulary, keys: ObjectSpelling
) -> dict[str, Any]:
    owners, names, scores = [], [], []
    for index, (listed, given) in enumerate(zip(found["attributes"], found["attribute_scores"])):
        listed = listed or []
        if given is not None and len(given) != len(listed):
            raise InputError(
                f'"{keys.attribute_scores}" of object {index} needs {len(listed)} values'
            )
        for name, score in zip(listed, given or [1.0] * len(listed)):
            if score or not keys.zero_is_padding:
                owners.append(index)
                names.append(name)
                scores.append(score)
    ids = vocabulary.ids("attributes", names)
    return {
        "attributes": np.column_stack([np.array(owners, dtype=np.int64), ids]),
        "attribute_scores": packed("d", scores) if any(found["attribute_scores"]) else None,
    }


def format_objects(graph: SceneGraph, keys: ObjectSpelling) -> list[dict]:
    names = graph.names
    objects: list[dict] = [
        {keys.box: box, keys.label: names.objects[label]}
        for box, label in zip(graph.boxes.tolist(), graph.labels)
    ]
    set_column(objects, keys.score, graph.scores)
    if names.attributes:
        for record, rows in zip(objects, graph.attribute_rows()):
            record["attributes"] = [names.attributes[i] for i in graph.attributes[rows, 1]]
            if graph.attribute_scores is not None:
                record[keys.attribute_scores] = graph.attribute_scores[rows].tolist()
    set_column(objects, keys.class_probs, keys.to_disk(graph.class_probs))
    set_column(objects, keys.class_boxes, keys.to_disk(graph.class_boxes))
    set_column(objects, "feature", graph.features)
    return objects
