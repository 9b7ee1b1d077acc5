"""ROI heads that detect, on top of Detectron2's standard, Res5 and cascade heads."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.modeling.roi_heads import CascadeROIHeads, Res5ROIHeads, select_foreground_proposals
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from ...utils.errors import InputError
from ..attribute_head import AttributeHead
from ..batching import Features, Losses, Shapes, in_chunks
from ..boxes import clip_boxes, copy_instances
from ..legacy import LegacyBox2BoxTransform, grow_instances
from ..pooler import legacy_box_pooler, maps_to_pool
from ..relation.head import RelationHead
from ..tracing import split_by_image
from .base import SceneGraphROIHeadsBase
from .filters import DetectionFilter


class DetectingROIHeads(SceneGraphROIHeadsBase):
    """A box branch that keeps each detection's vector and probabilities.

    It is mixed into a stock class, which provides the box predictor, the sampling of proposals,
    and the mask and keypoint heads.
    """

    has_box_branch = True

    box_predictor: Any
    label_and_sample_proposals: Any
    _forward_mask: Any
    _forward_keypoint: Any
    mask_on: bool
    keypoint_on: bool = False

    @configurable
    def __init__(
        self,
        *,
        attribute_head: AttributeHead | None = None,
        relation_head: RelationHead | None = None,
        detection_filter: DetectionFilter | None = None,
        **kwargs: Any,
    ) -> None:
        """
        Args:
            detection_filter: By default, the box predictor's thresholds, applied as in Detectron2.
            kwargs: Those of the stock class.
        """
        super().__init__(**kwargs)
        self.attribute_head = attribute_head
        self.relation_head = relation_head
        self.detection_filter = detection_filter or DetectionFilter(
            score_thresh=self._final_predictor.test_score_thresh,
            nms_thresh=self._final_predictor.test_nms_thresh,
            max_count=self._final_predictor.test_topk_per_image,
        )
        self.legacy = self.detection_filter.legacy

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: Shapes, relation_shape: Shapes | None = None
    ) -> dict[str, Any]:
        """`relation_shape` is the output shape of the relation backbone, if there is one."""
        parts = super().from_config(cfg, input_shape)  # type: ignore[misc]
        predictor = parts.get("box_predictor") or parts["box_predictors"][-1]
        if cfg.MODEL.LEGACY_BOX_ARITHMETIC:
            if cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON or "box_predictors" in parts:
                raise InputError(
                    "MODEL.LEGACY_BOX_ARITHMETIC does not work with masks, keypoints or a cascade"
                )
            pooler_key = "pooler" if "pooler" in parts else "box_pooler"
            parts[pooler_key] = legacy_box_pooler(cfg, input_shape)
            weights = cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS
            predictor.box2box_transform = LegacyBox2BoxTransform(weights)
        feature_dim = predictor.cls_score.in_features
        parts |= cls._init_hosted_heads(cfg, feature_dim, relation_shape or input_shape)
        return parts | {"detection_filter": DetectionFilter.from_config(cfg)}

    @property
    def _final_predictor(self) -> Any:
        return self.box_predictor

    @property
    def describes_boxes(self) -> bool:
        return super().describes_boxes or self.mask_on or self.keypoint_on

    def forward(
        self,
        images: ImageList,
        features: Features,
        proposals: list[Instances],
        targets: list[Instances] | None = None,
    ) -> tuple[list[Instances], Losses]:
        """Return detections, or in training the sampled proposals and losses, as stock heads do."""
        self._check_relation_head_is_called()
        if not self.training:
            return self.forward_with_given_boxes(features, self.detect(features, proposals)), {}
        assert targets is not None
        proposals = self.sample_proposals(proposals, targets)
        losses = self._box_and_attribute_losses(features, proposals, targets)
        return proposals, losses | self._mask_and_keypoint_losses(features, proposals)

    def forward_with_given_boxes(
        self, features: Features, instances: list[Instances]
    ) -> list[Instances]:
        instances = super().forward_with_given_boxes(features, instances)
        # The stock class adds masks and keypoints.
        stock: Any = super(SceneGraphROIHeadsBase, self)
        return stock.forward_with_given_boxes(features, instances)

    def sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        """Run the stock `label_and_sample_proposals` in this model's box arithmetic."""
        extra_pixel = int(self.legacy)
        sampled = self.label_and_sample_proposals(
            [grow_instances(x, extra_pixel) for x in proposals],
            [grow_instances(x, extra_pixel) for x in targets],
        )
        return [grow_instances(x, -extra_pixel) for x in sampled]

    def _box_and_attribute_losses(
        self, features: Features, proposals: list[Instances], targets: list[Instances]
    ) -> Losses:
        vectors = self.box_features(features, [x.proposal_boxes for x in proposals])
        losses = self.box_predictor.losses(self.box_predictor(vectors), proposals)
        if self.attribute_head is not None:
            foreground, is_foreground = select_foreground_proposals(proposals, self.num_classes)
            losses |= self._attribute_losses(vectors[torch.cat(is_foreground)], foreground)
        return losses

    def _mask_and_keypoint_losses(self, features: Features, proposals: list[Instances]) -> Losses:
        """Return the losses of the stock class's mask and keypoint heads, if it has any."""
        return self._forward_mask(features, proposals) | self._forward_keypoint(features, proposals)

    def detect(self, features: Features, proposals: list[Instances]) -> list[Instances]:
        """Return detections, with the vectors, probabilities and class boxes of their proposals."""
        all_vectors = self.box_features(features, [x.proposal_boxes for x in proposals])
        return [
            self._select(x, vectors, self._class_probs(vectors, x))
            for x, vectors in zip(proposals, split_by_image(all_vectors, proposals))
        ]

    def _select(self, proposals: Instances, vectors: Tensor, probs: Tensor) -> Instances:
        """Regress one image's proposals, and keep those that pass the detection filter."""
        proposal_boxes = proposals.proposal_boxes.tensor
        boxes = proposal_boxes
        if not self.detection_filter.ignore_regression:
            deltas = self._final_predictor.bbox_pred(vectors)
            boxes = self._final_predictor.box2box_transform.apply_deltas(deltas, proposal_boxes)
        finite = probs.isfinite().all(dim=1) & boxes.isfinite().all(dim=1)
        boxes = clip_boxes(boxes.view(boxes.shape[0], -1, 4), proposals.image_size, self.legacy)
        class_boxes = boxes.expand(-1, self.num_classes, -1)
        rows, classes = self.detection_filter(probs[finite, :-1], class_boxes[finite]).unbind(1)
        rows = torch.nonzero(finite)[rows, 0]
        detections = Instances(
            proposals.image_size,
            pred_boxes=Boxes(class_boxes[rows, classes]),
            scores=probs[rows, classes],
            pred_classes=classes,
            pred_class_probs=probs[rows],
            pred_class_boxes=boxes[rows].expand(-1, self.num_classes, -1),
            features=vectors[rows],
            feature_boxes=proposal_boxes[rows],
        )
        # Stock post-processing drops empty boxes last, which would break the pairs' indices.
        return detections if self.legacy else detections[detections.pred_boxes.nonempty()]

    def _class_probs(self, vectors: Tensor, boxes: Instances) -> Tensor:
        logits = self._final_predictor.cls_score(vectors).float()
        if torch.jit.is_tracing() and not getattr(self._final_predictor, "use_sigmoid_ce", False):
            return logits.softmax(dim=1)  # `predict_probs` would fix the number of boxes
        return self._final_predictor.predict_probs((logits, None), [boxes])[0]

    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        results = [copy_instances(x) for x in instances]
        self.set_features(features, results)
        for x, probs in zip(results, self._probs_of_given(features, results)):
            x.pred_class_probs = probs
            x.scores, x.pred_classes = x.pred_class_probs[:, :-1].max(dim=1)
            if self.legacy and self.detection_filter.kind != "tang":  # that code does not clip
                _clip_to_last_pixel(x)
        return results

    def _probs_of_given(self, features: Features, instances: list[Instances]) -> list[Tensor]:
        """Return each image's (n, C + 1) probabilities, for boxes that have their `features`."""
        return [self._class_probs(x.features, x) for x in instances]


