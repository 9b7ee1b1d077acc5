"""Converting tensors of the paper's checkpoints to our keys and layouts.

The paper's code puts background first, and ours puts it last or has no entry for it.
"""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

Convert = Callable[[Tensor], Tensor]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _background_last(tensor: Tensor) -> Tensor:
    return tensor.roll(-1, 0)


def _without_background(tensor: Tensor) -> Tensor:
    return tensor[1:]


def _prior_table(tensor: Tensor) -> Tensor:
    """((C + 1)², K + 1) to (C, C, K + 1)."""
    side = math.isqrt(len(tensor))
    return tensor.view(side, side, -1)[1:, 1:].roll(-1, 2)


_THEIRS = "relation_head.rel_predictor."
_OURS = "roi_heads.relation_head.predictor."

# The start of their key, the start of ours, and what happens to the tensor.
_RULES: list[tuple[str, str, Convert]] = [
    *(
        (f"{theirs}.{their_layer}.", f"{_OURS}{ours}.{our_layer}.", _same)
        for theirs, ours in (
            ("subj_feature_extractor", "subject_features"),
            ("obj_feature_extractor", "object_features"),
            (f"{_THEIRS}pred_feature_extractor", "union_features"),
        )
        for their_layer, our_layer in (("fc6", "fc1"), ("fc7", "fc2"))
    ),
    (
        "relation_head.freq_bias.obj_baseline.weight",
        "roi_heads.relation_head.frequency_bias.bias",
        _prior_table,
    ),
    *(
        (_THEIRS + theirs, _OURS + ours, convert)
        for theirs, ours, convert in (  # RelDN
            ("rel_embedding.0.", "visual_fc1.", _same),
            ("rel_embedding.2.", "visual_fc2.", _same),
            ("rel_pred_predictor.cls_score.", "visual_classifier.", _background_last),
            ("rel_subj_predictor.cls_score.", "subject_classifier.", _background_last),
            ("rel_obj_predictor.cls_score.", "object_classifier.", _background_last),
            ("rel_spatial_feat.model.0.", "spatial_fc1.", _same),
            ("rel_spatial_feat.model.2.", "spatial_fc2.", _same),
            ("rel_spt_predictor.", "spatial_classifier.", _background_last),
            ("freq_bias.obj_baseline.weight", "semantic.bias", _prior_table),
        )
    ),
    *(
        (f"{head}.predictor.{theirs}.", f"roi_heads.attribute_head.{ours}.", convert)
        for head in ("attribute", "attribute_head")  # in a detector; in a relation model
        for theirs, ours, convert in (
            ("cls_embedding", "class_embedding", _without_background),
            ("fc_attr", "fc", _same),
            ("attr_score", "classifier", _background_last),
        )
    ),
]


def convert_reference_tensors(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[str]]:
    """Convert RelDN's tensors, the frequency bias and the attribute head.

    Returns the tensors under SceneGraphRCNN's keys, and the keys that no rule covers.
    """
    prefix = "module." if all(key.startswith("module.") for key in tensors) else ""
    converted, unused = {}, []
    for key, tensor in tensors.items():
        name = key.removeprefix(prefix)
        for theirs, ours, convert in _RULES:
            if name.startswith(theirs):
                converted[ours + name.removeprefix(theirs)] = convert(tensor)
                break
        else:
            unused.append(key)
    return converted, unused
