"""From the model's output to a SceneGraph."""

from collections.abc import Collection
from typing import Any

import numpy as np
import orjson
from torch import Tensor

from ..graph import SceneGraph

FIELDS = ("features", "attributes", "relations", "relation_features", "class_probs")


def _decimals(values: Tensor) -> np.ndarray:
    """float32 as the float64 of its shortest decimal: 0.1 and not 0.10000000149.

    A file then holds short numbers, and exactly those that were scored.
    """
    array = np.ascontiguousarray(values.detach().float().cpu().numpy())
    numbers = orjson.loads(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY))
    return np.array(numbers, dtype=np.float64).reshape(array.shape)


def _vectors(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def to_scene_graph(
    output: dict[str, Any], wanted: Collection[str] = ("attributes", "relations"), **fields: Any
) -> SceneGraph:
    """One image's objects, with those of `wanted`, which are among FIELDS, that it has.

    `fields` are further fields of the graph, such as its image id and vocabulary.
    """
    instances = output["instances"]
    fields.update(
        boxes=_decimals(instances.pred_boxes.tensor),
        labels=instances.pred_classes.cpu().numpy(),
        scores=_decimals(instances.scores),
    )
    if "features" in wanted:
        fields["features"] = _vectors(instances.features)
    if "class_probs" in wanted:
        fields["class_probs"] = _vectors(instances.pred_class_probs)
    if "attributes" in wanted and instances.has("pred_attributes"):
        ids = instances.pred_attributes.cpu().numpy()
        owners, slots = np.nonzero(ids >= 0)
        fields["attributes"] = np.column_stack([owners, ids[owners, slots]])
        fields["attribute_scores"] = _decimals(instances.attribute_scores)[owners, slots]
    if "relations" in wanted and "relations" in output:
        relations = output["relations"]
        fields.update(
            pairs=relations.pairs.cpu().numpy(),
            predicate_probs=_vectors(relations.probs),
            triplet_pairs=relations.triplet_pairs.cpu().numpy(),
            predicates=relations.predicates.cpu().numpy(),
            triplet_scores=_decimals(relations.scores),
        )
        if "relation_features" in wanted:
            fields["pair_features"] = _vectors(relations.features)
    return SceneGraph(**fields)
