"""What all our ROI heads share."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ...utils.errors import InputError
from ..attribute_head import AttributeHead
from ..detections import complete_detections
from ..layout import has_box_attributes
from ..registries import RELATIONS_LEFT_OUT
from ..relation import RelationHead
from ..types import Features, Losses, Shapes


class SceneGraphROIHeadsBase(nn.Module):
    """Hosts an attribute head and a relation head, whose weights have the same keys in all.

    The ROI heads run the attribute head. The meta-architecture runs the relation head, through a
    RelationStage.
    """

    has_box_branch: ClassVar[bool]
    num_classes: int
    attribute_head: AttributeHead | None
    relation_head: RelationHead | None

    @classmethod
    def _init_hosted_heads(
        cls, cfg: CfgNode, feature_dim: int, relation_shape: Shapes
    ) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD
        if cfg.MODEL.RELATION_ON and node.SHARE_BOX_FEATURES and feature_dim != node.FC_DIM:
            raise InputError(
                f"MODEL.ROI_RELATION_HEAD.SHARE_BOX_FEATURES needs a box head as wide as its "
                f"FC_DIM, {node.FC_DIM}; this model's has {feature_dim} values"
            )
        has_attributes = has_box_attributes(cfg)
        return {
            "attribute_head": AttributeHead(cfg, feature_dim) if has_attributes else None,
            "relation_head": RelationHead(cfg, relation_shape) if cfg.MODEL.RELATION_ON else None,
        }

    @abstractmethod
    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """Return the (N, D) vectors of all images' boxes, end to end."""

    @abstractmethod
    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        """Return copies of `instances` with labels and scores. No box is moved or dropped."""

    @property
    def describes_boxes(self) -> bool:
        """Whether a head adds attributes, masks or keypoints to boxes, and so needs the maps."""
        return self.attribute_head is not None

    def forward_with_given_boxes(
        self, features: Features, instances: list[Instances]
    ) -> list[Instances]:
        """Fill in what `instances` lack beyond `pred_boxes`: labels, scores and attributes.

        Args:
            features: The detector's maps. Unless they are empty, the boxes get `features` too.
        """
        self._check_relation_head_is_called()
        if not instances[0].has("pred_classes"):
            instances = self.classify(features, instances)
        instances = [complete_detections(x, self.num_classes) for x in instances]
        if features and not instances[0].has("feature_boxes"):
            self.set_features(features, instances)
        if self.attribute_head is not None:
            vectors = self._features_of_final_boxes(features, instances)
            logits = self.attribute_head(vectors, torch.cat([x.pred_classes for x in instances]))
            self.attribute_head.inference(logits, instances)
        for x in instances:
            x.get_fields().pop("feature_boxes", None)
        return instances

    def set_features(self, features: Features, instances: list[Instances]) -> None:
        """Set the boxes' `features`, and `feature_boxes`, the boxes that those were pooled from."""
        vectors = self.box_features(features, [x.pred_boxes for x in instances])
        for x, image_vectors in zip(instances, vectors.split([len(x) for x in instances])):
            x.features = image_vectors
            x.feature_boxes = x.pred_boxes.tensor

    def _features_of_final_boxes(self, features: Features, instances: list[Instances]) -> Tensor:
        """Return the boxes' vectors, pooling again those that regression or clipping has moved."""
        vectors = torch.cat([x.features for x in instances])
        moved = [(x.feature_boxes != x.pred_boxes.tensor).any(dim=1) for x in instances]
        if not torch.cat(moved).any():
            return vectors
        moved_boxes = [x.pred_boxes[rows] for x, rows in zip(instances, moved)]
        return vectors.index_put((torch.cat(moved),), self.box_features(features, moved_boxes))

    def _attribute_losses(self, vectors: Tensor, truth: list[Instances]) -> Losses:
        assert self.attribute_head is not None
        logits = self.attribute_head(vectors, torch.cat([x.gt_classes for x in truth]))
        return self.attribute_head.losses(logits, truth)

    def _check_relation_head_is_called(self) -> None:
        if self.relation_head is not None and not self.relation_head.is_in_stage:
            raise InputError(f"this model {RELATIONS_LEFT_OUT}")
