"""What a predictor can ask about the boxes and pairs of a batch. Nothing is computed unasked."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..boxes import image_extent
from ..chunks import in_chunks
from ..pooler import BoxPooler


class PairBatch:
    """The N boxes and P pairs of all images, end to end.

    Attributes:
        objects: each image's Instances, with the fields of `modeling/detections.py`.
        boxes (N, 4), labels (N,), scores (N,), image_index (N,).
        pairs: (P, 2) subject and object, as indices into those.
        pair_counts: how many of the pairs each image has.
        mode: what the model was given. In training it is "sgdet".
        object_targets: in training, (N,) true classes, if the sampler matches boxes; else None.
        wants_object_logits: if False, a method need not classify the objects.
    """

    def __init__(
        self,
        objects: list[Instances],
        pairs: list[Tensor],
        maps: list[Tensor] | None = None,
        pooler: nn.Module | None = None,
        *,
        mode: str = "sgdet",
        object_targets: Tensor | None = None,
        wants_object_logits: bool = True,
    ) -> None:
        self.mode, self.object_targets = mode, object_targets
        self.wants_object_logits = wants_object_logits
        self.objects, self._maps, self._pooler = objects, maps, pooler
        self.boxes = torch.cat([x.pred_boxes.tensor for x in objects])
        self.labels = torch.cat([x.pred_classes for x in objects])
        self.scores = torch.cat([x.scores for x in objects])
        self.image_index = torch.cat(
            [torch.full_like(x.pred_classes, i) for i, x in enumerate(objects)]
        )
        shifted, start = [], 0
        for image_objects, image_pairs in zip(objects, pairs):
            shifted.append(image_pairs + start)
            start += len(image_objects)
        self.pairs = torch.cat(shifted)
        self.pair_counts = [len(x) for x in pairs]

    @cached_property
    def class_probs(self) -> Tensor:
        """(N, C + 1), with background last."""
        return torch.cat([x.pred_class_probs for x in self.objects])

    @cached_property
    def box_features(self) -> Tensor:
        """(N, D) from the detector's box head, for a predictor that `shares_box_features`."""
        return torch.cat([x.features for x in self.objects])

    @cached_property
    def pair_rows(self) -> Tensor:
        """(P,): 0, 1, 2 and so on."""
        return torch.arange(self.pairs.shape[0], device=self.pairs.device)

    @cached_property
    def image_sizes(self) -> Tensor:
        """(N, 2): width and height, before padding, of each box's image."""
        return torch.stack([image_extent(x) for x in self.objects])[self.image_index]

    @cached_property
    def pooled_boxes(self) -> Tensor:
        """(N, channels, size, size)."""
        return self._pool(self.boxes, self.image_index)

    @cached_property
    def pooled_unions(self) -> tuple[Tensor, Tensor]:
        """(U, channels, size, size) for the distinct union boxes, and (P,) each pair's row in it.

        Both directions of a pair share a union, as do all boxes within one larger box, so U is at
        most half of P. Index as late as possible: layers before that run once per union.
        """
        boxes, images, rows = self._unions
        return self._pool(boxes, images), rows

    def map_unions(self, layers: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """`pooled_unions` with `layers` applied, in chunks: the pooled boxes are never all held."""
        boxes, images, rows = self._unions
        return in_chunks(lambda *x: layers(self._pool(*x)), boxes, images, size=640), rows

    @cached_property
    def _unions(self) -> tuple[Tensor, Tensor, Tensor]:
        """The (U, 4) distinct unions, their (U,) images in order, and each pair's row."""
        # Each side of a union is a side of one of the two boxes. Those four owners identify it.
        low, high = self.pairs.sort(dim=1).values.T
        outwards = torch.cat([-self.boxes[:, :2], self.boxes[:, 2:]], dim=1)
        owners = torch.where(outwards[low] >= outwards[high], low[:, None], high[:, None])
        n = self.boxes.shape[0]
        corners = [
            (owners[:, k] * n + owners[:, k + 1]).unique(return_inverse=True) for k in (0, 2)
        ]
        keys = corners[0][1] * corners[1][0].shape[0] + corners[1][1]
        distinct, rows = keys.unique(return_inverse=True)
        owners = owners.new_zeros(distinct.shape[0], 4).index_put((rows,), owners)
        # The keys sort by the first owner, so the unions are already in order of image.
        return self.boxes.gather(0, owners), self.image_index[owners[:, 0]], rows

    def _pool(self, boxes: Tensor, images: Tensor) -> Tensor:
        assert self._pooler is not None, "this predictor's reads_pixels() returned False"
        if isinstance(self._pooler, BoxPooler):  # it needs no counts, which wait for a GPU
            rois = torch.cat([images[:, None].to(boxes.dtype), boxes], dim=1)
            return self._pooler.pool(self._maps or [], rois).contiguous()
        parts = boxes.split(images.bincount(minlength=len(self.objects)).tolist())
        return self._pooler(self._maps, [Boxes(x) for x in parts]).contiguous()


class BoxFeatures(nn.Module):
    """Two linear layers with a ReLU between: pooled (n, channels, size, size) to (n, dim)."""

    def __init__(self, input_shape: ShapeSpec, dim: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(input_shape.channels * input_shape.height * input_shape.width, dim)
        self.fc2 = nn.Linear(dim, dim)
        for layer in (self.fc1, self.fc2):
            nn.init.kaiming_uniform_(layer.weight, a=1)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> Tensor:
        return self.fc2(F.relu(self.fc1(pooled.flatten(start_dim=1))))