def _clip_to_last_pixel(given: Instances) -> None:
    """Clip in place. A box at the edge of an image that was shrunk can end past the last pixel."""
    before = given.pred_boxes.tensor
    after = clip_boxes(before, given.image_size, legacy=True)
    given.pred_boxes = Boxes(after)
    if given.has("original_boxes"):
        ratio = torch.where(after == before, 1.0, after / before)
        given.original_boxes = Boxes(given.original_boxes.tensor * ratio)


@ROI_HEADS_REGISTRY.register()
class SceneGraphROIHeads(DetectingROIHeads, StandardROIHeads):
    """StandardROIHeads (FPN), with its masks and keypoints, and with attributes and relations."""


@ROI_HEADS_REGISTRY.register()
class SceneGraphRes5ROIHeads(DetectingROIHeads, Res5ROIHeads):
    """Res5ROIHeads (C4), with its masks, and with attributes and relations."""

    in_features: list[str]
    pooler: nn.Module
    res5: nn.Module
    mask_head: nn.Module

    def box_features(self, features: Features, boxes: list[Boxes]) -> Tensor:
        pooled = self.pooler(maps_to_pool(features, self.in_features), boxes)
        return in_chunks(lambda x: self.res5(x).mean(dim=[2, 3]), pooled, size=64)

    def _mask_and_keypoint_losses(self, features: Features, proposals: list[Instances]) -> Losses:
        if not self.mask_on:
            return {}
        foreground, _ = select_foreground_proposals(proposals, self.num_classes)
        boxes = [x.proposal_boxes for x in foreground]
        pooled = self.pooler(maps_to_pool(features, self.in_features), boxes)
        return self.mask_head(self.res5(pooled), foreground)


