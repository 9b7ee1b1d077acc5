"""Where the paper's checkpoints keep each of our tensors, and how theirs differs.

The paper's code puts background first, and ours puts it last or has no entry for it.
"""

import math
import re
from collections.abc import Callable

from torch import Tensor

Convert = Callable[[Tensor], Tensor]
# A pattern for the start of our key, the start of theirs, and what happens to their tensor.
Rule = tuple[str, str, Convert]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _rows(tensor: Tensor) -> Tensor:
    """A row for each class or predicate."""
    return tensor.roll(-1, 0)


def _columns(tensor: Tensor) -> Tensor:
    """A layer whose inputs are classes."""
    return tensor.roll(-1, 1) if tensor.ndim == 2 else tensor


def _both(tensor: Tensor) -> Tensor:
    return _columns(_rows(tensor))


def _prior_table(tensor: Tensor) -> Tensor:
    """((C + 1)², K + 1) to (C, C, K + 1)."""
    side = math.isqrt(len(tensor))
    return tensor.reshape(side, side, tensor.shape[1])[1:, 1:].roll(-1, 2)


def _previous_labels(tensor: Tensor) -> Tensor:
    """Start, background and the classes, to the classes and start. Background is never read."""
    return tensor[[*range(2, len(tensor)), 0]]


def _under(ours: str, theirs: str, *rules: tuple) -> list[Rule]:
    """Rules within a module. A rule of two parts leaves the tensor as it is."""
    return [(ours + a, theirs + b, convert[0] if convert else _same) for a, b, *convert in rules]


def _extractor(ours: str, theirs: str) -> list[Rule]:
    return _under(ours, theirs, ("fc1.", "fc6."), ("fc2.", "fc7."))


def _backbone(ours: str, theirs: str) -> list[Rule]:
    return _under(
        ours,
        theirs,
        ("(?:bottom_up.)?stem.", "body.stem."),
        *((f"(?:bottom_up.)?res{n + 1}.", f"body.layer{n}.") for n in range(1, 5)),
        *((f"fpn_lateral{n + 1}.", f"fpn.fpn_inner{n}.") for n in range(1, 5)),
        *((f"fpn_output{n + 1}.", f"fpn.fpn_layer{n}.") for n in range(1, 5)),
    )


BOX_EXTRACTOR = "roi_heads.box.feature_extractor."
PREDICTOR = "relation_head.rel_predictor."
BIAS = "relation_head.freq_bias.obj_baseline.weight"
_HEAD = "roi_heads.relation_head."

_COMMON = [
    *_backbone("backbone.", "backbone."),
    *_backbone("relation_backbone.", "rel_backbone."),
    *_under(
        "proposal_generator.rpn_head.",
        "rpn.head.",
        ("conv.", "conv."),
        ("objectness_logits.", "cls_logits."),
        ("anchor_deltas.", "bbox_pred."),
    ),
    ("roi_heads.res5.", f"{BOX_EXTRACTOR}head.layer4.", _same),
    *_extractor("roi_heads.box_head.", BOX_EXTRACTOR),
    *_under(
        "roi_heads.box_predictor.",
        "roi_heads.box.predictor.",
        ("cls_score.", "cls_score.", _rows),
        ("bbox_pred.", "bbox_pred.", lambda tensor: tensor[4:]),
    ),
    *_under(
        "roi_heads.attribute_head.",
        "attribute.predictor.",
        ("class_embedding.", "cls_embedding.", lambda tensor: tensor[1:]),
        ("fc.", "fc_attr."),
        ("classifier.", "attr_score.", _rows),
    ),
    *_extractor(f"{_HEAD}predictor.subject_features.", "subj_feature_extractor."),
    *_extractor(f"{_HEAD}predictor.object_features.", "obj_feature_extractor."),
    *_extractor(f"{_HEAD}predictor.union_features.", f"{PREDICTOR}pred_feature_extractor."),
    (f"{_HEAD}frequency_bias.bias", BIAS, _prior_table),
    *_under(
        f"{_HEAD}proposer.",
        "relation_head.relpn.relationshipness.",
        ("subject_class.0.", "subj_proj.0.", _columns),
        ("subject_class.", "subj_proj."),
        ("object_class.0.", "obj_prof.0.", _columns),
        ("object_class.", "obj_prof."),
        ("subject_place.", "sub_pos_encoder."),
        ("object_place.", "obj_pos_encoder."),
    ),
]


