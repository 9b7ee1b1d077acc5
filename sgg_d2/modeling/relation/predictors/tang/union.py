"""The vector of a pair: its pooled union box, plus masks that show where its two boxes are."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...features import BoxFeatures, PairBatch
from ...layers import BatchNorm, take
from .winograd import WinogradConvolution


class UnionFeatures(nn.Module):
    """Gives a vector for each pair of a batch.

    Args:
        input_shape: The shape of one pooled box.
        dim: The length of the vectors.
        levels: The number of feature maps, if a union box is pooled from all. With 0, it is pooled
            from its own level.
    """

    def __init__(self, input_shape: ShapeSpec, dim: int, levels: int) -> None:
        super().__init__()
        channels = input_shape.channels
        half = max(channels // 2, 1)
        self.pooled_size = input_shape.height
        self.mask_size = 4 * input_shape.height - 1  # two strides of 2 take it to the pooled size
        self.merge_levels = nn.Conv2d(levels * channels, channels, 3, padding=1) if levels else None
        self.of_masks = nn.Sequential(
            nn.Conv2d(2, half, 7, stride=2, padding=3),
            nn.ReLU(inplace=True),
            BatchNorm(half, momentum=0.01),
            nn.MaxPool2d(3, stride=2, padding=1),
            nn.Conv2d(half, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            BatchNorm(channels, momentum=0.01),
        )
        self.vectors = BoxFeatures(input_shape, dim)

    def forward(self, batch: PairBatch) -> Callable[[Tensor], Tensor]:
        """Return the function from (n,) rows of the batch's pairs to their (n, dim) vectors.

        The pooled map is computed here, once for all pairs that have the same union box.
        """
        merge = self._merging_layer(batch)
        if merge is None:
            maps, map_rows = batch.pooled_unions
        else:
            maps, map_rows = batch.map_unions(lambda x: F.relu(merge(x)), all_levels=True)
        masks = box_masks(batch.boxes, batch.image_sizes, self.mask_size)

        def pair_vectors(rows: Tensor) -> Tensor:
            pair_masks = masks[batch.pairs[rows]].contiguous(memory_format=torch.channels_last)
            total = take(maps, map_rows[rows]) + self.of_masks(pair_masks)
            return F.relu(self.vectors(total))

        return pair_vectors

    def _merging_layer(self, batch: PairBatch) -> Callable[[Tensor], Tensor] | None:
        """Return `merge_levels`, or its faster equal for inference on a CPU in float32."""
        is_plain_inference = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        if self.merge_levels is not None and is_plain_inference and batch.boxes.is_cpu:
            return WinogradConvolution(self.merge_levels, self.pooled_size)
        return self.merge_levels


def box_masks(boxes: Tensor, image_sizes: Tensor, size: int) -> Tensor:
    """Return (N, size, size) masks of (N, 4) boxes, each on a grid that spans its whole image."""
    corners = boxes * (size / image_sizes).repeat(1, 2)
    cells = torch.arange(size, device=boxes.device)
    inside = (cells >= corners[:, :2, None].floor()) & (cells <= corners[:, 2:, None].ceil())
    columns, rows = inside.unbind(1)
    return (rows[:, :, None] & columns[:, None]).to(boxes.dtype)
