"""The paper's region proposal network."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..boxes import clipped, move_ends
from .box_coding import LegacyBox2BoxTransform, with_moved_ends


@PROPOSAL_GENERATOR_REGISTRY.register()
class LegacyRPN(RPN):
    """Clips to the last pixel, and keeps empty proposals unless a minimum size is set."""

    @configurable
    def __init__(self, *, legacy_nms: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.legacy_nms = legacy_nms

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if cfg.MODEL.ANCHOR_GENERATOR.NAME == "DefaultAnchorGenerator":
            cfg = cfg.clone()
            cfg.defrost()
            cfg.MODEL.ANCHOR_GENERATOR.NAME = "LegacyAnchorGenerator"
        return {
            **super().from_config(cfg, input_shape),
            "box2box_transform": LegacyBox2BoxTransform(cfg.MODEL.RPN.BBOX_REG_WEIGHTS),
            "legacy_nms": cfg.MODEL.DETECTION_FILTER.LEGACY_NMS,
        }

    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        labels, matched = super().label_and_sample_anchors(
            [Boxes(move_ends(x.tensor, 1)) for x in anchors],
            [with_moved_ends(x, 1) for x in gt_instances],
        )
        return labels, [move_ends(boxes, -1) for boxes in matched]

    def losses(
        self, anchors: list[Boxes], logits: list[Tensor], labels: list[Tensor], *rest: Any
    ) -> dict[str, Tensor]:
        """Means over the anchors that were sampled, and not over as many as were asked for."""
        sampled = (torch.stack(labels) >= 0).sum().clamp(min=1)
        factor = self.batch_size_per_image * len(labels) / sampled
        return {k: v * factor for k, v in super().losses(anchors, logits, labels, *rest).items()}

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        extra = int(self.legacy_nms)
        levels = [
            move_ends(torch.stack([clipped(*x, True) for x in zip(level, image_sizes)]), extra)
            for level in self._decode_proposals(anchors, deltas)
        ]
        # The stock test is x2 - x1 > minimum, and the paper's x2 - x1 + 1 >= minimum.
        min_size = self.min_box_size - 1.001 + extra
        topk = self.pre_nms_topk[self.training], self.post_nms_topk[self.training]
        results = find_top_rpn_proposals(
            levels, logits, image_sizes, self.nms_thresh, *topk, min_size, self.training
        )
        for result in results:
            result.proposal_boxes = Boxes(move_ends(result.proposal_boxes.tensor, -extra))
        return results