def _message_passing(pair_embedding: str) -> list[tuple]:
    return [
        ("object_embedding.", "obj_embedding."),
        ("pair_embedding.", pair_embedding),
        ("object_classifier.", "obj_predictor.cls_score.", _rows),
        ("pair_classifier.", "pred_predictor.cls_score.", _rows),
    ]


_GRAPH_LAYERS = ("to_objects.0", "to_objects.1", "to_pairs.0", "to_pairs.1", "among_objects")
_PREDICTORS: dict[str, list[tuple]] = {
    "IMP": [
        *_message_passing("pred_embedding."),
        ("object_gru.", "node_gru."),
        ("pair_gru.", "edge_gru."),
        ("object_gates.0.", "subj_node_gate.0."),
        ("object_gates.1.", "obj_node_gate.0."),
        ("pair_gates.0.", "subj_edge_gate.0."),
        ("pair_gates.1.", "obj_edge_gate.0."),
    ],
    "MSDN": [
        *_message_passing("rel_embedding."),
        ("object_update.of_message.", "GRU_object.wih."),
        ("object_update.of_state.", "GRU_object.whh."),
        ("pair_update.of_message.", "GRU_pred.wih."),
        ("pair_update.of_state.", "GRU_pred.whh."),
        ("object_gates.0.", "gate_pred2sub.w."),
        ("object_gates.1.", "gate_pred2obj.w."),
        ("pair_gates.0.", "gate_sub2pred.w."),
        ("pair_gates.1.", "gate_obj2pred.w."),
    ],
    "GRCNN": [
        *_message_passing("rel_embedding."),
        *(
            (f"{ours}.{layer}.", f"gcn_collect_{theirs}.collect_units.{unit}.fc.", convert)
            for ours, theirs, convert in (
                ("on_features", "feat", _same),
                ("on_scores", "score", _both),
            )
            for unit, layer in enumerate(_GRAPH_LAYERS)
        ),
    ],
    "Motifs": [
        ("probs_embedding.", "context.obj_embed.", _rows),
        ("label_embedding.", "context.obj_embed2.", _rows),
        ("position_embedding.", "context.pos_embed."),
        ("edge_lstm.", "context.edge_ctx_rnn."),
        ("to_ends.", "post_lstm_fc."),
        ("pair_classifier.", "predictor.cls_score.", _rows),
        *_under(
            "object_context.",
            "context.",
            ("context.", "obj_ctx_trans."),
            ("classifier.", "decoder_lin.", _rows),
            ("encoder.", "obj_ctx_rnn."),
            ("previous_embedding.", "decoder_rnn.obj_embed.", _previous_labels),
            ("decoder.(weight|bias)_ih", r"decoder_rnn.input_linearity.\1"),
            ("decoder.(weight|bias)_hh", r"decoder_rnn.state_linearity.\1"),
            ("decoder_classifier.", "decoder_rnn.out.", _rows),
        ),
    ],
    "RelDN": [
        ("visual_fc1.", "rel_embedding.0."),
        ("visual_fc2.", "rel_embedding.2."),
        ("visual_classifier.", "rel_pred_predictor.cls_score.", _rows),
        ("subject_classifier.", "rel_subj_predictor.cls_score.", _rows),
        ("object_classifier.", "rel_obj_predictor.cls_score.", _rows),
        ("spatial_fc1.", "rel_spatial_feat.model.0."),
        ("spatial_fc2.", "rel_spatial_feat.model.2."),
        ("spatial_classifier.", "rel_spt_predictor.", _rows),
        ("semantic.bias", "freq_bias.obj_baseline.weight", _prior_table),
    ],
}
_IN_RESNET = [
    (r"\.conv(\d)\.norm\.", r".bn\1."),
    (r"\.shortcut\.norm\.", ".downsample.1."),
    (r"\.shortcut\.", ".downsample.0."),
]


class ReferenceKeys:
    """The rules for a model whose relation head, if it has one, is `predictor`."""

    def __init__(self, predictor: str = "") -> None:
        rules = _COMMON + _under(f"{_HEAD}predictor.", PREDICTOR, *_PREDICTORS.get(predictor, ()))
        self._rules = [(re.compile(a.replace(".", r"\.")), b, convert) for a, b, convert in rules]

    def source(self, key: str) -> tuple[str, Convert] | None:
        """Their key for ours, and what makes our tensor of theirs; None if they have none."""
        for ours, theirs, convert in self._rules:
            if match := ours.match(key):
                key = match.expand(theirs) + key[match.end() :]
                for pattern, replacement in _IN_RESNET:
                    key = re.sub(pattern, replacement, key)
                return key, convert
        return None
