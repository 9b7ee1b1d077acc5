"""OpenPairTransformer: a PairTransformer for any predicates, with or without the photo.

Shapes: N boxes, P pairs, K predicates.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from .....utils.errors import InputError
from ....chunks import in_chunks
from ....label_embeddings import NameEmbedding
from ...features import PairBatch
from ...layers import take
from ...losses import Loss
from ...predictor import RELATION_PREDICTOR_REGISTRY
from ..pair_transformer import PairTransformer
from .appearance import BoxAppearance
from .attributes import OpenAttributeHead
from .logits import Calibration, SplitLogits
from .training import (
    OpenLoss,
    OpenOutput,
    OpenSample,
    OpenSampler,
    attribute_targets,
    predicate_targets,
)

APPEARANCE_DIM = 128
APPEARANCE_DROPOUT = 0.2
_UNRELATED_LOGIT = -5.0  # where blind logits start, since most pairs are unrelated


class NameClassifier(nn.Module):
    """A linear classifier whose weights and bias for each label come from the label's name."""

    def __init__(self, dim: int, text_dim: int) -> None:
        super().__init__()
        self.of_name = nn.Linear(text_dim, dim + 1)

    def forward(self, names: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function from (n, dim) vectors to (n, K) logits, for (K, text_dim) names."""
        rows = self.of_name(F.normalize(names, dim=1))
        return lambda vectors: F.linear(vectors, rows[:, :-1], rows[:, -1])


class _PairAppearance(nn.Module):
    """Gives the correction to a pair's blind logits, from the features of its two boxes."""

    def __init__(self, appearance_dim: int, blind_dim: int, text_dim: int) -> None:
        super().__init__()
        self.normalize = BoxAppearance(appearance_dim)
        self.as_subject = nn.Linear(appearance_dim, APPEARANCE_DIM)
        self.as_object = nn.Linear(appearance_dim, APPEARANCE_DIM)
        self.of_blind = nn.Linear(blind_dim, APPEARANCE_DIM)
        self.classifier = NameClassifier(APPEARANCE_DIM, text_dim)

    def forward(
        self, pooled: Tensor, has_photo: Tensor, names: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the function from (n, 2) pairs and their blind vectors to (n, K) corrections."""
        features = self.normalize(pooled, has_photo)
        subject_term = self.as_subject(features)
        object_term = self.as_object(features)
        classify = self.classifier(names)

        def corrections(pairs: Tensor, blind: Tensor) -> Tensor:
            hidden = take(subject_term, pairs[:, 0]) + take(object_term, pairs[:, 1])
            hidden = F.relu(hidden + self.of_blind(blind.detach()))
            logits = classify(F.dropout(hidden, APPEARANCE_DROPOUT, self.training))
            return logits * take(has_photo, pairs[:, 0])[:, None]

        return corrections


@RELATION_PREDICTOR_REGISTRY.register()
class OpenPairTransformer(PairTransformer):
    """Scores each predicate by its name, with a sigmoid of its own, and gives attributes too.

    A first guess comes from the classes' names and the boxes. Where there is a photo, appearance
    corrects it. docs/open-pair-transformer.md describes the method.
    """

    works_without_pixels = True
    reads_predicate_names = True
    predicts_attributes = True
    optional_parts = ("appearance", "attribute_head")

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec | None = None,
        *,
        num_predicates: int,
        text_encoder: str,
        dim: int = 192,
        text_dim: int = 384,
        attribute_head: OpenAttributeHead | None = None,
        **kwargs: Any,
    ) -> None:
        """The arguments are PairTransformer's, and the head that gives attributes, if any."""
        if not text_encoder:
            raise InputError("OpenPairTransformer needs a PAIR_TRANSFORMER.TEXT_ENCODER")
        super().__init__(
            num_predicates=num_predicates,
            text_encoder=text_encoder,
            dim=dim,
            text_dim=text_dim,
            **kwargs,
        )
        self.predicate_names = NameEmbedding(num_predicates, text_dim, text_encoder, "predicates")
        self.appearance = None
        if input_shape is not None:
            self.appearance = _PairAppearance(_values_in(input_shape), dim, text_dim)
        self.attribute_head = attribute_head
        self.calibration = Calibration()

    def _build_classifier(self, dim: int, num_predicates: int, text_dim: int) -> nn.Module:
        return NameClassifier(dim, text_dim)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None) -> dict[str, Any]:
        if cfg.MODEL.ROI_RELATION_HEAD.USE_BIAS:
            raise InputError(f"{cls.__name__} has a sigmoid for each predicate, and no USE_BIAS")
        arguments = super().from_config(cfg, input_shape)
        if cfg.MODEL.ATTRIBUTE_ON:
            node = cfg.MODEL.ROI_ATTRIBUTE_HEAD
            arguments["attribute_head"] = OpenAttributeHead(
                node.NUM_ATTRIBUTES,
                arguments["text_dim"],
                appearance_dim=0 if input_shape is None else _values_in(input_shape),
                dim=node.FC_DIM,
                score_thresh=node.SCORE_THRESH_TEST,
                max_per_box=node.MAX_PER_BOX,
                min_described=node.MIN_DESCRIBED,
            )
        return arguments

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> OpenSampler:
        return OpenSampler.from_config(cfg)

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return OpenLoss(cfg.MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT)

    def forward(self, batch: PairBatch) -> OpenOutput:
        pooled = None
        has_photo = torch.zeros_like(batch.labels, dtype=torch.bool)
        if self.appearance is not None:
            pooled = batch.pooled_boxes.flatten(start_dim=1)
            has_photo = pooled.abs().sum(dim=1) > 0  # an image without a photo has maps of zeros
        pair_vectors = self._pair_encoder(batch, self._object_vectors(batch))
        parts = self._predicate_logits(batch, pair_vectors, pooled, has_photo)
        output = OpenOutput(
            F.pad(self.calibration(parts), (0, 1)),  # "no relation" has no logit of its own
            features=lambda kept: pair_vectors(batch.pairs[kept]),
            object_features=pooled,
            predicate_logits=parts,
        )
        if self.attribute_head is not None:
            class_names = self.of_class[0](batch.labels)  # type: ignore[index]
            output.attribute_logits = self.attribute_head(batch, class_names, has_photo)
            output.attributes = self.attribute_head.best(output.attribute_logits)
        return output

    def _predicate_logits(
        self,
        batch: PairBatch,
        pair_vectors: Callable[[Tensor], Tensor],
        pooled: Tensor | None,
        has_photo: Tensor,
    ) -> SplitLogits:
        names = self.predicate_names(slice(None))
        classify = self.classifier(names)
        correct = None if self.appearance is None else self.appearance(pooled, has_photo, names)

        def both_parts(pairs: Tensor) -> Tensor:
            vectors = pair_vectors(pairs)
            blind = classify(vectors) + _UNRELATED_LOGIT
            residual = torch.zeros_like(blind) if correct is None else correct(pairs, vectors)
            return torch.stack([blind, residual], dim=1)

        blind, residual = in_chunks(both_parts, batch.pairs).unbind(1)
        return SplitLogits(blind, residual, take(has_photo, batch.pairs[:, 0]))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Give each predicate its own probability. "No relation" gets 1 minus the highest."""
        probs = logits[:, :-1].float().sigmoid()
        return torch.cat([probs, 1 - probs.max(dim=1, keepdim=True).values], dim=1)

    def calibrate(self, images: Iterable[tuple[OpenOutput, OpenSample]]) -> None:
        """Fit the calibrations to each validation image's output and its sample's targets."""
        outputs, samples = map(list, zip(*images))
        logits = SplitLogits.cat([x.predicate_logits for x in outputs])
        self.calibration.fit(logits, predicate_targets(samples))
        if self.attribute_head is not None:
            logits = SplitLogits.cat([x.attribute_logits for x in outputs])
            targets = attribute_targets(samples, logits.blind.shape[1])
            self.attribute_head.calibration.fit(logits, targets)


def _values_in(shape: ShapeSpec) -> int:
    return shape.channels * shape.height * shape.width
