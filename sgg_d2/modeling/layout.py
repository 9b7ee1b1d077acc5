"""Which parts a config asks for. The model, the mapper and the trainer all decide by this."""

from dataclasses import dataclass

from detectron2.config import CfgNode
from detectron2.modeling import ROI_HEADS_REGISTRY

from ..utils.errors import InputError
from .registries import lookup, meta_architecture
from .relation.predictor import predictor_class

TRAIN_BOXES = ("detector", "file", "truth")


@dataclass(frozen=True)
class Layout:
    """The parts of a configured model.

    Attributes:
        detector: It finds and labels boxes itself.
        frozen_detector: It has a detector, which training leaves as it is.
        backbone: It has MODEL.BACKBONE.
        relation_backbone: Its relation head has a backbone of its own.
        any_classes: It takes any list of object classes, since no learned tensor depends on it.
    """

    detector: bool
    frozen_detector: bool
    backbone: bool
    relation_backbone: bool
    any_classes: bool

    @property
    def reads_pixels(self) -> bool:
        return self.backbone or self.relation_backbone

    @property
    def trains_detector(self) -> bool:
        return self.detector and not self.frozen_detector


def model_layout(cfg: CfgNode) -> Layout:
    """Work out which parts the configured model has, without building it."""
    model = cfg.MODEL
    meta_architecture(cfg)
    roi_heads = lookup(ROI_HEADS_REGISTRY, model.ROI_HEADS.NAME, "MODEL.ROI_HEADS.NAME")
    detector = getattr(roi_heads, "has_box_branch", True)  # all stock ROI heads have one
    if not (detector or model.ATTRIBUTE_ON or model.RELATION_ON):
        raise InputError("the model has no detector, attribute head or relation head")
    relation_pixels = model.RELATION_ON and predictor_class(cfg).reads_pixels(cfg)
    decoupled = relation_pixels and bool(model.RELATION_BACKBONE.NAME)
    learns_each_class = detector or model.ATTRIBUTE_ON or model.ROI_RELATION_HEAD.USE_BIAS
    return Layout(
        detector=detector,
        frozen_detector=detector and model.RELATION_ON and model.ROI_RELATION_HEAD.FREEZE_DETECTOR,
        backbone=detector or model.ATTRIBUTE_ON or (relation_pixels and not decoupled),
        relation_backbone=decoupled,
        any_classes=not learns_each_class and predictor_class(cfg).reads_names(cfg),
    )
