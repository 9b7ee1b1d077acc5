"""Logits in two parts: what names and boxes suggest, and what the photo adds to that.

Shapes: n pairs or boxes, K predicates or attributes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

UNLABELLED = -1.0  # a target that is neither true nor false
# Calibration is fitted on probabilities above this. The many below it are never shown.
_LOWEST_CALIBRATED = 0.02


@dataclass
class SplitLogits:
    """An independent logit for each label, as a blind guess and a correction from the photo.

    Attributes:
        blind: (n, K), from names and boxes alone.
        residual: (n, K), what appearance adds. It is 0 where there is no photo.
        has_photo: (n,) bool.
    """

    blind: Tensor
    residual: Tensor
    has_photo: Tensor

    @classmethod
    def cat(cls, parts: list["SplitLogits"]) -> "SplitLogits":
        """Join the rows of several."""
        return cls(
            torch.cat([x.blind for x in parts]),
            torch.cat([x.residual for x in parts]),
            torch.cat([x.has_photo for x in parts]),
        )

    def loss(self, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the summed binary cross-entropy with (n, K) targets of 1, 0 or UNLABELLED.

        The blind part learns from every row as if there were no photos. So it works alone, and the
        few graphs that have photos cannot undo what the many others taught.

        Args:
            weights: (K,) the weight of each label where it is true.
        """
        is_labelled = targets != UNLABELLED
        blind = self.blind.float()
        with_photo = blind.detach() + self.residual
        blind_loss = _cross_entropy(blind, targets, is_labelled, weights)
        is_seen = is_labelled & self.has_photo[:, None]
        photo_loss = _cross_entropy(with_photo, targets, is_seen, weights)
        return blind_loss + photo_loss


def _cross_entropy(
    logits: Tensor, targets: Tensor, counted: Tensor, weights: Tensor | None
) -> Tensor:
    return F.binary_cross_entropy_with_logits(
        logits, targets, counted.float(), reduction="sum", pos_weight=weights
    )


class Calibration(nn.Module):
    """Platt scaling: the final logit is a * blind + b * residual + c.

    Rows with a photo and rows without have their own a, b and c. Until `fit`, the parts are summed.
    """

    coefficients: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.tensor([[1.0, 1.0, 0.0]] * 2))

    def forward(self, logits: SplitLogits) -> Tensor:
        """Return the (n, K) calibrated logits."""
        a, b, c = self.coefficients[logits.has_photo.long()].split(1, dim=1)
        return a * logits.blind + b * logits.residual + c

    def fit(self, logits: SplitLogits, targets: Tensor) -> None:
        """Fit the coefficients to (n, K) `targets` of data that the model was not trained on."""
        is_labelled = targets != UNLABELLED
        cases = [
            (torch.zeros_like(logits.residual), is_labelled),
            (logits.residual, is_labelled & logits.has_photo[:, None]),
        ]
        for coefficients, (residual, counted) in zip(self.coefficients, cases):
            counted = counted & ((logits.blind + residual).sigmoid() > _LOWEST_CALIBRATED)
            inputs = torch.stack([logits.blind, residual, torch.ones_like(residual)], dim=2)
            if counted.any():
                coefficients.copy_(_logistic_regression(inputs[counted], targets[counted]))


@torch.enable_grad()
def _logistic_regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the (3,) weights that fit (m,) targets from (m, 3) inputs.

    A weak prior holds them near 1, 1 and 0, so that a handful of labels cannot make them extreme.
    """
    inputs, targets = inputs.double(), targets.double()
    uncalibrated = inputs.new_tensor([1.0, 1.0, 0.0])
    weights = uncalibrated.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.binary_cross_entropy_with_logits(inputs @ weights, targets, reduction="sum")
        total = total + 10 * (weights - uncalibrated).square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    return weights.detach()
