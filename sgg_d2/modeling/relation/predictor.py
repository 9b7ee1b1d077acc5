"""The interface of a relation method, and the registry of methods."""

from dataclasses import dataclass

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from ..registries import lookup
from .losses import Loss, balanced_loss
from .pairs import PairProposer
from .sampling import BalancedSampler, Sampler

RELATION_PREDICTOR_REGISTRY = Registry("RELATION_PREDICTOR")
RELATION_PREDICTOR_REGISTRY.__doc__ = """
Subclasses of RelationPredictor, built with `obj(cfg, input_shape)`. `input_shape` is the ShapeSpec
of a pooled box, or None if the predictor reads no pixels.
"""


@dataclass
class PredictorOutput:
    """
    Attributes:
        logits: (P, K + 1), with "no relation" last.
        features: (P, any), the pair vectors to export.
        object_logits: (N, C + 1), from methods that classify the objects as well.
    """

    logits: Tensor
    features: Tensor | None = None
    object_logits: Tensor | None = None


class RelationPredictor(nn.Module):
    """A relation method: `forward` takes a PairBatch and returns a PredictorOutput.

    The other methods choose the parts around it. Override those in which the method differs.
    """

    @classmethod
    def reads_pixels(cls, cfg: CfgNode) -> bool:
        """If not, no relation backbone is built, and on given boxes no image is opened."""
        return True

    @classmethod
    def build_proposer(cls, cfg: CfgNode) -> PairProposer:
        return PairProposer(
            cfg.MODEL.ROI_RELATION_HEAD.OVERLAP_FILTER, cfg.MODEL.LEGACY_BOX_ARITHMETIC
        )

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> Sampler:
        node = cfg.MODEL.ROI_RELATION_HEAD
        return BalancedSampler(
            num_classes=cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            num_predicates=node.NUM_PREDICATES,
            batch_size=node.BATCH_SIZE_PER_IMAGE,
            positive_fraction=node.POSITIVE_FRACTION,
            legacy=cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        )

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss | None:
        """None for a method that learns nothing."""
        return balanced_loss

    def probabilities(self, logits: Tensor) -> Tensor:
        """(P, K + 1) to (P, K + 1)."""
        return F.softmax(logits.float(), dim=1)


def predictor_class(cfg: CfgNode) -> type[RelationPredictor]:
    name = cfg.MODEL.ROI_RELATION_HEAD.NAME
    return lookup(RELATION_PREDICTOR_REGISTRY, name, "MODEL.ROI_RELATION_HEAD.NAME")
