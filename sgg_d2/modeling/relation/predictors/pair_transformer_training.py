"""PairTransformer's training pairs and its loss."""

from dataclasses import dataclass

import torch
from detectron2.structures import Instances
from torch import Tensor

from ....structures import Relations
from ....utils.errors import check_choice
from ...boxes import iou_matrix
from ..pairs import PairProposer
from ..predictor import PredictorOutput
from ..sampling import MATCH_IOU, Sample


@dataclass
class EveryPredicateSampler:
    """All related pairs, and up to `limit` others. `targets` is (P, K + 1), with 1 for each truth.

    With `unrelated` "subjects", a pair counts as unrelated only if its subject has a relation:
    many datasets label only some of an image's subjects.
    """

    num_predicates: int
    limit: int = 512
    unrelated: str = "all"
    legacy: bool = False

    def __post_init__(self) -> None:
        key = "MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.UNRELATED"
        check_choice(key, self.unrelated, ("all", "subjects"))

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> Sample:
        pairs, (subjects, targets, predicates) = proposer(objects), relations.triplets.T
        # The last row and column are for pairs and boxes that match nothing.
        table = objects.scores.new_zeros(len(relations.pairs) + 1, self.num_predicates + 1)
        table[relations.triplet_pairs, predicates] = table[-1, -1] = 1
        row_of = pairs.new_full((len(truth) + 1,) * 2, -1)
        row_of[subjects, targets] = relations.triplet_pairs
        s, o = self._matches(objects, truth)[pairs].T
        rows = row_of[s, o]

        others = rows < 0
        if self.unrelated == "subjects":
            others &= torch.isin(s, subjects)
        others = torch.nonzero(others)[:, 0]
        if len(others) > self.limit:
            others = others[torch.randperm(len(others), device=others.device)[: self.limit]]
        kept = (rows >= 0).index_fill(0, others, True)
        return Sample(objects, pairs[kept], table[rows[kept]])

    def _matches(self, objects: Instances, truth: Instances) -> Tensor:
        """(N,): the true box of the same class that each box stands for, or -1."""
        boxes, true_boxes = objects.pred_boxes.tensor, truth.gt_boxes.tensor
        if torch.equal(boxes, true_boxes) and torch.equal(objects.pred_classes, truth.gt_classes):
            return torch.arange(len(boxes), device=boxes.device)
        if not len(truth):
            return torch.full_like(objects.pred_classes, -1)
        same_class = objects.pred_classes[:, None] == truth.gt_classes
        iou, match = (iou_matrix(boxes, true_boxes, self.legacy) * same_class).max(dim=1)
        return match.masked_fill(iou < MATCH_IOU, -1)


def every_predicate_loss(output: PredictorOutput, samples: list[Sample]) -> dict[str, Tensor]:
    """Cross-entropy in which each true predicate counts in full, however many its pair has.

    A predicate's probability then grows with its chance of being among the true ones, which is
    what recall asks for. Sharing one count among them would rank such pairs too low.
    """
    targets = torch.cat([sample.targets for sample in samples])
    total = -(targets * output.logits.float().log_softmax(dim=1)).sum()
    return {"loss_pred_classifier": total / (1 - targets[:, -1]).sum().clamp(min=1)}
