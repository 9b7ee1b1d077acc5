"""PairTransformer's training pairs and its loss.

Shapes: N boxes, P pairs, K predicates.
"""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor

from ....structures import Relations
from ....utils.errors import check_choice
from ...boxes import iou_matrix
from ..pairs import PairProposer
from ..predictor import PredictorOutput
from ..sampling import MATCH_IOU, Sample

_Sampler = TypeVar("_Sampler", bound="EveryPredicateSampler")


@dataclass
class EveryPredicateSampler:
    """Takes all related pairs and some unrelated ones, with every true predicate as a target.

    A sample's `targets` are (P, K + 1). They have 1 for each true predicate, or for "no relation".

    Attributes:
        limit: The most unrelated pairs to take from one image.
        unrelated: The pairs without a triplet that count as unrelated: "all", or only those of
            "subjects" that have a relation. Many datasets label only some of an image's subjects.
        legacy: x2 and y2 are the last pixel inside a box.
    """

    num_predicates: int
    limit: int = 512
    unrelated: str = "all"
    legacy: bool = False
    runs_on_host: ClassVar[bool] = True

    def __post_init__(self) -> None:
        key = "MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.UNRELATED"
        check_choice(key, self.unrelated, ("all", "subjects"))

    @classmethod
    def from_config(cls: type[_Sampler], cfg: CfgNode) -> _Sampler:
        """Build the sampler that MODEL.ROI_RELATION_HEAD describes."""
        node = cfg.MODEL.ROI_RELATION_HEAD
        return cls(
            node.NUM_PREDICATES,
            node.BATCH_SIZE_PER_IMAGE,
            node.PAIR_TRANSFORMER.UNRELATED,
            cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        )

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> Sample:
        pairs = proposer(objects)
        true_subjects, true_objects, predicates = relations.triplets.T
        # A row of targets for each true pair. The last row, -1, is for unrelated pairs.
        targets = objects.scores.new_zeros(len(relations.pairs) + 1, self.num_predicates + 1)
        targets[relations.triplet_pairs, predicates] = 1
        targets[-1, -1] = 1
        # That row for any two true boxes. The last index, -1, is for a box that matches none.
        row_of_pair = pairs.new_full((len(truth) + 1, len(truth) + 1), -1)
        row_of_pair[true_subjects, true_objects] = relations.triplet_pairs
        matched_subjects, matched_objects = self._matches(objects, truth)[pairs].T
        rows = row_of_pair[matched_subjects, matched_objects]

        is_unrelated = rows < 0
        if self.unrelated == "subjects":
            is_unrelated &= torch.isin(matched_subjects, true_subjects)
        unrelated = torch.nonzero(is_unrelated)[:, 0]
        if len(unrelated) > self.limit:
            order = torch.randperm(len(unrelated), device=unrelated.device)
            unrelated = unrelated[order[: self.limit]]
        kept = (rows >= 0).index_fill(0, unrelated, True)
        return Sample(objects, pairs[kept], targets[rows[kept]])

    def _matches(self, objects: Instances, truth: Instances) -> Tensor:
        """Return the (N,) true box of the same class that each box stands for, or -1."""
        boxes = objects.pred_boxes.tensor
        true_boxes = truth.gt_boxes.tensor
        if torch.equal(boxes, true_boxes) and torch.equal(objects.pred_classes, truth.gt_classes):
            return torch.arange(len(boxes), device=boxes.device)
        if not len(truth):
            return torch.full_like(objects.pred_classes, -1)
        same_class = objects.pred_classes[:, None] == truth.gt_classes
        iou, match = (iou_matrix(boxes, true_boxes, self.legacy) * same_class).max(dim=1)
        return match.masked_fill(iou < MATCH_IOU, -1)


def every_predicate_loss(output: PredictorOutput, samples: list[Sample]) -> dict[str, Tensor]:
    """Return a cross-entropy in which each true predicate counts in full, however many a pair has.

    A predicate's probability then grows with its chance of being among the true ones, which is
    what recall asks for. Sharing one count among them would rank such pairs too low.
    """
    targets = torch.cat([sample.targets for sample in samples])
    weighted = targets if output.predicate_weights is None else targets * output.predicate_weights
    total = -(weighted * output.logits.float().log_softmax(dim=1)).sum()
    related_pairs = (1 - targets[:, -1]).sum()
    return {"loss_pred_classifier": total / related_pairs.clamp(min=1)}
