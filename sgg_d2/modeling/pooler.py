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

from .boxes import box_sizes


class BoxPooler(ROIPooler):
    """ROIAlign over one or more feature maps.

    Args:
        size: the height and width of a pooled box.
        shapes: the shape of each map, finest first. Only the strides are read.
        sampling_ratio: the sampling points along each side of a bin. With 0 it adapts to the box.
        legacy: follow the paper's code. ROIAlign then has no half-pixel shift, and the area that
            decides a box's level includes its last row and column of pixels.
    """

    def __init__(
        self, size: int, shapes: Sequence[ShapeSpec], sampling_ratio: int, legacy: bool
    ) -> None:
        scales = [1 / shape.stride for shape in shapes]
        super().__init__(size, scales, sampling_ratio, "ROIAlign" if legacy else "ROIAlignV2")
        self.legacy = legacy

    def levels(self, boxes: Tensor) -> Tensor:
        """Return the (n,) index of the map that each of the (n, 4) boxes is pooled from."""
        bounds = (self.min_level, self.max_level)
        if not self.legacy:
            return assign_boxes_to_levels(
                [Boxes(boxes)], *bounds, self.canonical_box_size, self.canonical_level
            )
        side = box_sizes(boxes, legacy=True).prod(dim=1).sqrt()
        levels = self.canonical_level + torch.log2(side / self.canonical_box_size + 1e-6)
        return levels.floor().clamp(*bounds).long() - self.min_level

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Pool each image's boxes from the maps `x`, and return (n, channels, size, size)."""
        return self.pool(x, convert_boxes_to_pooler_format(box_lists))

    def pool(self, maps: list[Tensor], rois: Tensor) -> Tensor:
        """Pool each region from the map of its level, and return (n, channels, size, size).

        Args:
            maps: one (images, channels, H, W) tensor for each level.
            rois: (n, 5) the index of an image, and then a box in that image's pixels.
        """
        if len(maps) == 1:
            return self.pool_level(0, maps[0], rois)
        levels = self.levels(rois[:, 1:])
        output = maps[0].new_empty((rois.shape[0], maps[0].shape[1], *self.output_size))
        for level, feature_map in enumerate(maps):
            rows = torch.nonzero(levels == level)[:, 0]
            output[rows] = self.pool_level(level, feature_map, rois[rows]).to(output.dtype)
        return output

    def pool_level(self, level: int, feature_map: Tensor, rois: Tensor) -> Tensor:
        """Pool all the (n, 5) `rois` from the map of one level."""
        return self.level_poolers[level](feature_map, rois)


def maps_to_pool(features: dict[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    """Return the named feature maps in float32, ready to be pooled from.

    ROIAlign casts the boxes to the dtype of the maps, and bfloat16 would move them by whole pixels.
    """
    return [features[name].float() for name in names]


def legacy_box_pooler(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> BoxPooler:
    """Build the pooler that the box head uses under MODEL.LEGACY_BOX_ARITHMETIC."""
    node = cfg.MODEL.ROI_BOX_HEAD
    shapes = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
    return BoxPooler(node.POOLER_RESOLUTION, shapes, node.POOLER_SAMPLING_RATIO, legacy=True)
