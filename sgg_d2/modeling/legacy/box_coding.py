"""Box regression, and matching to the ground truth, with the box convention of the paper's code."""

from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..boxes import grow_boxes


class LegacyBox2BoxTransform(Box2BoxTransform):
    """Detectron2's box regression, for boxes whose x2 and y2 are the last pixel inside."""

    def get_deltas(self, src_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        """Return the (n, 4) deltas that turn `src_boxes` into `target_boxes`."""
        return super().get_deltas(grow_boxes(src_boxes, 1), grow_boxes(target_boxes, 1))

    def apply_deltas(self, deltas: Tensor, boxes: Tensor) -> Tensor:
        """Apply (n, 4k) deltas, k sets for each of the (n, 4) boxes, and return (n, 4k) boxes."""
        decoded = super().apply_deltas(deltas, grow_boxes(boxes, 1))
        return grow_boxes(decoded.view(-1, 4), -1).view(decoded.shape)


def grow_instances(instances: Instances, by: int) -> Instances:
    """Return a copy with `by` added to x2 and y2 of all boxes, and to the size of the image."""
    fields = {
        name: Boxes(grow_boxes(value.tensor, by)) if isinstance(value, Boxes) else value
        for name, value in instances.get_fields().items()
    }
    return Instances(tuple(side + by for side in instances.image_size), **fields)
