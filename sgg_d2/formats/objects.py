"""The JSON list of an image's objects, which the TSV and JSON Lines formats spell differently."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import floats
from ..errors import InputError
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .records import box_column, column, encode_blob, listing, optional_column, vector_column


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

    def to_memory(self, values: np.ndarray | None) -> np.ndarray | None:
        """Move background to the end of axis 1."""
        return np.roll(values, -1, 1) if self.background_first and values is not None else values

    def to_disk(self, values: np.ndarray | None) -> np.ndarray | None:
        return np.roll(values, 1, 1) if self.background_first and values is not None else values


def parse_objects(objects: Any, vocabulary: Vocabulary, keys: ObjectSpelling) -> dict[str, Any]:
    """The SceneGraph fields that a list of objects holds."""
    objects = listing("objects", objects)
    boxes = box_column("object", objects, keys.box)
    width = len(vocabulary.objects) + 1
    class_boxes = vector_column("object", objects, keys.class_boxes)
    if class_boxes is not None:
        if class_boxes.shape[1] not in (4, 4 * width):
            raise InputError(f'"{keys.class_boxes}" must have 4 or {4 * width} values')
        class_boxes = class_boxes.reshape(len(objects), -1, 4)
    return {
        "boxes": boxes,
        "labels": vocabulary.ids("objects", column("object", objects, keys.label)),
        "scores": optional_column("object", objects, keys.score, default=1.0),
        "class_probs": keys.to_memory(vector_column("object", objects, keys.class_probs, width)),
        "class_boxes": keys.to_memory(class_boxes),
        "features": vector_column("object", objects, "feature"),
        **_parse_attributes(objects, vocabulary, keys),
    }


def _parse_attributes(
    objects: list[dict], vocabulary: Vocabulary, keys: ObjectSpelling
) -> dict[str, Any]:
    owners, names, scores, scored = [], [], [], False
    for index, record in enumerate(objects):
        if record.get("attributes") is None:
            continue
        listed = listing(f'"attributes" of object {index}', record["attributes"])
        weights = [1.0] * len(listed)
        if (given := record.get(keys.attribute_scores)) is not None:
            what = f'"{keys.attribute_scores}" of object {index}'
            weights, scored = floats(what, given, (len(listed),)).tolist(), True
        for name, weight in zip(listed, weights):
            if weight or not keys.zero_is_padding:
                owners.append(index)
                names.append(name)
                scores.append(weight)
    ids = vocabulary.ids("attributes", names)
    return {
        "attributes": np.column_stack([np.array(owners, dtype=np.int64), ids]),
        "attribute_scores": scores if scored else None,
    }


def set_column(records: list[dict], key: str, values: np.ndarray | None) -> None:
    """Give each record its row of `values`, if there are any: a number, or else a blob."""
    if values is not None:
        for record, value in zip(records, values):
            record[key] = float(value) if values.ndim == 1 else encode_blob(value)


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