@ROI_HEADS_REGISTRY.register()
class SceneGraphCascadeROIHeads(SceneGraphROIHeads, CascadeROIHeads):
    """CascadeROIHeads, with its masks and keypoints, and with attributes and relations.

    A box's vector is that of the last stage, and its probabilities are the mean of all stages'.
    """

    box_in_features: list[str]
    box_pooler: Any
    box_head: Any
    _forward_box: Any
    _create_proposals_from_boxes: Any

    @property
    def _final_predictor(self) -> Any:
        return self.box_predictor[-1]

    def box_features(self, features: Features, boxes: list[Boxes], stage: int = -1) -> Tensor:
        pooled = self.box_pooler(maps_to_pool(features, self.box_in_features), boxes)
        return self.box_head[stage](pooled).flatten(start_dim=1)

    def _box_and_attribute_losses(
        self, features: Features, proposals: list[Instances], targets: list[Instances]
    ) -> Losses:
        losses = self._forward_box(features, proposals, targets)
        if self.attribute_head is not None:
            foreground, _ = select_foreground_proposals(proposals, self.num_classes)
            vectors = self.box_features(features, [x.proposal_boxes for x in foreground])
            losses |= self._attribute_losses(vectors, foreground)
        return losses

    def detect(self, features: Features, proposals: list[Instances]) -> list[Instances]:
        image_sizes = [x.image_size for x in proposals]
        stage_probs = []
        for stage, predictor in enumerate(self.box_predictor):
            vectors = self.box_features(features, [x.proposal_boxes for x in proposals], stage)
            predictions = [x.float() for x in predictor(vectors)]
            stage_probs.append(torch.cat(predictor.predict_probs(predictions, proposals)))
            if predictor is not self._final_predictor:
                boxes = predictor.predict_boxes(predictions, proposals)
                proposals = self._create_proposals_from_boxes(boxes, image_sizes)
        probs = torch.stack(stage_probs).mean(dim=0)
        counts = [len(x) for x in proposals]
        return list(map(self._select, proposals, vectors.split(counts), probs.split(counts)))

    def _probs_of_given(self, features: Features, instances: list[Instances]) -> list[Tensor]:
        stage_probs = []
        for stage, predictor in enumerate(self.box_predictor):
            vectors = self.box_features(features, [x.pred_boxes for x in instances], stage)
            logits = predictor.cls_score(vectors).float()
            stage_probs.append(torch.cat(predictor.predict_probs((logits, None), instances)))
        return split_by_image(torch.stack(stage_probs).mean(dim=0), instances)
