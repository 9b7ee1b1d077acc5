"""What IMP, MSDN, Graph R-CNN and Motifs have in common."""

from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from torch import Tensor

from ..features import BoxFeatures, PairBatch
from ..layers import mlp, normal_linear
from ..predictor import RelationPredictor


class ContextPredictor(RelationPredictor):
    """Reads a vector for each box and each union box, and classifies the objects as well."""

    classifies_objects = True

    def __init__(
        self, input_shape: ShapeSpec, *, feature_dim: int = 1024, share_box_features: bool = False
    ) -> None:
        super().__init__()
        self.shares_box_features = share_box_features
        self.object_features = None if share_box_features else BoxFeatures(input_shape, feature_dim)
        self.union_features = BoxFeatures(input_shape, feature_dim)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD
        return {
            "input_shape": input_shape,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "num_predicates": node.NUM_PREDICATES,
            "feature_dim": node.FC_DIM,
            "share_box_features": node.SHARE_BOX_FEATURES,
        }

    def box_vectors(self, batch: PairBatch) -> Tensor:
        """(N, feature_dim)."""
        if self.object_features is None:
            return batch.box_features
        return self.object_features(batch.pooled_boxes)

    def union_vectors(self, pooled: Tensor) -> Tensor:
        return F.relu(self.union_features(pooled))


class MessagePassingPredictor(ContextPredictor):
    """Gives each object and each pair a state of `dim` values, and classifies the last ones.

    Pairs with one union box start in one state. So states travel as a table, (U, dim) at first and
    (P, dim) after an update, with (P,) each pair's row in it.
    """

    def __init__(self, *, num_classes: int, num_predicates: int, dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        feature_dim = self.union_features.fc2.out_features
        self.object_embedding, self.pair_embedding = mlp(feature_dim, dim), mlp(feature_dim, dim)
        self.object_classifier = normal_linear(dim, num_classes + 1)
        self.pair_classifier = normal_linear(dim, num_predicates + 1)

    def pair_states(self, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """The first table, and each pair's row in it."""
        return batch.map_unions(lambda pooled: self.pair_embedding(self.union_vectors(pooled)))
