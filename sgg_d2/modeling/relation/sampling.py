"""Choosing an image's training pairs, and their targets."""

from dataclasses import dataclass
from typing import Protocol

import torch
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Instances
from torch import Tensor

from ...structures import Relations
from ..boxes import iou_matrix
from .pairs import PairProposer, all_pairs

MATCH_IOU = 0.5


@dataclass
class Sample:
    """What the predictor runs on in one image. A sampler may subclass it for its own loss.

    Attributes:
        objects: the boxes that `pairs` (P, 2) refer to.
        targets: (P,) predicate ids, K for unrelated pairs.
        object_targets: (N,) class ids, C for background.
    """

    objects: Instances
    pairs: Tensor
    targets: Tensor
    object_targets: Tensor | None = None


class Sampler(Protocol):
    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> Sample: ...


@dataclass
class BalancedSampler:
    """The paper's sampler: random related and unrelated pairs, whatever the proposer's filter."""

    num_classes: int
    num_predicates: int
    batch_size: int = 512
    positive_fraction: float = 0.25
    legacy: bool = False

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> Sample:
        pairs = all_pairs(len(objects), objects.pred_classes.device)
        targets = pairs.new_full((len(pairs),), self.num_predicates)
        object_targets = torch.full_like(objects.pred_classes, self.num_classes)
        if len(truth):
            ious = iou_matrix(objects.pred_boxes.tensor, truth.gt_boxes.tensor, self.legacy)
            iou, match = ious.max(dim=1)
            object_targets = torch.where(iou >= MATCH_IOU, truth.gt_classes[match], object_targets)
            # The mean IoU decides, so one exact box makes up for one that misses, as in the paper.
            table = self._predicate_table(relations, len(truth))
            related = table[match[pairs[:, 0]], match[pairs[:, 1]]]
            targets = torch.where(iou[pairs].mean(dim=1) >= MATCH_IOU, related, targets)
        drawn = subsample_labels(
            targets, self.batch_size, self.positive_fraction, bg_label=self.num_predicates
        )
        rows = torch.cat(drawn).sort().values
        return Sample(objects, pairs[rows], targets[rows], object_targets)

    def _predicate_table(self, relations: Relations, count: int) -> Tensor:
        """(count, count): the last predicate listed for each two true boxes, or K."""
        subjects, objects, predicates = relations.triplets.T
        order = torch.arange(len(predicates), device=predicates.device)
        last = order.new_full((count * count,), -1)
        last.scatter_reduce_(0, subjects * count + objects, order, "amax")
        with_none = torch.cat([predicates, predicates.new_tensor([self.num_predicates])])
        return with_none[last].view(count, count)
