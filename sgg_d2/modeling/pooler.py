"""Pooling boxes from feature maps."""

from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import (
    ROIPooler,
    assign_boxes_to_levels,
    convert_boxes_to_pooler_format,
)
from detectron2.structures import Boxes
from torch import Tensor

from .boxes import sizes


class BoxPooler(ROIPooler):
    """ROIAlign. With `legacy` it is not aligned, and a box's level follows its +1 area."""

    def __init__(
        self, size: int, shapes: Sequence[ShapeSpec], sampling_ratio: int, legacy: bool
    ) -> None:
        scales = [1 / shape.stride for shape in shapes]
        super().__init__(size, scales, sampling_ratio, "ROIAlign" if legacy else "ROIAlignV2")
        self.legacy = legacy

    def levels(self, boxes: Tensor) -> Tensor:
        """(n,): which of the maps each box is pooled from."""
        bounds = self.min_level, self.max_level
        if not self.legacy:
            canonical = self.canonical_box_size, self.canonical_level
            return assign_boxes_to_levels([Boxes(boxes)], *bounds, *canonical)
        side = sizes(boxes, legacy=True).prod(dim=1).sqrt()
        levels = self.canonical_level + torch.log2(side / self.canonical_box_size + 1e-6)
        return levels.floor().clamp(*bounds).long() - self.min_level

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """(batch, channels, H, W) maps and each image's boxes to (boxes, channels, size, size)."""
        return self.pool(x, convert_boxes_to_pooler_format(box_lists))

    def pool(self, maps: list[Tensor], rois: Tensor) -> Tensor:
        """The same for (n, 5) rows of an image's index and a box."""
        if len(maps) == 1:
            return self._align(0, maps[0], rois)
        levels = self.levels(rois[:, 1:])
        output = maps[0].new_empty((rois.shape[0], maps[0].shape[1], *self.output_size))
        for level, one_map in enumerate(maps):
            rows = torch.nonzero(levels == level)[:, 0]
            output[rows] = self._align(level, one_map, rois[rows]).to(output.dtype)
        return output

    def _align(self, level: int, one_map: Tensor, rois: Tensor) -> Tensor:
        return self.level_poolers[level](one_map, rois)


def pooled_maps(features: dict[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    """In float32: ROIAlign casts boxes to the maps' type, and bfloat16 moves them by pixels."""
    return [features[name].float() for name in names]


def legacy_box_pooler(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> BoxPooler:
    """What replaces the box head's stock pooler under MODEL.LEGACY_BOX_ARITHMETIC."""
    node, shapes = cfg.MODEL.ROI_BOX_HEAD, [input_shape[x] for x in cfg.MODEL.ROI_HEADS.IN_FEATURES]
    return BoxPooler(node.POOLER_RESOLUTION, shapes, node.POOLER_SAMPLING_RATIO, legacy=True)
