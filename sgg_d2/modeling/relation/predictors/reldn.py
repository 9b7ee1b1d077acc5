"""RelDN: Zhang et al., "Graphical Contrastive Losses for Scene Graph Parsing" (2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...boxes import sizes, union_boxes
from ...chunks import in_chunks
from ..features import BoxFeatures, PairBatch
from ..layers import in_parts, normal_linear, take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput, RelationPredictor
from ..prior import PriorTable
from .reldn_training import ContrastiveLoss, ContrastiveSampler

SLOPE = 0.1


def spatial_features(batch: PairBatch, legacy: bool) -> Tensor:
    """(P, 28): how subject, object and union lie to each other, and the first two in the image."""

    def offsets(a: Tensor, b: Tensor) -> Tensor:
        size_a, size_b = sizes(a, legacy), sizes(b, legacy)
        shift = (b[:, :2] + size_b / 2) - (a[:, :2] + size_a / 2)
        return torch.cat([shift / size_a, torch.log(size_b / size_a), -shift / size_b], dim=1)

    image = batch.image_sizes
    area = (sizes(batch.boxes, legacy) / image).prod(dim=1, keepdim=True)
    places = torch.cat([batch.boxes / image.repeat(1, 2), area], dim=1)
    s, o = batch.pairs.T
    subjects, objects = batch.boxes[s], batch.boxes[o]
    unions = union_boxes(subjects, objects)
    relative = [offsets(subjects, objects), offsets(subjects, unions), offsets(unions, objects)]
    return torch.cat([*relative, places[s], places[o]], dim=1)


@RELATION_PREDICTOR_REGISTRY.register()
class RelDN(RelationPredictor):
    """Sums a visual, a subject, an object, a spatial and a semantic term."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        num_classes: int,
        num_predicates: int,
        dim: int = 1024,
        legacy: bool = False,
    ) -> None:
        super().__init__()
        self.legacy = legacy
        self.subject_features = BoxFeatures(input_shape, dim)
        self.union_features = BoxFeatures(input_shape, dim)
        self.object_features = BoxFeatures(input_shape, dim)
        self.visual_fc1 = nn.Linear(3 * dim, 3 * dim // 2)
        self.visual_fc2 = nn.Linear(3 * dim // 2, dim)
        self.visual_classifier = normal_linear(dim, num_predicates + 1)
        self.subject_classifier = normal_linear(dim, num_predicates + 1)
        self.object_classifier = normal_linear(dim, num_predicates + 1)
        self.spatial_fc1 = nn.Linear(28, 64)
        self.spatial_fc2 = nn.Linear(64, 64)
        self.spatial_classifier = nn.Linear(64, num_predicates + 1)
        # It starts from probabilities and not their logarithm, as behind the paper's checkpoints.
        self.semantic = PriorTable(num_classes, num_predicates, trained=True)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "input_shape": input_shape,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "num_predicates": cfg.MODEL.ROI_RELATION_HEAD.NUM_PREDICATES,
            "dim": cfg.MODEL.ROI_RELATION_HEAD.FC_DIM,
            "legacy": cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        }

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> ContrastiveSampler:
        node = cfg.MODEL.ROI_RELATION_HEAD
        return ContrastiveSampler(
            num_classes=cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            num_predicates=node.NUM_PREDICATES,
            batch_size=node.RELDN.BATCH_SIZE_PER_IMAGE,
            positive_fraction=node.RELDN.POSITIVE_FRACTION,
            side_size=node.RELDN.CONTRASTIVE_SAMPLES,
            legacy=cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        )

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> ContrastiveLoss:
        node = cfg.MODEL.ROI_RELATION_HEAD.RELDN
        return ContrastiveLoss(node.MARGIN, node.LOSS_WEIGHTS)

    def forward(self, batch: PairBatch) -> PredictorOutput:
        subjects = self.subject_features(batch.pooled_boxes)
        objects = self.object_features(batch.pooled_boxes)
        unions, rows = batch.map_unions(self.union_features)
        terms = in_parts(self.visual_fc1, subjects, unions, objects)

        def visual(s: Tensor, u: Tensor, o: Tensor) -> Tensor:
            hidden = F.leaky_relu(take(terms[0], s) + take(terms[1], u) + take(terms[2], o), SLOPE)
            return self.visual_classifier(F.leaky_relu(self.visual_fc2(hidden), SLOPE))

        s, o = batch.pairs.T
        spatial = F.leaky_relu(self.spatial_fc1(spatial_features(batch, self.legacy)), SLOPE)
        spatial = F.leaky_relu(self.spatial_fc2(spatial), SLOPE)
        logits = (
            in_chunks(visual, s, rows, o)
            + take(self.subject_classifier(subjects), s)
            + take(self.object_classifier(objects), o)
            + self.spatial_classifier(spatial)
            + self.semantic(batch)
        )
        return PredictorOutput(logits, lambda kept: unions[rows[kept]], object_features=objects)
