"""The interface of a relation loss, and the default loss."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .sampling import Sample

if TYPE_CHECKING:
    from .predictor import PredictorOutput


class Loss(Protocol):
    """A function, or any other callable, that computes the relation losses of a batch.

    To use your own, return it from your predictor's `build_loss`.
    """

    def __call__(self, output: "PredictorOutput", samples: list[Any], /) -> dict[str, Tensor]:
        """Return scalar losses by name. The trainer logs each of them and minimises their sum.

        Return the same names for every batch. A batch may have no pairs at all. Its losses must
        still be finite and depend on the logits, because distributed training needs that.

        Args:
            output: the predictor's output, with any frequency bias added. Its (P, K + 1) `logits`
                are the pairs of all `samples`, concatenated in order, with "no relation" last. Its
                `object_logits`, if any, are the samples' boxes in the same way. Both may be in
                reduced precision, so call `.float()` on them. To support LOSS_REWEIGHTING, weigh
                each target by its entry in `predicate_weights`, unless that is None.
            samples: the `Sample` that the predictor's `Sampler` returned for each image.
        """


def balanced_loss(output: "PredictorOutput", samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Return the cross-entropy of the predicates, with related and unrelated pairs balanced.

    This is the default `Loss`. To add a term to it, write
    `return {**balanced_loss(output, samples), "loss_mine": ...}` in your own.

    Args:
        output: the predictor's output for the pairs of all `samples`, in order.
        samples: one for each image. They need `object_targets` if `output` has `object_logits`.

    Returns:
        "loss_pred_classifier": a weighted mean over the batch, in which all unrelated pairs
            together weigh as much as all related pairs. It is 0 if no pair is related.
        "loss_obj_classifier": the mean cross-entropy of `output.object_logits`, if it has any.
    """
    targets = torch.cat([sample.targets for sample in samples])
    related = targets < output.logits.shape[1] - 1
    weights = torch.where(related, 1.0, related.sum() / ((~related).sum() + 1e-5))
    per_pair = F.cross_entropy(
        output.logits.float(), targets, output.predicate_weights, reduction="none"
    )
    losses = {"loss_pred_classifier": (weights * per_pair).sum() / weights.sum().clamp(min=1)}
    if output.object_logits is not None:
        classes = torch.cat([x.object_targets for x in samples if x.object_targets is not None])
        losses["loss_obj_classifier"] = mean_cross_entropy(output.object_logits, classes)
    return losses


def mean_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the mean cross-entropy of (n, classes) logits, or 0 if n is 0.

    That 0 is still part of the autograd graph, as distributed training needs. `weights` has
    one for each class.
    """
    return F.cross_entropy(logits.float(), targets, weights, reduction="sum") / max(len(targets), 1)
