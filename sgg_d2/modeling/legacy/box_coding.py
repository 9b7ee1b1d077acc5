"""The paper's box regression, and its matching of boxes to the truth."""

from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..boxes import exclusive, move_ends


class LegacyBox2BoxTransform(Box2BoxTransform):
    def get_deltas(self, src_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        return super().get_deltas(exclusive(src_boxes, True), exclusive(target_boxes, True))

    def apply_deltas(self, deltas: Tensor, boxes: Tensor) -> Tensor:
        """(n, 4k) deltas on (n, 4) boxes."""
        decoded = super().apply_deltas(deltas, exclusive(boxes, True))
        return move_ends(decoded.view(-1, 4), -1).view(decoded.shape)


def with_moved_ends(instances: Instances, by: int) -> Instances:
    """A copy with `by` added to x2 and y2 of all its boxes, and to the image's sides."""
    fields = {
        name: Boxes(move_ends(value.tensor, by)) if isinstance(value, Boxes) else value
        for name, value in instances.get_fields().items()
    }
    return Instances(tuple(side + by for side in instances.image_size), **fields)
