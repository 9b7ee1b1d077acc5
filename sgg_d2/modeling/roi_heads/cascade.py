"""Cascade R-CNN's ROI heads, with attributes and relations."""

from typing import Any

import torch
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads, select_foreground_proposals
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..detections import copy_instances
from ..pooler import maps_to_pool
from ..types import Features, Losses
from .detecting import SceneGraphROIHeads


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

    def classify(self, features: Features, instances: list[Instances]) -> list[Instances]:
        stage_probs = []
        for stage, predictor in enumerate(self.box_predictor):
            vectors = self.box_features(features, [x.pred_boxes for x in instances], stage)
            logits = predictor.cls_score(vectors).float()
            stage_probs.append(torch.cat(predictor.predict_probs((logits, None), instances)))
        all_probs = torch.stack(stage_probs).mean(dim=0)
        results = [copy_instances(x) for x in instances]
        for x, probs in zip(results, all_probs.split([len(x) for x in results])):
            x.pred_class_probs = probs
            x.scores, x.pred_classes = probs[:, :-1].max(dim=1)
        return results
