"""Graph R-CNN's relation proposal network (RelPN), with its sampler and its loss."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor

from ....structures import Relations, best_first
from ...boxes import box_sizes, image_extent
from ..layers import mlp
from ..losses import balanced_loss
from ..pairs import PairProposer
from ..predictor import PredictorOutput
from ..sampling import BalancedSampler, Sample

_DIM = 64


class RelationProposalNetwork(PairProposer):
    """Proposes the `limit` pairs whose classes and positions make a relation most likely."""

    def __init__(self, num_classes: int, limit: int, overlap_filter: bool, legacy: bool) -> None:
        super().__init__(overlap_filter, legacy)
        self.limit = limit
        self.subject_class = mlp(num_classes + 1, _DIM)
        self.object_class = mlp(num_classes + 1, _DIM)
        self.subject_place = mlp(6, _DIM)
        self.object_place = mlp(6, _DIM)

    def relatedness(self, objects: Instances) -> Tensor:
        """Return (N, N) logits that a pair is related, indexed by subject and then by object."""
        boxes = objects.pred_boxes.tensor
        image_size = image_extent(objects)
        sizes = boxes[:, 2:] - boxes[:, :2]
        aspect_ratios = sizes[:, 1] / box_sizes(boxes, self.legacy)[:, 0]
        shapes = torch.stack([(sizes / image_size).prod(dim=1), aspect_ratios], dim=1)
        positions = torch.cat([boxes / image_size.repeat(2), shapes], dim=1)
        probs = objects.pred_class_probs.float()
        # A thin box has an aspect ratio of hundreds, and the products would overflow in float16.
        with torch.autocast(boxes.device.type, enabled=False):
            class_logits = self.subject_class(probs) @ self.object_class(probs).T
            position_logits = self.subject_place(positions) @ self.object_place(positions).T
        return class_logits + position_logits

    def forward(self, objects: Instances) -> Tensor:
        """Return (P, 2) subject and object indices, with the most likely pair first."""
        pairs = super().forward(objects)
        return pairs[_most_likely(self.relatedness(objects)[pairs.unbind(1)], self.limit)]


def _most_likely(logits: Tensor, count: int) -> Tensor:
    """Return the positions of the `count` highest of the (n,) logits, best first."""
    # The paper's code sorts probabilities. Large logits all round to 1, and then keep their order.
    return best_first(logits.sigmoid())[1][:count]


@dataclass(kw_only=True)
class RelPNSample(Sample):
    """A sample that also holds what the proposal network's loss needs.

    Attributes:
        relatedness: (N, N) the network's logits.
        related: (N, N) whether each pair is related in the ground truth.
    """

    relatedness: Tensor
    related: Tensor


class RelPNSampler(BalancedSampler):
    """Takes the `batch_size` pairs that the proposal network scores highest.

    The pairs are neither filtered nor balanced, and a box may be paired with itself.
    """

    def __call__(
        self, objects: Instances, gt_instances: Instances, gt_relations: Relations, proposer: Any
    ) -> RelPNSample:
        targets, object_targets = self.match(objects, gt_instances, gt_relations)
        relatedness = proposer.relatedness(objects)
        best = _most_likely(relatedness.detach().flatten(), self.batch_size)
        num_boxes = max(len(objects), 1)
        sample = RelPNSample(
            objects,
            torch.column_stack([best // num_boxes, best % num_boxes]),
            targets.flatten()[best],
            object_targets,
            relatedness=relatedness,
            related=targets < self.num_predicates,
        )
        return self.with_gt_boxes(sample, gt_instances)


def relpn_loss(output: PredictorOutput, samples: list[RelPNSample]) -> dict[str, Tensor]:
    """Return the losses of `balanced_loss`, and "loss_relpn" for the proposal network.

    "loss_relpn" is a mean over the pairs of each image, summed over the images.
    """
    per_image = [
        F.binary_cross_entropy_with_logits(x.relatedness, x.related.float(), reduction="sum")
        / max(x.related.numel(), 1)
        for x in samples
    ]
    return {**balanced_loss(output, samples), "loss_relpn": torch.stack(per_image).sum()}
