"""An attribute head for any detector's boxes, whose classes it knows by their names.

Shapes: N boxes, A attributes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...features import PairBatch
from ...geometry import BOX_VALUES, box_geometry, unit_boxes
from .appearance import COLOR_BINS, BoxAppearance, color_histograms
from .logits import Calibration, SplitLogits

TEXT_DROPOUT = 0.2
DROPOUT = 0.3
COLOR_SCALE = 5


@dataclass
class AttributeLogits(SplitLogits):
    """(N, A) logits, and the (N,) logit that people would give a box any attribute at all."""

    described: Tensor


class OpenAttributeHead(nn.Module):
    """Guesses a box's attributes from its class and shape, and corrects that from its pixels.

    Args:
        text_dim: The width of a class name's embedding.
        appearance_dim: The width of a box's pooled features. With 0, no pixels are read.
        dim: The width of the hidden layers.
        score_thresh, max_per_box: A box keeps its best attributes above this probability.
        min_described: A box gets no attributes unless people would describe it with this
            probability. Only described boxes train the head, and where those are a few remarkable
            ones, its scores do not hold for the rest: a person who is described is often walking.
    """

    def __init__(
        self,
        num_attributes: int,
        text_dim: int,
        appearance_dim: int,
        dim: int = 256,
        score_thresh: float = 0.0,
        max_per_box: int = 16,
        min_described: float = 0.0,
    ) -> None:
        super().__init__()
        self.of_class = nn.Sequential(nn.Dropout(TEXT_DROPOUT), nn.Linear(text_dim, dim))
        self.of_box = nn.Linear(BOX_VALUES, dim)
        output = nn.Linear(dim, num_attributes)
        nn.init.constant_(output.bias, -4)  # most attributes are false
        self.classifier = nn.Sequential(nn.ReLU(), nn.Dropout(DROPOUT), output)
        self.appearance = None
        if appearance_dim:
            self.appearance = _AttributeAppearance(num_attributes, appearance_dim, dim)
        self.calibration = Calibration()
        self.described_weight = nn.Parameter(torch.zeros(dim))
        self.min_described = min_described
        self.score_thresh = score_thresh
        self.max_per_box = min(max_per_box, num_attributes)

    def forward(self, batch: PairBatch, class_names: Tensor, has_photo: Tensor) -> AttributeLogits:
        """Return (N, A) logits, given (N, text_dim) name embeddings and an (N,) photo mask."""
        boxes = unit_boxes(batch.boxes, batch.image_sizes)
        hidden = self.of_class(class_names) + self.of_box(box_geometry(boxes, batch.image_sizes))
        blind = self.classifier(hidden)
        described = hidden.detach().relu() @ self.described_weight
        if self.appearance is None:
            return AttributeLogits(blind, torch.zeros_like(blind), has_photo, described)
        residual = self.appearance(batch, boxes, hidden.detach(), has_photo)
        return AttributeLogits(blind, residual * has_photo[:, None], has_photo, described)

    def best(self, logits: AttributeLogits) -> tuple[Tensor, Tensor]:
        """Return each box's (N, max_per_box) attribute ids and probabilities, best first.

        Ids are padded with -1, and probabilities with 0.
        """
        scores, ids = self.calibration(logits).float().sigmoid().topk(self.max_per_box, dim=1)
        is_rarely_described = logits.described.float().sigmoid() < self.min_described
        is_dropped = (scores <= self.score_thresh) | is_rarely_described[:, None]
        return ids.masked_fill(is_dropped, -1), scores.masked_fill(is_dropped, 0)


class _AttributeAppearance(nn.Module):
    """Gives the correction to the blind logits, from a box's features and its colours."""

    def __init__(self, num_attributes: int, appearance_dim: int, dim: int) -> None:
        super().__init__()
        self.normalize = BoxAppearance(appearance_dim)
        self.of_features = nn.Linear(appearance_dim, dim)
        self.of_colors = nn.Linear(COLOR_BINS, dim)
        self.of_blind = nn.Sequential(nn.ReLU(), nn.Linear(dim, dim))
        self.classifier = nn.Sequential(
            nn.ReLU(), nn.Dropout(DROPOUT), nn.Linear(dim, num_attributes)
        )

    def forward(self, batch: PairBatch, boxes: Tensor, blind: Tensor, has_photo: Tensor) -> Tensor:
        features = self.normalize(batch.pooled_boxes.flatten(start_dim=1), has_photo)
        hidden = self.of_features(features) + self.of_blind(blind)
        if batch.pixels is not None:
            colors = color_histograms(batch.pixels, boxes, batch.image_index)
            hidden = hidden + self.of_colors(COLOR_SCALE * colors)
        return self.classifier(hidden)
