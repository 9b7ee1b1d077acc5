"""RelDN's three samples of pairs, and its classification and contrastive losses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor

from ....structures import Relations, distinct_pairs
from ....utils.errors import InputError
from ...boxes import iou_matrix
from ...detections import followed_by_truth
from ..losses import mean_cross_entropy
from ..pairs import PairProposer
from ..predictor import PredictorOutput
from ..sampling import MATCH_IOU, Sample

EXACT_IOU = 1 - 1e-4
_CONTRASTIVE_LOSSES = ("loss_contrastive", "loss_so_contrastive", "loss_p_contrastive")


@dataclass(kw_only=True)
class ContrastiveSample(Sample):
    """Three draws, as rows of `pairs`, so that a pair in several of them runs only once.

    Attributes:
        classified: the rows of the classification loss.
        sides: the rows of the contrastive losses around subjects, and around objects.
        matched_classes: (P, 2) the class of the true subject that a pair's subject lies on, and
            likewise for its object; C where there is none.
    """

    classified: Tensor
    sides: tuple[Tensor, Tensor]
    matched_classes: Tensor


def _draw(limit: int, *preferences: Tensor) -> Tensor:
    """Up to `limit` random rows, taken from each mask only when those before it run out."""
    rows = [torch.nonzero(mask)[:, 0] for mask in preferences]
    shuffled = [x[torch.randperm(len(x), device=x.device)] for x in rows]
    return torch.cat(shuffled)[: max(limit, 0)]


@dataclass
class ContrastiveSampler:
    """Draws from the detections' pairs, and from the pairs that they form with true boxes."""

    num_classes: int
    num_predicates: int
    batch_size: int = 2048
    positive_fraction: float = 0.25
    side_size: int = 128
    legacy: bool = False

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> ContrastiveSample:
        triplets = relations.triplets
        nodes, pairs = self._candidates(objects, truth, triplets, proposer)
        iou, targets, end_ious, matched_classes = self._match(nodes, pairs, truth, triplets)

        positive, exact = iou >= MATCH_IOU, iou > EXACT_IOU
        quota = max(int(self.batch_size * self.positive_fraction), int(exact.sum()))
        positives = _draw(quota, exact, positive & ~exact)
        draws = [torch.cat([positives, _draw(self.batch_size - len(positives), ~positive)])]
        found = end_ious >= MATCH_IOU
        both = found.all(dim=1)
        for side in (0, 1):
            negatives = _draw(self.side_size, ~positive & both, found[:, side] & ~both)
            draws.append(torch.cat([_draw(self.side_size, positive), negatives]))

        drawn = torch.cat(draws)
        first, rows = distinct_pairs(pairs[drawn])
        classified, subject_side, object_side = rows.split([len(x) for x in draws])
        kept = drawn[first]
        used, local_pairs = pairs[kept].unique(return_inverse=True)  # other boxes are not pooled
        return ContrastiveSample(
            nodes[used],
            local_pairs,
            targets[kept],
            classified=classified,
            sides=(subject_side, object_side),
            matched_classes=matched_classes[kept],
        )

    def _candidates(
        self, objects: Instances, truth: Instances, triplets: Tensor, proposer: PairProposer
    ) -> tuple[Instances, Tensor]:
        """The detections followed by the true boxes, and (n, 2) pairs among them."""
        nodes = followed_by_truth(objects, truth, self.num_classes)
        if not len(nodes):
            return nodes, triplets[:, :2]
        # Equal boxes are one node, the first. A pair that is listed twice through them stays so.
        boxes = nodes.pred_boxes.tensor
        node_of = (boxes[:, None] == boxes).all(dim=2).byte().argmax(dim=1)
        detections = node_of[: len(objects)]
        true_subjects, true_objects = (node_of[len(objects) + x].unique() for x in triplets.T[:2])
        return nodes, torch.cat(
            [
                node_of[proposer(objects)],
                torch.cartesian_prod(true_subjects, detections),
                torch.cartesian_prod(detections, true_objects),
                torch.cartesian_prod(true_subjects, true_objects),
            ]
        )

    def _match(
        self, nodes: Instances, pairs: Tensor, truth: Instances, triplets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For n pairs: the best triplet's lesser IoU and the target, each (n,); then each end's
        best IoU with that end of any triplet and the class found there, each (n, 2)."""
        unrelated = torch.full_like(pairs[:, 0], self.num_predicates)
        if not len(triplets):
            zeros = torch.zeros_like(pairs, dtype=torch.float32)
            return zeros[:, 0], unrelated, zeros, torch.full_like(pairs, self.num_classes)
        ious = iou_matrix(nodes.pred_boxes.tensor, truth.gt_boxes.tensor, self.legacy)
        # (n, 2, triplets)
        overlaps = torch.stack([ious[:, triplets[:, e]][pairs[:, e]] for e in (0, 1)], dim=1)
        iou, best = overlaps.amin(dim=1).max(dim=1)
        targets = torch.where(iou >= MATCH_IOU, triplets[best, 2], unrelated)
        end_ious, end_best = overlaps.max(dim=2)
        classes = truth.gt_classes[triplets[:, :2].gather(0, end_best)]
        return iou, targets, end_ious, classes.masked_fill(end_ious < MATCH_IOU, self.num_classes)


@dataclass
class ContrastiveLoss:
    """Each loss is a mean over images, as in the paper's training with one image per device."""

    margin: float = 0.2
    weights: Sequence[float] = (1.0, 0.5, 0.1)

    def __post_init__(self) -> None:
        if len(self.weights) != len(_CONTRASTIVE_LOSSES):
            raise InputError("MODEL.ROI_RELATION_HEAD.RELDN.LOSS_WEIGHTS needs three numbers")

    def __call__(
        self, output: PredictorOutput, samples: list[ContrastiveSample]
    ) -> dict[str, Tensor]:
        logits = output.logits.float().split([len(sample.pairs) for sample in samples])
        images = [self._image_losses(*image) for image in zip(logits, samples)]
        return {key: torch.stack([losses[key] for losses in images]).mean() for key in images[0]}

    def _image_losses(self, logits: Tensor, sample: ContrastiveSample) -> dict[str, Tensor]:
        rows = sample.classified
        losses = {"loss_pred_classifier": mean_cross_entropy(logits[rows], sample.targets[rows])}
        affinity = 1 - F.softmax(logits, dim=1)[:, -1]
        positive = sample.targets < logits.shape[1] - 1
        predicates = torch.where(positive, sample.targets, logits[:, :-1].argmax(dim=1))
        for side, suffix in enumerate(("sbj", "obj")):
            rows = sample.sides[side]
            nodes = sample.pairs[rows, side]
            # Within a node's pairs: one group; one per partner's class; one per predicate.
            splits = (nodes * 0, sample.matched_classes[rows, 1 - side], predicates[rows])
            for name, weight, split in zip(_CONTRASTIVE_LOSSES, self.weights, splits):
                groups = nodes + len(sample.objects) * split
                hinge = self._hinge(affinity[rows], positive[rows], groups)
                losses[f"{name}_{suffix}"] = weight * hinge
        return losses

    def _hinge(self, affinity: Tensor, positive: Tensor, keys: Tensor) -> Tensor:
        """In each group, the worst positive should beat the best negative by the margin."""
        distinct, groups = keys.unique(return_inverse=True)
        far = affinity.new_full((len(distinct),), 2.0)  # beyond any probability
        worst = far.scatter_reduce(0, groups, affinity.masked_fill(~positive, 2.0), "amin")
        best = (-far).scatter_reduce(0, groups, affinity.masked_fill(positive, -2.0), "amax")
        complete = (worst < 2) & (best > -2)
        # The + 1 is a dummy term of 0 that the paper's code averages in.
        return (F.relu(self.margin - worst + best) * complete).sum() / (complete.sum() + 1)
