"""Graph R-CNN's relation proposal network, and how it is trained."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor

from ....structures import Relations, best_first
from ...boxes import image_extent, sizes
from ..layers import mlp
from ..losses import balanced_loss
from ..pairs import PairProposer
from ..predictor import PredictorOutput
from ..sampling import BalancedSampler, Sample

DIM = 64


def _best(logits: Tensor, count: int) -> Tensor:
    # By probability, as in the paper's code: large logits tie there, and keep their order.
    return best_first(logits.sigmoid())[1][:count]


class RelationProposalNetwork(PairProposer):
    """Keeps the `limit` pairs whose classes and places make a relation most likely."""

    def __init__(self, num_classes: int, limit: int, overlap_filter: bool, legacy: bool) -> None:
        super().__init__(overlap_filter, legacy)
        self.limit = limit
        self.subject_class, self.object_class = (mlp(num_classes + 1, DIM) for _ in range(2))
        self.subject_place, self.object_place = (mlp(6, DIM) for _ in range(2))

    def relatedness(self, objects: Instances) -> Tensor:
        """(N, N) logits, by subject and object."""
        boxes, probs = objects.pred_boxes.tensor, objects.pred_class_probs
        image, sides = image_extent(objects), boxes[:, 2:] - boxes[:, :2]
        slope = sides[:, 1] / sizes(boxes, self.legacy)[:, 0]
        shape = torch.stack([(sides / image).prod(dim=1), slope], dim=1)
        places = torch.cat([boxes / image.repeat(2), shape], dim=1)
        by_class = self.subject_class(probs) @ self.object_class(probs).T
        return (by_class + self.subject_place(places) @ self.object_place(places).T).float()

    def forward(self, objects: Instances) -> Tensor:
        """(P, 2), most likely first."""
        pairs = super().forward(objects)
        return pairs[_best(self.relatedness(objects)[pairs.unbind(1)], self.limit)]


@dataclass(kw_only=True)
class RelPNSample(Sample):
    """With the proposal network's (N, N) logits, and which of those pairs are related."""

    relatedness: Tensor
    related: Tensor


class RelPNSampler(BalancedSampler):
    """Takes the network's own best pairs, unfiltered and unbalanced. A box may pair with itself."""

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: Any
    ) -> RelPNSample:
        targets, object_targets = self.match(objects, truth, relations)
        relatedness = proposer.relatedness(objects)
        best = _best(relatedness.detach().flatten(), self.batch_size)
        count = max(len(objects), 1)
        sample = RelPNSample(
            objects,
            torch.column_stack([best // count, best % count]),
            targets.flatten()[best],
            object_targets,
            relatedness=relatedness,
            related=targets < self.num_predicates,
        )
        return self.with_true_boxes(sample, truth)


def relpn_loss(output: PredictorOutput, samples: list[RelPNSample]) -> dict[str, Tensor]:
    """The usual two losses, and the proposal network's: a mean per image, summed over images."""
    each = [
        F.binary_cross_entropy_with_logits(s.relatedness, s.related.float(), reduction="sum")
        / max(s.related.numel(), 1)
        for s in samples
    ]
    return {**balanced_loss(output, samples), "loss_relpn": torch.stack(each).sum()}
