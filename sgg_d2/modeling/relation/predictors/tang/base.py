"""What Transformer, VCTree and PE-Net share.

Shapes: N boxes, P pairs, C object classes, K predicates.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from .....metrics.matching import iou
from .....utils.errors import InputError
from ....boxes import box_sizes
from ....chunks import in_chunks
from ...features import BoxFeatures, PairBatch
from ...greedy import greedy_labels
from ...layers import BatchNorm, linear_terms, take
from ...losses import Loss
from ...predictor import RelationPredictor
from .training import TangSampler, tang_loss
from .union import UnionFeatures

GEOMETRY_VALUES = 9
POSITION_DIM = 128
PAIRS_AT_ONCE = 512
_RIVAL_IOU = 0.5  # two boxes of one class that overlap this much cannot both have that label


class TangPredictor(RelationPredictor):
    """A head that reads a vector for each box and each pair, and can label the objects itself.

    Args:
        input_shape: The shape of one pooled box.
        feature_dim: The length of those vectors.
        union_levels: As `levels` in UnionFeatures.
        legacy: x2 and y2 are the last pixel inside a box.
    """

    classifies_objects = True
    exports_to_onnx = False  # decoding labels and building trees are loops over the data
    counts_overlapping_prior = True
    adds_true_proposals = True
    starts_as_box_head = ("object_features", "union_features.vectors")
    optional_parts = ("labeller",)

    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        feature_dim: int = 4096,
        union_levels: int = 4,
        legacy: bool = False,
    ) -> None:
        super().__init__()
        self.feature_dim = feature_dim
        self.legacy = legacy
        self.pools_all_levels = union_levels > 0
        self.object_features = BoxFeatures(input_shape, feature_dim)
        self.union_features = UnionFeatures(input_shape, feature_dim, union_levels)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD
        if node.APPEND_TRUE_BOXES:
            raise InputError(f"{node.NAME} cannot have APPEND_TRUE_BOXES")
        levels = len(node.IN_FEATURES or cfg.MODEL.ROI_HEADS.IN_FEATURES)
        return {
            "input_shape": input_shape,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "num_predicates": node.NUM_PREDICATES,
            "feature_dim": node.FC_DIM,
            "union_levels": levels if node.TANG.UNION_FROM_ALL_LEVELS else 0,
            "legacy": cfg.MODEL.LEGACY_BOX_ARITHMETIC,
            "dim": node.TANG.DIM,
            "embed_dim": node.TANG.EMBED_DIM,
            "labels_objects": node.REFINE_LABELS,
        }

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> TangSampler:
        return TangSampler.from_config(cfg)

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return tang_loss

    def box_vectors(self, batch: PairBatch) -> Tensor:
        """Return the (N, feature_dim) vectors of the batch's boxes."""
        return F.relu(self.object_features(batch.pooled_boxes))

    def geometry(self, batch: PairBatch) -> Tensor:
        """Return (N, GEOMETRY_VALUES): size, centre, corners and area, as shares of the image."""
        corners = batch.boxes / batch.image_sizes.repeat(1, 2)
        sizes = box_sizes(batch.boxes, self.legacy) / batch.image_sizes
        centres = corners[:, :2] + sizes / 2
        return torch.cat([sizes, centres, corners, sizes.prod(dim=1, keepdim=True)], dim=1)

    def decode(self, batch: PairBatch, logits: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the (N,) labels for (N, C + 1) `logits`, and the (N, 4) boxes of those labels.

        Without logits, the labels are the batch's. Only a test in sgdet gives boxes; there, boxes
        that coincide get different labels.
        """
        if logits is None:
            return batch.labels, None
        if self.training or batch.mode != "sgdet":
            return logits[:, :-1].argmax(dim=1), None
        class_boxes = torch.cat([x.pred_class_boxes for x in batch.objects])
        probs = logits.detach().float().softmax(dim=1)[:, :-1]
        rivals = partial(self._rivals, class_boxes.cpu().numpy(), batch.image_index.cpu().numpy())
        labels = batch.labels.new_tensor(greedy_labels(probs.cpu().numpy(), rivals))
        return labels, class_boxes[torch.arange(len(labels), device=labels.device), labels]

    def _rivals(self, class_boxes: np.ndarray, images: np.ndarray, box: int, label: int) -> Any:
        boxes = class_boxes[:, label]
        overlaps = iou(boxes, np.broadcast_to(boxes[box], boxes.shape), int(self.legacy))
        return (overlaps >= _RIVAL_IOU) & (images == images[box])


class GatedPredictor(TangPredictor):
    """A head that classifies a pair's union vector, multiplied by a gate from its two boxes.

    Attributes:
        to_gate: Maps a subject's and an object's vectors, concatenated, to the gate.
        widen_union: Takes a union vector to the gate's width.
        pair_classifier: Maps their product to (K + 1,) logits.
    """

    to_gate: nn.Linear
    widen_union: nn.Module
    pair_classifier: nn.Linear

    def classify_pairs(
        self, batch: PairBatch, ends: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the (P, K + 1) logits, and the function from rows of pairs to their vectors.

        Args:
            ends: As in `pair_linear`.
        """
        gates = pair_linear(self.to_gate, ends)
        union_vectors = self.union_features(batch)

        def pair_vectors(rows: Tensor) -> Tensor:
            return gates(batch.pairs[rows]) * self.widen_union(union_vectors(rows))

        logits = in_chunks(
            lambda rows: self.pair_classifier(pair_vectors(rows)),
            batch.pair_rows,
            size=PAIRS_AT_ONCE,
        )
        return logits, pair_vectors


def position_embedding() -> nn.Sequential:
    """Return VCTree's and PE-Net's layers from a box's geometry to POSITION_DIM values."""
    return nn.Sequential(
        nn.Linear(GEOMETRY_VALUES, 32),
        BatchNorm(32, momentum=0.001),
        nn.Linear(32, POSITION_DIM),
        nn.ReLU(),
    )


def pair_linear(layer: nn.Linear, ends: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the function from (n, 2) pairs to `layer` on each subject's and object's vectors.

    Args:
        ends: (N, 2 * any) each box's vector as a subject, and then as an object.
    """
    of_subject, of_object = linear_terms(layer, *ends.chunk(2, dim=1))
    return lambda pairs: take(of_subject, pairs[:, 0]) + take(of_object, pairs[:, 1])
