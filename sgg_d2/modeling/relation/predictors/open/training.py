"""OpenPairTransformer's targets and losses, for datasets that each label only some things.

Shapes: N boxes, P pairs, K predicates, A attributes.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor

from .....structures import Relations
from ...pairs import PairProposer
from ...predictor import PredictorOutput
from ...sampling import Sample
from ..pair_transformer_training import EveryPredicateSampler
from .attributes import AttributeLogits
from .logits import UNLABELLED, SplitLogits


@dataclass(kw_only=True)
class OpenOutput(PredictorOutput):
    """An output that also has the two parts of its (P, K) and (N, A) logits."""

    predicate_logits: SplitLogits
    attribute_logits: AttributeLogits | None = None


@dataclass(kw_only=True)
class OpenSample(Sample):
    """A sample whose `targets` are (P, K) of 1, 0 or UNLABELLED.

    Attributes:
        attributes: (N, any) each box's true attribute ids, padded with -1.
    """

    attributes: Tensor


class OpenSampler(EveryPredicateSampler):
    """Marks the predicates that an image's dataset never uses as unlabelled, and not as false."""

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> OpenSample:
        sample = super().__call__(objects, truth, relations, proposer)
        targets = sample.targets[:, :-1]
        if relations.labelled_predicates is not None:
            targets = targets.masked_fill(~relations.labelled_predicates, UNLABELLED)
        attributes = objects.pred_classes.new_zeros(len(objects), 0)
        if truth.has("gt_attributes"):
            # The added row is for the boxes that match no true one.
            padded = F.pad(truth.gt_attributes, (0, 0, 0, 1), value=-1)
            attributes = padded[self._matches(objects, truth)]
        return OpenSample(objects, sample.pairs, targets, attributes=attributes)


def predicate_targets(samples: list[OpenSample]) -> Tensor:
    """Return the (P, K) targets of all the samples' pairs."""
    return torch.cat([sample.targets for sample in samples])


def attribute_targets(samples: list[OpenSample], num_attributes: int) -> Tensor:
    """Return (N, A) targets. A box that has no attribute at all was simply not described."""
    ids = torch.arange(num_attributes, device=samples[0].attributes.device)
    is_true = torch.cat([(x.attributes[:, :, None] == ids).any(dim=1) for x in samples])
    return is_true.float().masked_fill(~is_true.any(dim=1, keepdim=True), UNLABELLED)


def _described_loss(logits: Tensor, samples: list[OpenSample]) -> Tensor:
    """Return the summed loss of (N,) logits of being described. Images without any do not count."""
    described = [(x.attributes >= 0).any(dim=1) for x in samples]
    counted = torch.cat([x.any().expand_as(x) for x in described]).float()
    targets = torch.cat(described).float()
    return F.binary_cross_entropy_with_logits(logits.float(), targets, counted, reduction="sum")


@dataclass
class OpenLoss:
    """Binary cross-entropy for each predicate and each attribute, per image."""

    attribute_weight: float = 0.5

    def __call__(self, output: Any, samples: list[OpenSample]) -> dict[str, Tensor]:
        # Dividing by a count of labels would give those of sparse batches more weight.
        images = len(samples)
        weights = None if output.predicate_weights is None else output.predicate_weights[:-1]
        predicates = output.predicate_logits.loss(predicate_targets(samples), weights)
        losses = {"loss_pred_classifier": predicates / images}
        if (logits := output.attribute_logits) is not None:
            attributes = logits.loss(attribute_targets(samples, logits.blind.shape[1]))
            losses["loss_attribute"] = self.attribute_weight * attributes / images
            losses["loss_described"] = _described_loss(logits.described, samples) / images
        return losses
