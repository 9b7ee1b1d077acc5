"""The region proposal network (RPN) of the paper's code."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..boxes import clip_boxes, grow_boxes
from .box_coding import LegacyBox2BoxTransform, grow_instances


@PROPOSAL_GENERATOR_REGISTRY.register()
class LegacyRPN(RPN):
    """An RPN for boxes whose x2 and y2 are the last pixel inside.

    It clips proposals to the image's last pixel, and keeps empty ones unless a minimum size is set.

    Args:
        legacy_nms: count the last pixel of each box in NMS.
    """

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
        """Label the anchors as Detectron2 does, with IoUs that count each box's last pixel."""
        labels, matched_boxes = super().label_and_sample_anchors(
            [Boxes(grow_boxes(x.tensor, 1)) for x in anchors],
            [grow_instances(x, 1) for x in gt_instances],
        )
        return labels, [grow_boxes(boxes, -1) for boxes in matched_boxes]

    def losses(
        self, anchors: list[Boxes], logits: list[Tensor], labels: list[Tensor], *args: Any
    ) -> dict[str, Tensor]:
        """Return the losses as means over the anchors that were actually sampled.

        Detectron2 divides by the number of anchors that were requested, which can be larger.
        """
        num_sampled = (torch.stack(labels) >= 0).sum().clamp(min=1)
        factor = self.batch_size_per_image * len(labels) / num_sampled
        losses = super().losses(anchors, logits, labels, *args)
        return {name: loss * factor for name, loss in losses.items()}

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        """Decode and clip the proposals, and return each image's best ones after NMS."""
        extra_pixel = int(self.legacy_nms)
        levels = []
        for level in self._decode_proposals(anchors, deltas):
            images = [
                clip_boxes(boxes, size, legacy=True) for boxes, size in zip(level, image_sizes)
            ]
            levels.append(grow_boxes(torch.stack(images), extra_pixel))
        # Detectron2 tests x2 - x1 > minimum, and the paper's code tests x2 - x1 + 1 >= minimum.
        min_size = self.min_box_size - 1.001 + extra_pixel
        results = find_top_rpn_proposals(
            levels,
            logits,
            image_sizes,
            self.nms_thresh,
            self.pre_nms_topk[self.training],
            self.post_nms_topk[self.training],
            min_size,
            self.training,
        )
        for result in results:
            result.proposal_boxes = Boxes(grow_boxes(result.proposal_boxes.tensor, -extra_pixel))
        return results
