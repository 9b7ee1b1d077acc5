"""The model's parts. Importing this package registers them with Detectron2."""

from . import backbones, legacy  # noqa: F401
from .attribute_head import AttributeHead
from .meta_arch import SceneGraphRCNN
from .relation import (
    RELATION_PREDICTOR_REGISTRY,
    BoxFeatures,
    PairBatch,
    PredictorOutput,
    RelationHead,
    RelationPredictor,
)
from .roi_heads import GivenBoxesROIHeads, SceneGraphRes5ROIHeads, SceneGraphROIHeads

__all__ = [
    "RELATION_PREDICTOR_REGISTRY",
    "AttributeHead",
    "BoxFeatures",
    "GivenBoxesROIHeads",
    "PairBatch",
    "PredictorOutput",
    "RelationHead",
    "RelationPredictor",
    "SceneGraphRCNN",
    "SceneGraphROIHeads",
    "SceneGraphRes5ROIHeads",
]
