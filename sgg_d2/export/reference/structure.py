"""Reading a model's structure from the keys and shapes of one of the paper's checkpoints."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ...utils.errors import InputError, abbreviate
from .keys import BIAS, BOX_EXTRACTOR, PREDICTOR

_HEAD = "MODEL.ROI_RELATION_HEAD"
# The start of a key, under PREDICTOR, that only this method has.
_MARKS = {
    "IMP": ("edge_gru.", "node_gru."),
    "MSDN": ("GRU_pred.", "GRU_object."),
    "GRCNN": ("gcn_collect_",),
    "Motifs": ("context.", "post_lstm_fc."),
    "RelDN": ("rel_spatial_feat.", "rel_spt_predictor."),
}
_RES4_BLOCKS = {50: 6, 101: 23, 152: 36}


class Structure:
    """What the keys tell. A tensor that is absent tells nothing, and is reported in conversion."""

    def __init__(self, tensors: Mapping[str, Tensor], relations: bool = True) -> None:
        """Without `relations`, any relation head is passed over."""
        self._shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        if not self.has("backbone.body."):
            raise InputError(
                "this is not a checkpoint of the paper's code with a ResNet: no key starts with "
                f"backbone.body. (it has {abbreviate(tensors, 3) or 'none'})"
            )
        self.fpn = self.has("backbone.fpn.")
        width, per_group = (self.side("backbone.body.layer1.0.conv2.weight", n) for n in (0, 1))
        self.groups = width // per_group if width and per_group else None
        self.predictor = self._predictor() if relations and self.has(PREDICTOR) else ""

    def has(self, *starts: str) -> bool:
        return any(key.startswith(starts) for key in self._shapes)

    def side(self, key: str, axis: int = 0) -> int | None:
        shape = self._shapes.get(key, ())
        return shape[axis] if axis < len(shape) and shape[axis] else None

    def _count(self, pattern: str) -> int:
        """One more than the highest number that `pattern` finds at the start of a key."""
        found = (re.match(pattern, key) for key in self._shapes)
        return max((int(match[1]) + 1 for match in found if match), default=0)

    def _predictor(self) -> str:
        for name, marks in _MARKS.items():
            if self.fpn and self.has(*(PREDICTOR + mark for mark in marks)):
                return name
        raise InputError(
            f"its relation head is none of {', '.join(_MARKS)} on an FPN; to import the detector "
            "alone, add --set MODEL.RELATION_ON False"
        )

    @property
    def config_name(self) -> str:
        """The nearest published config, for the settings that leave no trace in the tensors."""
        if not self.fpn:
            return "VinVL/features_X152_C4.yaml"
        method = self.predictor.lower() or "detector"
        if self.groups in (1, None):
            return f"VG150/{method}_R50_FPN.yaml"
        return f"OpenImagesVRD/{method}_X152_FPN.yaml"

    @property
    def settings(self) -> dict[str, Any]:
        """Config keys and their values."""
        found = [*self._detector(), *(self._relation_head() if self.predictor else ())]
        return {key: value for key, value in found if value is not None}

    def _detector(self) -> Iterator[tuple[str, Any]]:
        blocks = self._count(r"backbone\.body\.layer3\.(\d{1,3})\.")
        block = "backbone.body.layer1.0."
        yield "MODEL.RESNETS.DEPTH", next((d for d, n in _RES4_BLOCKS.items() if blocks <= n), 152)
        yield "MODEL.RESNETS.NUM_GROUPS", self.groups
        yield "MODEL.RESNETS.WIDTH_PER_GROUP", self.side(f"{block}conv2.weight", 1)
        yield "MODEL.RESNETS.STEM_OUT_CHANNELS", self.side("backbone.body.stem.conv1.weight")
        yield "MODEL.RESNETS.RES2_OUT_CHANNELS", self.side(f"{block}conv3.weight")
        # No shape tells this. It holds for every published ResNet and ResNeXt.
        yield "MODEL.RESNETS.STRIDE_IN_1X1", self.groups and self.groups == 1
        if self.fpn:
            yield "MODEL.ROI_HEADS.NAME", "SceneGraphROIHeads"
            yield "MODEL.FPN.OUT_CHANNELS", self.side("backbone.fpn.fpn_inner1.weight")
            yield "MODEL.ROI_BOX_HEAD.FC_DIM", self.side(f"{BOX_EXTRACTOR}fc6.weight")
            yield "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", self._resolution(BOX_EXTRACTOR)
        deltas, classes = (
            self.side(f"roi_heads.box.predictor.{layer}.weight")
            for layer in ("bbox_pred", "cls_score")
        )
        yield "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", deltas == 8 and classes != 2
        yield "MODEL.ATTRIBUTE_ON", self.has("attribute.predictor.")
        embedding = "attribute.predictor.cls_embedding.weight"
        yield "MODEL.ROI_ATTRIBUTE_HEAD.EMBED_DIM", self.side(embedding, 1)
        yield "MODEL.ROI_ATTRIBUTE_HEAD.FC_DIM", self.side("attribute.predictor.fc_attr.weight")

    def _resolution(self, extractor: str) -> int | None:
        inputs = self.side(f"{extractor}fc6.weight", 1)
        channels = self.side("backbone.fpn.fpn_inner1.weight")
        return math.isqrt(inputs // channels) or None if inputs and channels else None

    def _relation_head(self) -> Iterator[tuple[str, Any]]:
        unions, decoupled = f"{PREDICTOR}pred_feature_extractor.", self.has("rel_backbone.")
        shared = self.predictor != "RelDN" and not self.has("obj_feature_extractor.")
        backbone = "build_resnet_bilinear_fpn_backbone" if decoupled else ""
        yield "MODEL.RELATION_BACKBONE.NAME", backbone
        yield f"{_HEAD}.USE_BIAS", self.has(BIAS)
        yield f"{_HEAD}.SHARE_BOX_FEATURES", shared
        yield f"{_HEAD}.FC_DIM", self.side(f"{unions}fc6.weight")
        yield f"{_HEAD}.POOLER_RESOLUTION", self._resolution(unions)
        if self.predictor in ("IMP", "MSDN", "GRCNN"):
            yield f"{_HEAD}.{self.predictor}.DIM", self.side(f"{PREDICTOR}obj_embedding.0.weight")
        if self.predictor == "Motifs":
            context, node = f"{PREDICTOR}context.", f"{_HEAD}.MOTIFS"
            layers = re.escape(context) + r"{}_ctx_rnn\.\w+_l(\d\d?)$"
            yield f"{node}.OBJECT_LAYERS", self._count(layers.format("obj"))
            yield f"{node}.EDGE_LAYERS", self._count(layers.format("edge")) or None
            yield f"{node}.DIM", self.side(f"{PREDICTOR}post_lstm_fc.weight", 1)
            yield f"{node}.EMBED_DIM", self.side(f"{context}obj_embed.weight", 1)
            yield f"{node}.POSITION_DIM", self.side(f"{context}pos_embed.1.weight")

    @property
    def counts(self) -> dict[str, int]:
        """How many names of each kind the classifiers have, not counting background."""
        pairs = ("pred_predictor", "predictor", "rel_pred_predictor") if self.predictor else ()
        layers = [
            ("objects", "roi_heads.box.predictor.cls_score"),
            ("attributes", "attribute.predictor.attr_score"),
            *(("predicates", f"{PREDICTOR}{name}.cls_score") for name in pairs),
        ]
        return {kind: n - 1 for kind, layer in layers if (n := self.side(f"{layer}.weight"))}
