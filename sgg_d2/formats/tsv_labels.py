"""The JSON in a row of the paper's label, detection and prediction TSVs."""

from typing import Any

import numpy as np

from ..arrays import first_occurrences, indices, pixel_count
from ..errors import InputError, brief
from ..files import parse_json
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .objects import ObjectSpelling, format_objects, parse_objects, set_column
from .records import column, listing, mapping, optional_column, vector_column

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
    label = parse_json(text)
    label = {"objects": label} if isinstance(label, list) else mapping("a label", label)
    if "objects" not in label:
        raise InputError('there is no "objects" list')
    objects = listing('"objects"', label["objects"])
    if boxes_only:
        keys = (_KEYS.box, _KEYS.label, _KEYS.score)
        objects = [{k: o[k] for k in keys if k in mapping("an object", o)} for o in objects]
        return parse_objects(objects, vocabulary, _KEYS)
    if not vocabulary.attributes:  # a label map without attributes turns them off
        objects = [{**mapping("an object", o), "attributes": None} for o in objects]
    relations = listing('"relations"', label.get("relations"))
    return {
        **parse_objects(objects, vocabulary, _KEYS),
        **_parse_relations(relations, len(objects), vocabulary),
    }


def _parse_relations(relations: list, count: int, vocabulary: Vocabulary) -> dict[str, Any]:
    listed = zip(column("relation", relations, "subj_id"), column("relation", relations, "obj_id"))
    ends = indices('"subj_id" and "obj_id" of the relations', list(listed), (None, 2), count)
    probs = vector_column("relation", relations, "scores_all", len(vocabulary.predicates) + 1)
    features = vector_column("relation", relations, "relation_feature")

    # Rows share a pair only if their vectors agree too, so that nothing in the file is lost.
    pair_of: dict[tuple, int] = {}
    keys = [
        pair_of.setdefault((s, o, str(r.get("scores_all")), str(r.get("relation_feature"))), i)
        for i, ((s, o), r) in enumerate(zip(ends.tolist(), relations))
    ]
    first, triplet_pairs = first_occurrences(np.array(keys, dtype=np.int64))
    fields = {
        "pairs": ends[first],
        "predicate_probs": None if probs is None else _KEYS.to_memory(probs[first]),
        "pair_features": None if features is None else features[first],
    }
    if probs is not None and not any("class" in relation for relation in relations):
        return fields  # pair form alone, which is all that the recall needs
    return {
        **fields,
        "triplet_pairs": triplet_pairs,
        "predicates": vocabulary.ids("predicates", column("relation", relations, "class")),
        "triplet_scores": optional_column("relation", relations, "conf"),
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
        box_scores = np.ones(len(graph.boxes)) if graph.scores is None else graph.scores
        rows, predicates = np.concatenate([rows, bare]), np.concatenate([predicates, best])
        derived = box_scores[graph.pairs[rows]].prod(axis=1) * probs[rows, predicates]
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
