"""The training pairs and the classification losses of Transformer, VCTree and PE-Net."""

from dataclasses import dataclass

import torch
from detectron2.modeling.sampling import subsample_labels
from detectron2.structures import Instances
from torch import Tensor

from .....structures import Relations, first_occurrences
from ....boxes import iou_matrix
from ...losses import mean_cross_entropy
from ...pairs import PairProposer
from ...predictor import PredictorOutput
from ...sampling import MATCH_IOU, BalancedSampler, Sample

_MOST_PER_TRIPLET = 4  # pairs of detections


@dataclass(kw_only=True)
class TangSample(Sample):
    """A sample with `related`: (N, N) whether two boxes match the ends of a triplet, either way."""

    related: Tensor


class TangSampler(BalancedSampler):
    """Draws related and unrelated pairs among the boxes that match a true one.

    A true pair with several predicates gets one of them at random.
    """

    def __call__(
        self,
        objects: Instances,
        gt_instances: Instances,
        gt_relations: Relations,
        proposer: PairProposer,
    ) -> TangSample:
        object_targets, match_ious = self._match_boxes(objects, gt_instances)
        triplets = gt_relations.triplets
        shuffled = torch.randperm(len(triplets), device=triplets.device)
        triplets = triplets[shuffled[first_occurrences(gt_relations.triplet_pairs[shuffled])[0]]]
        # (triplets, N, N) how well two boxes match a triplet's subject and object; or 0.
        weights = match_ious[triplets[:, 0], :, None] * match_ious[triplets[:, 1], None]
        related = (weights > 0).any(dim=0)
        weights.diagonal(dim1=1, dim2=2).zero_()
        positives, predicates = _draw_positives(weights, triplets[:, 2])

        candidates = proposer(objects)
        is_matched = (object_targets[candidates] < self.num_classes).all(dim=1)
        negatives = candidates[is_matched & ~related[candidates.unbind(1)]]
        pairs = torch.cat([positives, negatives])
        targets = torch.cat([predicates, torch.full_like(negatives[:, 0], self.num_predicates)])
        limits = self.batch_size, self.positive_fraction
        rows = torch.cat(subsample_labels(targets, *limits, bg_label=self.num_predicates))
        return TangSample(
            objects, pairs[rows], targets[rows], object_targets, related=related | related.T
        )

    def _match_boxes(self, objects: Instances, truth: Instances) -> tuple[Tensor, Tensor]:
        """Return each box's (N,) true class, and its (true boxes, N) IoU where it matches, or 0."""
        boxes, true_boxes = objects.pred_boxes.tensor, truth.gt_boxes.tensor
        if torch.equal(boxes, true_boxes):
            return truth.gt_classes, torch.eye(len(boxes), device=boxes.device)
        classes = torch.full_like(objects.pred_classes, self.num_classes)
        if len(truth):
            # A detection's class is decided by its proposal, and not by its regressed box.
            proposals = objects.get_fields().get("feature_boxes", boxes)
            best_ious, matches = iou_matrix(proposals, true_boxes, self.legacy).max(dim=1)
            classes = torch.where(best_ious >= MATCH_IOU, truth.gt_classes[matches], classes)
        ious = iou_matrix(true_boxes, boxes, self.legacy)
        return classes, ious * ((ious > MATCH_IOU) & (truth.gt_classes[:, None] == classes))


def _draw_positives(weights: Tensor, predicates: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a few pairs for each triplet, by their (triplets, N, N) weights.

    Returns:
        The (n, 2) pairs and their (n,) predicates.
    """
    num_boxes = weights.shape[1]
    # The largest of these keys are a weighted draw without replacement.
    keys = (weights / torch.rand_like(weights).log().neg()).flatten(start_dim=1)
    keys, places = keys.topk(min(_MOST_PER_TRIPLET, num_boxes**2), dim=1)
    triplet_rows, columns = torch.nonzero(keys > 0).T
    places = places[triplet_rows, columns]
    pairs = torch.column_stack([places // max(num_boxes, 1), places % max(num_boxes, 1)])
    return pairs, predicates[triplet_rows]


def tang_loss(output: PredictorOutput, samples: list[TangSample]) -> dict[str, Tensor]:
    """Return the mean cross-entropy of the pairs and, if the head labels them, of the objects."""
    targets = torch.cat([sample.targets for sample in samples])
    of_pairs = mean_cross_entropy(output.logits, targets, output.predicate_weights)
    losses = {"loss_pred_classifier": of_pairs}
    if output.object_logits is not None:
        classes = torch.cat([x.object_targets for x in samples if x.object_targets is not None])
        losses["loss_obj_classifier"] = mean_cross_entropy(output.object_logits, classes)
    return losses
