"""The loss of predictors that bring none of their own."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .sampling import Sample

if TYPE_CHECKING:
    from .predictor import PredictorOutput

# From the predictor's output for a batch, and each image's Sample.
Loss = Callable[["PredictorOutput", list[Any]], dict[str, Tensor]]


def mean_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """0 on no rows, and still part of the graph, as distributed training needs."""
    return F.cross_entropy(logits.float(), targets, reduction="sum") / max(len(targets), 1)


def balanced_loss(output: "PredictorOutput", samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Cross-entropy in which all unrelated pairs together weigh as much as all related ones."""
    targets = torch.cat([sample.targets for sample in samples])
    related = targets < output.logits.shape[1] - 1
    weights = torch.where(related, 1.0, related.sum() / ((~related).sum() + 1e-5))
    each = F.cross_entropy(output.logits.float(), targets, reduction="none")
    losses = {"loss_pred_classifier": (weights * each).sum() / weights.sum().clamp(min=1)}
    if output.object_logits is not None:
        classes = [s.object_targets for s in samples if s.object_targets is not None]
        losses["loss_obj_classifier"] = mean_cross_entropy(output.object_logits, torch.cat(classes))
    return losses
