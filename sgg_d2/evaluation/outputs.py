"""From the model's output to a SceneGraph."""

from typing import Any

import numpy as np
import orjson
from torch import Tensor

from ..graph import SceneGraph


def _decimals(values: Tensor) -> np.ndarray:
    """float32 as the float64 of its shortest decimal: 0.1 and not 0.10000000149.

    A file then holds short numbers, and exactly those that were scored.
    """
    array = np.ascontiguousarray(values.detach().float().cpu().numpy())
    numbers = orjson.loads(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY))
    return np.array(numbers, dtype=np.float64).reshape(array.shape)


def to_scene_graph(output: dict[str, Any], **fields: Any) -> SceneGraph:
    """One image's objects, attributes and relations, without feature vectors.

    `fields` are further fields of the graph, such as its image id and vocabulary.
    """
    instances = output["instances"].to("cpu")
    fields.update(
        boxes=_decimals(instances.pred_boxes.tensor),
        labels=instances.pred_classes.numpy(),
        scores=_decimals(instances.scores),
    )
    if instances.has("pred_attributes"):
        ids = instances.pred_attributes.numpy()
        owners, slots = np.nonzero(ids >= 0)
        fields["attributes"] = np.column_stack([owners, ids[owners, slots]])
        fields["attribute_scores"] = _decimals(instances.attribute_scores)[owners, slots]
    if "relations" in output:
        relations = output["relations"].to("cpu")
        fields.update(
            pairs=relations.pairs.numpy(),
            predicate_probs=relations.probs.detach().numpy(),
            triplet_pairs=relations.triplet_pairs.numpy(),
            predicates=relations.predicates.numpy(),
            triplet_scores=_decimals(relations.scores),
        )
    return SceneGraph(**fields)
