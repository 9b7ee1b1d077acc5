"""ROI heads that host the attribute and relation heads, as stock ones host masks and keypoints."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.roi_heads import Res5ROIHeads, select_foreground_proposals
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ..utils.errors import InputError
from .attribute_head import AttributeHead
from .boxes import clipped
from .chunks import in_chunks
from .detections import complete_detections, copy_instances
from .filters import DetectionFilter
from .legacy.box_coding import LegacyBox2BoxTransform, with_moved_ends
from .pooler import legacy_box_pooler, pooled_maps
from .relation import RelationHead

Features = dict[str, Tensor]
Shapes = dict[str, ShapeSpec]


def _pool_and_embed(heads: Any, features: Features, boxes: list[Boxes]) -> Tensor:
    pooled = heads.box_pooler(pooled_maps(features, heads.box_in_features), boxes)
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
        node = cfg.MODEL.ROI_RELATION_HEAD
        if cfg.MODEL.RELATION_ON and node.SHARE_BOX_FEATURES and feature_dim != node.FC_DIM:
            raise InputError(
                f"MODEL.ROI_RELATION_HEAD.SHARE_BOX_FEATURES needs a box head as wide as its "
                f"FC_DIM, {node.FC_DIM}; this model's has {feature_dim} values"
            )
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
        """Fill in what `instances` lack beyond `pred_boxes`: labels, scores and attributes.

        Their `features` are filled in too, unless `features`, the detector's maps, is empty.
        """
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
        """Give each of `instances` the vectors of its own boxes."""
        vectors = self.box_features(features, [x.pred_boxes for x in instances])
        for x, own in zip(instances, vectors.split([len(x) for x in instances])):
            x.features, x.feature_boxes = own, x.pred_boxes.tensor

    def _features_of_final_boxes(self, features: Features, instances: list[Instances]) -> Tensor:
        """Only a box that regression or clipping has moved is pooled again."""
        vectors = torch.cat([x.features for x in instances])
        moved = [(x.feature_boxes != x.pred_boxes.tensor).any(dim=1) for x in instances]
        if not torch.cat(moved).any():
            return vectors
        fresh = self.box_features(features, [x.pred_boxes[m] for x, m in zip(instances, moved)])
        return vectors.index_put((torch.cat(moved),), fresh)

    def _attribute_losses(self, vectors: Tensor, truth: list[Instances]) -> dict[str, Tensor]:
        assert self.attribute_head is not None
        logits = self.attribute_head(vectors, torch.cat([x.gt_classes for x in truth]))
        return self.attribute_head.losses(logits, truth)


class _Detecting(HostsSceneGraphHeads):
    """The box branch, on top of a stock class that provides the predictor and the sampling."""

    has_box_branch = True
    box_predictor: Any
    label_and_sample_proposals: Any
    _pooler_argument: ClassVar[str]

    @configurable
    def __init__(
        self,
        *,
        attribute_head: AttributeHead | None = None,
        relation_head: RelationHead | None = None,
        detection_filter: DetectionFilter | None = None,
        **kwargs: Any,
    ) -> None:
        """`kwargs` are those of the stock class."""
        super().__init__(**kwargs)
        self.attribute_head, self.relation_head = attribute_head, relation_head
        stock = self.box_predictor
        self.detection_filter = detection_filter or DetectionFilter(
            score_thresh=stock.test_score_thresh,
            nms_thresh=stock.test_nms_thresh,
            max_count=stock.test_topk_per_image,
        )
        self.legacy = self.detection_filter.legacy

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: Shapes, relation_shape: Shapes | None = None
    ) -> dict[str, Any]:
        stock = super().from_config(cfg, input_shape)  # type: ignore[misc]
        predictor = stock["box_predictor"]
        if cfg.MODEL.LEGACY_BOX_ARITHMETIC:
            stock[cls._pooler_argument] = legacy_box_pooler(cfg, input_shape)
            weights = cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS
            predictor.box2box_transform = LegacyBox2BoxTransform(weights)
        feature_dim = predictor.cls_score.in_features
        hosted = cls._init_hosted_heads(cfg, feature_dim, relation_shape or input_shape)
        return {**stock, **hosted, "detection_filter": DetectionFilter.from_config(cfg)}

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
        assert targets is not None
        proposals = self._sample(proposals, targets)
        vectors = self.box_features(features, [x.proposal_boxes for x in proposals])
        losses = self.box_predictor.losses(self.box_predictor(vectors), proposals)
        if self.attribute_head is not None:
            foreground, masks = select_foreground_proposals(proposals, self.num_classes)
            losses.update(self._attribute_losses(vectors[torch.cat(masks)], foreground))
        return proposals, losses

    def _sample(self, proposals: list[Instances], targets: list[Instances]) -> list[Instances]:
        by = int(self.legacy)
        sampled = self.label_and_sample_proposals(
            [with_moved_ends(x, by) for x in proposals], [with_moved_ends(x, by) for x in targets]
        )
        return [with_moved_ends(x, -by) for x in sampled]

    def detect(self, features: Features, proposals: list[Instances]) -> list[Instances]:
        """Detections, with the vectors, probabilities and class boxes of their proposals."""
        vectors = self.box_features(features, [x.proposal_boxes for x in proposals])
        return list(map(self._detect_one, proposals, vectors.split([len(x) for x in proposals])))

    def _detect_one(self, proposals: Instances, vectors: Tensor) -> Instances:
        sources, predictor = proposals.proposal_boxes.tensor, self.box_predictor
        probs = self._class_probs(vectors, proposals)
        boxes = sources
        if not self.detection_filter.ignore_regression:
            boxes = predictor.box2box_transform.apply_deltas(predictor.bbox_pred(vectors), sources)
        finite = probs.isfinite().all(dim=1) & boxes.isfinite().all(dim=1)
        boxes = clipped(boxes.unflatten(1, (-1, 4)), proposals.image_size, self.legacy)
        per_class = boxes.expand(-1, self.num_classes, -1)
        rows, classes = self.detection_filter(probs[finite, :-1], per_class[finite]).T
        rows = torch.nonzero(finite)[rows, 0]
        found = Instances(
            proposals.image_size,
            pred_boxes=Boxes(per_class[rows, classes]),
            scores=probs[rows, classes],
            pred_classes=classes,
            pred_class_probs=probs[rows],
            pred_class_boxes=boxes[rows].expand(-1, self.num_classes, -1),
            features=vectors[rows],
            feature_boxes=sources[rows],
        )
        # Stock post-processing drops empty boxes last, which would break the pairs' indices.
        return found if self.legacy else found[found.pred_boxes.nonempty()]

    def _class_probs(self, vectors: Tensor, boxes: Instances) -> Tensor:
        logits = self.box_predictor.cls_score(vectors).float()
        return self.box_predictor.predict_probs((logits, None), [boxes])[0]

    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        results = [copy_instances(x) for x in instances]
        self.set_features(features, results)
        for x in results:
            x.pred_class_probs = self._class_probs(x.features, x)
            x.scores, x.pred_classes = x.pred_class_probs[:, :-1].max(dim=1)
            if self.legacy:
                _clip_again(x)
        return results


def _clip_again(given: Instances) -> None:
    """A box at the edge of an image that was shrunk can end past the last pixel."""
    before = given.pred_boxes.tensor
    after = clipped(before, given.image_size, legacy=True)
    given.pred_boxes = Boxes(after)
    if given.has("original_boxes"):
        ratio = torch.where(after == before, 1.0, after / before)
        given.original_boxes = Boxes(given.original_boxes.tensor * ratio)


@ROI_HEADS_REGISTRY.register()
class SceneGraphROIHeads(_Detecting, StandardROIHeads):
    """StandardROIHeads (FPN), with attributes and relations."""

    _pooler_argument = "box_pooler"

    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        return _pool_and_embed(self, features, boxes)


@ROI_HEADS_REGISTRY.register()
class SceneGraphRes5ROIHeads(_Detecting, Res5ROIHeads):
    """Res5ROIHeads (C4), with attributes and relations."""

    in_features: list[str]
    pooler: nn.Module
    res5: nn.Module
    _pooler_argument = "pooler"

    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        pooled = self.pooler(pooled_maps(features, self.in_features), boxes)
        return in_chunks(lambda x: self.res5(x).mean(dim=[2, 3]), pooled, size=64)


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
            if cfg.MODEL.LEGACY_BOX_ARITHMETIC:
                parts["box_pooler"] = legacy_box_pooler(cfg, input_shape)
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
