"""Choosing an image's training pairs, and their targets."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
from detectron2.config import CfgNode
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Instances
from torch import Tensor

from ...structures import Relations
from ..boxes import iou_matrix
from ..detections import followed_by_truth
from .pairs import PairProposer, all_pairs, check_related_boxes

MATCH_IOU = 0.5
_Sample = TypeVar("_Sample", bound="Sample")
_Sampler = TypeVar("_Sampler", bound="BalancedSampler")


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
    max_boxes: int | None = None  # keep only the best ones, best first
    append_true_boxes: bool = False

    @classmethod
    def from_config(cls: type[_Sampler], cfg: CfgNode, **changes: Any) -> _Sampler:
        node = cfg.MODEL.ROI_RELATION_HEAD
        settings = {
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "num_predicates": node.NUM_PREDICATES,
            "batch_size": node.BATCH_SIZE_PER_IMAGE,
            "positive_fraction": node.POSITIVE_FRACTION,
            "legacy": cfg.MODEL.LEGACY_BOX_ARITHMETIC,
            "append_true_boxes": node.APPEND_TRUE_BOXES,
        }
        return cls(**settings | changes)

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> Sample:
        if self.max_boxes is not None:
            objects = objects[
                objects.scores.argsort(descending=True, stable=True)[: self.max_boxes]
            ]
        table, object_targets = self.match(objects, truth, relations)
        pairs = all_pairs(len(objects), table.device)
        targets = table[pairs.unbind(1)]
        drawn = subsample_labels(
            targets, self.batch_size, self.positive_fraction, bg_label=self.num_predicates
        )
        rows = torch.cat(drawn).sort().values
        sample = Sample(objects, pairs[rows], targets[rows], object_targets)
        return self.with_true_boxes(sample, truth)

    def match(
        self, objects: Instances, truth: Instances, relations: Relations
    ) -> tuple[Tensor, Tensor]:
        """The (N, N) targets by subject and object, and the (N,) targets of the objects."""
        check_related_boxes(len(objects))
        background = torch.full_like(objects.pred_classes, self.num_classes)
        if not len(truth):
            return background.new_full((len(objects),) * 2, self.num_predicates), background
        ious = iou_matrix(objects.pred_boxes.tensor, truth.gt_boxes.tensor, self.legacy)
        iou, match = ious.max(dim=1)
        # The mean IoU decides, so one exact box makes up for one that misses, as in the paper.
        found = (iou[:, None] + iou) / 2 >= MATCH_IOU
        related = self._predicate_table(relations, len(truth))[match[:, None], match]
        classes = torch.where(iou >= MATCH_IOU, truth.gt_classes[match], background)
        return related.masked_fill(~found, self.num_predicates), classes

    def with_true_boxes(self, sample: _Sample, truth: Instances) -> _Sample:
        if not self.append_true_boxes or sample.object_targets is None:
            return sample
        return replace(
            sample,
            objects=followed_by_truth(sample.objects, truth, self.num_classes),
            object_targets=torch.cat([sample.object_targets, truth.gt_classes]),
        )

    def _predicate_table(self, relations: Relations, count: int) -> Tensor:
        """(count, count): the last predicate listed for each two true boxes, or K."""
        subjects, objects, predicates = relations.triplets.T
        order = torch.arange(len(predicates), device=predicates.device)
        last = order.new_full((count * count,), -1)
        last.scatter_reduce_(0, subjects * count + objects, order, "amax")
        with_none = torch.cat([predicates, predicates.new_tensor([self.num_predicates])])
        return with_none[last].view(count, count)
