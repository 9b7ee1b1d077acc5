"""The JSON in a row of the paper's label, detection and prediction TSVs."""

from typing import Any

import msgspec
import numpy as np

from ...graph import SceneGraph
from ...utils.arrays import check_range, packed, pixel_count
from ...utils.errors import DanglingRelation, InputError, brief, located
from ...utils.files import parse_json
from ...vocabulary import Vocabulary
from ..objects import ObjectSpelling, format_objects, parse_objects
from ..text.json import Decoder, Index, Vector, all_or_none, columns, set_column, vectors
from .table import Table

_KEYS = ObjectSpelling(
    box="rect",
    label="class",
    score="conf",
    class_probs="scores_all",
    class_boxes="boxes_all",
    attribute_scores="attr_scores",
    background_first=True,
    zero_is_padding=True,
)
_ATTRIBUTE_SLOTS = 16


class _Relation(msgspec.Struct, rename={"predicate": "class"}, gc=False):
    subj_id: Index
    obj_id: Index
    predicate: str | None = None
    conf: float | None = None
    scores_all: Vector = None
    relation_feature: Vector = None


def _decoder(object_type: Any, *more: tuple) -> Decoder:
    """Of `{"objects": [...], ...}`, or of the bare list."""
    objects: Any = list[object_type]
    return Decoder(msgspec.defstruct("Label", [("objects", objects | None), *more]) | objects)


_decode_label = _decoder(_KEYS.record, ("relations", list[_Relation] | None, None))
_decode_detections = _decoder(_KEYS.detection)


def parse_size(text: bytes) -> dict[str, Any]:
    """`[{"height": H, "width": W}]`, the bare object, or `H W`."""
    size: Any = None
    if text.startswith((b"[", b"{")):
        size = parse_json(text)
        size = size[0] if isinstance(size, list) and len(size) == 1 else size
    elif len(sides := text.decode(errors="replace").split()) == 2:
        size = dict(zip(("height", "width"), sides))
    if not isinstance(size, dict) or None in (size.get("height"), size.get("width")):
        raise InputError(f"expected a height and a width, not {brief(text.decode('latin-1'))}")
    return {side: pixel_count(side, size[side]) for side in ("width", "height")}


def parse_label(text: bytes, vocabulary: Vocabulary, boxes_only: bool = False) -> dict[str, Any]:
    """The SceneGraph fields in a row's JSON. With `boxes_only`: boxes, classes and scores."""
    label = (_decode_detections if boxes_only else _decode_label)(text)
    objects = label if isinstance(label, list) else label.objects or []
    # A label map without attributes turns them off.
    fields = parse_objects(objects, vocabulary, _KEYS, attributes=bool(vocabulary.attributes))
    if relations := getattr(label, "relations", None):
        fields.update(_parse_relations(relations, len(objects), vocabulary))
    return fields


def names_in_use(table: Table, boxes_only: bool = False) -> Vocabulary:
    """The classes and attributes of a TSV that has no label map, sorted. It has no predicates."""
    classes: set[str] = set()
    attributes: set[str] = set()
    for row in range(len(table)):
        text = table.columns(row)[0]
        with located(table.place(row)):
            label = (_decode_detections if boxes_only else _decode_label)(text)
        for x in label if isinstance(label, list) else label.objects or []:
            classes.add(x.label)
            if not boxes_only and x.attributes:
                scores = x.attribute_scores or [1] * len(x.attributes)
                attributes.update(name for name, score in zip(x.attributes, scores) if score)
    return Vocabulary(sorted(classes), attributes=sorted(attributes))


def _parse_relations(relations: list, count: int, vocabulary: Vocabulary) -> dict[str, Any]:
    found = columns(relations, _Relation)
    ends = found["subj_id"] + found["obj_id"]
    pairs = packed("q", ends).reshape(2, -1).T
    if max(ends) >= count:
        check_range('"subj_id" and "obj_id" of the relations', pairs, count, DanglingRelation)
    probs = vectors("relation", "scores_all", found["scores_all"], len(vocabulary.predicates) + 1)
    features = vectors("relation", "relation_feature", found["relation_feature"])

    triplet_pairs = np.arange(len(pairs))
    if len(set(zip(found["subj_id"], found["obj_id"]))) < len(pairs):
        # Rows share a pair only if their vectors agree too, so that nothing in the file is lost.
        parts = [map(np.ndarray.tobytes, x) for x in (probs, features) if x is not None]
        keys = zip(found["subj_id"], found["obj_id"], *parts)
        numbers: dict[tuple, int] = {}
        triplet_pairs = packed("q", [numbers.setdefault(key, len(numbers)) for key in keys])
        first = np.maximum.accumulate(triplet_pairs).searchsorted(np.arange(len(numbers)))
        pairs = pairs[first]
        probs, features = (None if x is None else x[first] for x in (probs, features))
    fields = {"pairs": pairs, "predicate_probs": _KEYS.to_memory(probs), "pair_features": features}

    names = all_or_none("relation", "class", found["predicate"])
    if names is None and probs is None:
        raise InputError('relation 0 has no "class"')
    if names is None:
        return fields  # pair form alone, which is all that the recalls need
    scores = all_or_none("relation", "conf", found["conf"])
    return {
        **fields,
        "triplet_pairs": triplet_pairs,
        "predicates": vocabulary.ids("predicates", names),
        "triplet_scores": None if scores is None else packed("d", scores),
    }


def format_label(graph: SceneGraph) -> dict[str, Any]:
    objects = format_objects(graph, _KEYS)
    for index, record in enumerate(objects):
        if graph.scores is not None:
            record["bbox_id"] = index
        if _KEYS.attribute_scores in record:
            ranked = zip(record["attributes"], record[_KEYS.attribute_scores])
            slots = sorted(ranked, key=lambda slot: -slot[1])
            slots += [("__no_attribute__", 0.0)] * (_ATTRIBUTE_SLOTS - len(slots))
            record["attributes"], record[_KEYS.attribute_scores] = zip(*slots)
    return {"objects": objects, "relations": _format_relations(graph)}


def _format_relations(graph: SceneGraph) -> list[dict]:
    rows, predicates, scores = graph.triplet_pairs, graph.predicates, graph.triplet_scores
    probs = graph.predicate_probs
    bare = np.setdiff1d(np.arange(len(graph.pairs)), rows)
    if probs is not None and len(bare):
        # The format has no pair without a triplet, so such a pair gets its best predicate.
        best = probs[bare, :-1].argmax(axis=1)
        rows, predicates = np.concatenate([rows, bare]), np.concatenate([predicates, best])
        derived = graph.implied_scores(rows, predicates)
        scores = derived if scores is None else np.concatenate([scores, derived[len(scores) :]])

    relations = [
        {"subj_id": s, "obj_id": o, "class": graph.names.predicates[predicate]}
        for (s, o), predicate in zip(graph.pairs[rows].tolist(), predicates)
    ]
    set_column(relations, "conf", scores)
    if probs is not None:
        set_column(relations, "scores_all", _KEYS.to_disk(probs[rows]))
    if graph.pair_features is not None:
        set_column(relations, "relation_feature", graph.pair_features[rows])
    return relations if scores is None else sorted(relations, key=lambda r: -r["conf"])
