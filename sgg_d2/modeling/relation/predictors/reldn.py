"""RelDN: Zhang et al., "Graphical Contrastive Losses for Scene Graph Parsing" (2019)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...boxes import box_sizes, union_boxes
from ...chunks import in_chunks
from ..features import BoxFeatures, PairBatch
from ..layers import linear_terms, normal_linear, take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput, RelationPredictor
from ..prior import PriorTable
from .reldn_training import ContrastiveLoss, ContrastiveSampler

LEAKY_SLOPE = 0.1


def spatial_features(batch: PairBatch, legacy: bool) -> Tensor:
    """Return the (P, 28) geometry of the batch's pairs.

    The first 18 values are the offsets from subject to object, from subject to union box, and from
    union box to object. The other 10 are the corners and the area of the subject and of the
    object, as fractions of the image.
    """

    def offsets(a: Tensor, b: Tensor) -> Tensor:
        size_a = box_sizes(a, legacy)
        size_b = box_sizes(b, legacy)
        shift = (b[:, :2] + size_b / 2) - (a[:, :2] + size_a / 2)
        return torch.cat([shift / size_a, torch.log(size_b / size_a), -shift / size_b], dim=1)

    areas = (box_sizes(batch.boxes, legacy) / batch.image_sizes).prod(dim=1, keepdim=True)
    positions = torch.cat([batch.boxes / batch.image_sizes.repeat(1, 2), areas], dim=1)
    subjects, objects = batch.pairs.T
    subject_boxes = batch.boxes[subjects]
    object_boxes = batch.boxes[objects]
    unions = union_boxes(subject_boxes, object_boxes)
    columns = [
        offsets(subject_boxes, object_boxes),
        offsets(subject_boxes, unions),
        offsets(unions, object_boxes),
        positions[subjects],
        positions[objects],
    ]
    return torch.cat(columns, dim=1)


@RELATION_PREDICTOR_REGISTRY.register()
class RelDN(RelationPredictor):
    """Sums the logits of five branches: visual, subject, object, spatial and semantic.

    Args:
        input_shape: the shape of one pooled box.
        dim: the length of the subject, union and object vectors.
        legacy: use the box arithmetic of the paper's code.
    """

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
        # The table starts from probabilities, not from their logarithms, as it did when the
        # paper's checkpoints were trained.
        self.semantic = PriorTable(num_classes, num_predicates)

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
        subject_vectors = self.subject_features(batch.pooled_boxes)
        object_vectors = self.object_features(batch.pooled_boxes)
        union_vectors, union_rows = batch.map_unions(self.union_features)
        subject_term, union_term, object_term = linear_terms(
            self.visual_fc1, subject_vectors, union_vectors, object_vectors
        )

        def visual_logits(subjects: Tensor, unions: Tensor, objects: Tensor) -> Tensor:
            x = take(subject_term, subjects) + take(union_term, unions) + take(object_term, objects)
            x = self.visual_fc2(F.leaky_relu(x, LEAKY_SLOPE))
            return self.visual_classifier(F.leaky_relu(x, LEAKY_SLOPE))

        subjects, objects = batch.pairs.T
        spatial = F.leaky_relu(self.spatial_fc1(spatial_features(batch, self.legacy)), LEAKY_SLOPE)
        spatial = F.leaky_relu(self.spatial_fc2(spatial), LEAKY_SLOPE)
        logits = (
            in_chunks(visual_logits, subjects, union_rows, objects)
            + take(self.subject_classifier(subject_vectors), subjects)
            + take(self.object_classifier(object_vectors), objects)
            + self.spatial_classifier(spatial)
            + self.semantic(batch)
        )
        return PredictorOutput(
            logits,
            features=lambda kept: union_vectors[union_rows[kept]],
            object_features=object_vectors,
        )
