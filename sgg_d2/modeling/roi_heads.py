"""ROI heads that host the attribute and relation heads, as stock ones host masks and keypoints."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.roi_heads import Res5ROIHeads, select_foreground_proposals
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ..errors import InputError
from .attribute_head import AttributeHead
from .detections import complete_detections, copy_instances
from .relation import RelationHead

Features = dict[str, Tensor]
Shapes = dict[str, ShapeSpec]


def _pool_and_embed(heads: Any, features: Features, boxes: list[Boxes]) -> Tensor:
    pooled = heads.box_pooler([features[name] for name in heads.box_in_features], boxes)
    return heads.box_head(pooled).flatten(start_dim=1)


class HostsSceneGraphHeads(nn.Module):
    """What all our ROI heads share. Relation weights have the same keys in each."""

    has_box_branch: ClassVar[bool]
    num_classes: int
    attribute_head: AttributeHead | None
    relation_head: RelationHead | None

    @classmethod
    def _init_hosted_heads(
        cls, cfg: CfgNode, feature_dim: int, relation_shape: Shapes
    ) -> dict[str, Any]:
        if cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON:
            raise InputError(f"{cls.__name__} has no masks or keypoints; turn them off")
        return {
            "attribute_head": AttributeHead(cfg, feature_dim) if cfg.MODEL.ATTRIBUTE_ON else None,
            "relation_head": RelationHead(cfg, relation_shape) if cfg.MODEL.RELATION_ON else None,
        }

    @abstractmethod
    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        """(boxes, D): the vector of each box, for all images."""

    @abstractmethod
    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        """Give labels and scores to boxes, keeping their count, order and place."""

    def forward_with_given_boxes(
        self, features: Features, instances: list[Instances]
    ) -> list[Instances]:
        """Fill in what `instances` lack beyond `pred_boxes`: labels, scores and attributes."""
        if not instances[0].has("pred_classes"):
            instances = self.classify(features, instances)
        instances = [complete_detections(x, self.num_classes) for x in instances]
        if self.attribute_head is not None:
            vectors = self.box_features(features, [x.pred_boxes for x in instances])
            logits = self.attribute_head(vectors, torch.cat([x.pred_classes for x in instances]))
            self.attribute_head.inference(logits, instances)
        return instances

    def _attribute_losses(self, vectors: Tensor, truth: list[Instances]) -> dict[str, Tensor]:
        assert self.attribute_head is not None
        logits = self.attribute_head(vectors, torch.cat([x.gt_classes for x in truth]))
        return self.attribute_head.losses(logits, truth)


class _Detecting(HostsSceneGraphHeads):
    """The box branch, on top of a stock class that provides the predictor and the sampling."""

    has_box_branch = True
    box_predictor: Any
    label_and_sample_proposals: Any

    @configurable
    def __init__(
        self,
        *,
        attribute_head: AttributeHead | None = None,
        relation_head: RelationHead | None = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of the stock class."""
        super().__init__(**kwargs)
        self.attribute_head, self.relation_head = attribute_head, relation_head

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: Shapes, relation_shape: Shapes | None = None
    ) -> dict[str, Any]:
        stock = super().from_config(cfg, input_shape)  # type: ignore[misc]
        feature_dim = stock["box_predictor"].cls_score.in_features
        return {**stock, **cls._init_hosted_heads(cfg, feature_dim, relation_shape or input_shape)}

    def forward(
        self,
        images: ImageList,
        features: Features,
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """As in stock ROI heads. The meta-architecture calls `relation_head` afterwards."""
        if not self.training:
            return self.forward_with_given_boxes(features, self.detect(features, proposals)), {}
        proposals = self.label_and_sample_proposals(proposals, targets)
        vectors = self.box_features(features, [x.proposal_boxes for x in proposals])
        losses = self.box_predictor.losses(self.box_predictor(vectors), proposals)
        if self.attribute_head is not None:
            foreground, masks = select_foreground_proposals(proposals, self.num_classes)
            losses.update(self._attribute_losses(vectors[torch.cat(masks)], foreground))
        return proposals, losses

    def detect(self, features: Features, proposals: list[Instances]) -> list[Instances]:
        """Stock detections, with the probabilities and boxes of their proposals for all classes."""
        vectors = self.box_features(features, [x.proposal_boxes for x in proposals])
        predictions = self.box_predictor(vectors)
        results = []
        for found, rows, probs, boxes in zip(
            *self.box_predictor.inference(predictions, proposals),
            self.box_predictor.predict_probs(predictions, proposals),
            self.box_predictor.predict_boxes(predictions, proposals),
        ):
            # Stock inference numbers the proposals after dropping those that are not finite.
            rows = torch.nonzero(torch.cat([probs, boxes], 1).isfinite().all(dim=1))[rows, 0]
            class_boxes = Boxes(boxes[rows].reshape(-1, 4))
            class_boxes.clip(found.image_size)
            per_class = class_boxes.tensor.view(len(rows), boxes.shape[1] // 4, 4)
            found.pred_class_probs = probs[rows]
            found.pred_class_boxes = per_class.expand(-1, self.num_classes, -1)
            # Stock post-processing drops empty boxes last, which would break the pairs' indices.
            results.append(found[found.pred_boxes.nonempty()])
        return results

    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        vectors = self.box_features(features, [x.pred_boxes for x in instances])
        results = [copy_instances(x) for x in instances]
        all_probs = self.box_predictor.predict_probs(self.box_predictor(vectors), results)
        for result, probs in zip(results, all_probs):
            result.pred_class_probs = probs
            result.scores, result.pred_classes = probs[:, :-1].max(dim=1)
        return results


@ROI_HEADS_REGISTRY.register()
class SceneGraphROIHeads(_Detecting, StandardROIHeads):
    """StandardROIHeads (FPN), with attributes and relations."""

    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return _pool_and_embed(self, features, boxes)


@ROI_HEADS_REGISTRY.register()
class SceneGraphRes5ROIHeads(_Detecting, Res5ROIHeads):
    """Res5ROIHeads (C4), with attributes and relations."""

    in_features: list[str]
    _shared_roi_transform: Callable[..., Tensor]

    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        maps = [features[name] for name in self.in_features]
        return self._shared_roi_transform(maps, boxes).mean(dim=[2, 3])


@ROI_HEADS_REGISTRY.register()
class GivenBoxesROIHeads(HostsSceneGraphHeads):
    """ROI heads without a box branch, for a model that is always given boxes and labels."""

    has_box_branch = False

    @configurable
    def __init__(
        self,
        *,
        num_classes: int,
        attribute_head: AttributeHead | None = None,
        relation_head: RelationHead | None = None,
        box_in_features: list[str] | None = None,
        box_pooler: nn.Module | None = None,
        box_head: nn.Module | None = None,
    ) -> None:
        """The last three make the attribute head's input, and are not needed without one."""
        super().__init__()
        self.num_classes, self.box_in_features = num_classes, box_in_features
        self.box_pooler, self.box_head = box_pooler, box_head
        self.attribute_head, self.relation_head = attribute_head, relation_head

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: Shapes, relation_shape: Shapes | None = None
    ) -> dict[str, Any]:
        parts, feature_dim = {}, 0
        if cfg.MODEL.ATTRIBUTE_ON:
            parts = StandardROIHeads._init_box_head(cfg, input_shape)
            feature_dim = parts.pop("box_predictor").cls_score.in_features
        hosted = cls._init_hosted_heads(cfg, feature_dim, relation_shape or input_shape)
        return {"num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES, **parts, **hosted}

    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return _pool_and_embed(self, features, boxes)

    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        raise InputError("this model has no detector to label boxes; give their pred_classes too")

    def forward(
        self, images: ImageList, features: Features, proposals: None, targets: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """The attribute head's loss, on the true boxes."""
        vectors = self.box_features(features, [x.gt_boxes for x in targets])
        return targets, self._attribute_losses(vectors, targets)
