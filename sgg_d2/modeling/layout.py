"""Which parts a config asks for. The model, the mapper and the trainer all decide by this."""

from dataclasses import dataclass

from detectron2.config import CfgNode
from detectron2.modeling import BACKBONE_REGISTRY, ROI_HEADS_REGISTRY

from ..utils.errors import InputError, check_choice
from .registries import lookup
from .relation.predictor import predictor_class
from .roi_heads import HostsSceneGraphHeads

TRAIN_BOXES = ("detector", "file", "truth")


@dataclass(frozen=True)
class Layout:
    detector: bool
    frozen_detector: bool
    backbone: bool
    relation_backbone: bool
    any_classes: bool  # no learned tensor depends on the list of object classes

    @property
    def reads_pixels(self) -> bool:
        return self.backbone or self.relation_backbone


def model_layout(cfg: CfgNode) -> Layout:
    model = cfg.MODEL
    heads = lookup(ROI_HEADS_REGISTRY, model.ROI_HEADS.NAME, "MODEL.ROI_HEADS.NAME")
    ours = [name for name, entry in ROI_HEADS_REGISTRY if issubclass(entry, HostsSceneGraphHeads)]
    check_choice("MODEL.ROI_HEADS.NAME", model.ROI_HEADS.NAME, ours)
    detector = heads.has_box_branch
    if not (detector or model.ATTRIBUTE_ON or model.RELATION_ON):
        raise InputError("the model has no detector, attribute head or relation head")
    relation_pixels = model.RELATION_ON and predictor_class(cfg).reads_pixels(cfg)
    decoupled = relation_pixels and bool(model.RELATION_BACKBONE.NAME)
    per_class = detector or model.ATTRIBUTE_ON or model.ROI_RELATION_HEAD.USE_BIAS
    return Layout(
        detector=detector,
        frozen_detector=detector and model.RELATION_ON and model.ROI_RELATION_HEAD.FREEZE_DETECTOR,
        backbone=detector or model.ATTRIBUTE_ON or (relation_pixels and not decoupled),
        relation_backbone=decoupled,
        any_classes=not per_class and predictor_class(cfg).reads_names(cfg),
    )


def relation_backbone_config(cfg: CfgNode) -> CfgNode:
    """`cfg` as the relation backbone sees it: MODEL.RELATION_BACKBONE laid over MODEL."""
    cfg = cfg.clone()
    cfg.defrost()
    own = cfg.MODEL.RELATION_BACKBONE.clone()
    lookup(BACKBONE_REGISTRY, own.NAME, "MODEL.RELATION_BACKBONE.NAME")
    cfg.MODEL.BACKBONE.NAME, cfg.MODEL.BACKBONE.FREEZE_AT = own.pop("NAME"), own.pop("FREEZE_AT")
    own.pop("CACHE_MB")
    if own_format := own.pop("FORMAT"):
        for key, value in (("INPUT", cfg.INPUT.FORMAT), ("MODEL.RELATION_BACKBONE", own_format)):
            check_choice(f"{key}.FORMAT", value, ("RGB", "BGR"))
        cfg.INPUT.FORMAT = own_format
    try:
        cfg.MODEL.merge_from_other_cfg(own)
    except (KeyError, ValueError) as error:
        raise InputError(f"MODEL.RELATION_BACKBONE: {error.args[0]}") from None
    return cfg
