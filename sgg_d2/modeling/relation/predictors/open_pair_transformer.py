"""OpenPairTransformer: a PairTransformer for any predicates, with or without the image.

Its targets and losses suit datasets that each label only some things.
Shapes: N boxes, P pairs, K predicates, A attributes.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from ....structures import Relations
from ....utils.errors import InputError
from ...batching import in_chunks
from ...label_embeddings import NameEmbedding
from ..features import PairBatch
from ..layers import take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from ..sampling import Loss, PairProposer, Sample
from .open_layers import (
    UNLABELLED,
    AttributeLogits,
    BoxAppearance,
    Calibration,
    OpenAttributeHead,
    SplitLogits,
)
from .pair_transformer import EveryPredicateSampler, PairTransformer

_NO_OTHER = -2  # among a box's attribute ids: every attribute that is not listed is false


@dataclass(kw_only=True)
class OpenOutput(PredictorOutput):
    """An output that also has the two parts of its (P, K) and (N, A) logits."""

    predicate_logits: SplitLogits
    attribute_logits: AttributeLogits | None = None


@dataclass(kw_only=True)
class OpenSample(Sample):
    """A sample whose `targets` are (P, K) of 1, 0 or UNLABELLED.

    Attributes:
        attributes: (N, any) each box's true attribute ids, padded with -1. _NO_OTHER among them
            says that a box was described, even if it has none.
    """

    attributes: Tensor


@dataclass
class OpenSampler(EveryPredicateSampler):
    """Marks the predicates that an image's dataset never uses as unlabelled, and not as false.

    Attributes:
        keeps_rivals: Add, as unlabelled, the other pairs that have the object of a related pair.
        complete_attributes: Every true box was described, as with tick boxes in a labelling tool.
    """

    keeps_rivals: bool = False
    complete_attributes: bool = False

    def __call__(
        self, objects: Instances, truth: Instances, relations: Relations, proposer: PairProposer
    ) -> OpenSample:
        sample = super().__call__(objects, truth, relations, proposer)
        targets = sample.targets[:, :-1]
        if relations.labelled_predicates is not None:
            targets = targets.masked_fill(~relations.labelled_predicates, UNLABELLED)
        attributes = objects.pred_classes.new_zeros(len(objects), 0)
        if truth.has("gt_attributes"):
            ids = F.pad(truth.gt_attributes, (0, int(self.complete_attributes)), value=_NO_OTHER)
            # The added row is for the boxes that match no true one.
            padded = F.pad(ids, (0, 0, 0, 1), value=-1)
            attributes = padded[self._matches(objects, truth)]
        pairs = sample.pairs
        if self.keeps_rivals:
            is_rival = pairs.new_zeros(len(objects), len(objects), dtype=torch.bool)
            is_rival[:, pairs[sample.targets[:, -1] == 0, 1]] = True
            is_rival[pairs.unbind(1)] = False
            rivals = torch.nonzero(is_rival.fill_diagonal_(False))
            pairs = torch.cat([pairs, rivals])
            targets = F.pad(targets, (0, 0, 0, len(rivals)), value=UNLABELLED)
        return OpenSample(objects, pairs, targets, attributes=attributes)


def predicate_targets(samples: list[OpenSample]) -> Tensor:
    """Return the (P, K) targets of all the samples' pairs."""
    return torch.cat([sample.targets for sample in samples])


def attribute_targets(samples: list[OpenSample], num_attributes: int) -> Tensor:
    """Return (N, A) targets. Those of a box that was not described are UNLABELLED."""
    ids = torch.arange(num_attributes, device=samples[0].attributes.device)
    is_true = torch.cat([(x.attributes[:, :, None] == ids).any(dim=1) for x in samples])
    is_complete = torch.cat([(x.attributes == _NO_OTHER).any(dim=1) for x in samples])
    return is_true.float().masked_fill(~(is_true.any(dim=1) | is_complete)[:, None], UNLABELLED)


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
            attributes = logits.loss(attribute_targets(samples, logits.prior_logits.shape[1]))
            losses["loss_attribute"] = self.attribute_weight * attributes / images
            losses["loss_described"] = _described_loss(logits.described, samples) / images
        return losses


APPEARANCE_DIM = 128
APPEARANCE_DROPOUT = 0.2
_SAMPLED_PAIRS = 512
_UNRELATED_LOGIT = -5.0  # where prior logits start, since most pairs are unrelated


class NameClassifier(nn.Module):
    """A linear classifier whose weights and bias for each label come from the label's name."""

    def __init__(self, dim: int, text_dim: int) -> None:
        super().__init__()
        self.of_name = nn.Linear(text_dim, dim + 1)

    def forward(self, names: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function from (n, dim) vectors to (n, K) logits, for (K, text_dim) names."""
        rows = self.of_name(F.normalize(names, dim=1))
        return lambda vectors: F.linear(vectors, rows[:, :-1], rows[:, -1])


class _PairCompetition(nn.Module):
    """Lowers a pair's logit where another pair explains its subject, or its object, better.

    How much depends on the predicate's name, and is learned: a jacket has one wearer, and a table
    has many things on it.
    """

    def __init__(self, text_dim: int) -> None:
        super().__init__()
        self.strength = nn.Linear(text_dim, 2)

    def forward(self, logits: Tensor, batch: PairBatch, names: Tensor) -> Tensor:
        """Return new (P, K) logits of the batch's pairs, for (K, text_dim) names."""
        strengths = F.softplus(self.strength(F.normalize(names, dim=1)) - 1)
        odds = logits.float().clamp(max=20).exp()
        for side in (0, 1):
            boxes = batch.pairs[:, side]
            totals = odds.new_zeros(batch.labels.shape[0], odds.shape[1])
            totals = totals.scatter_add(0, boxes[:, None].expand_as(odds), odds)
            # This is about 0 for a pair that has no likely rival.
            logits = logits + strengths[:, side] * (odds.log1p() - take(totals, boxes).log1p())
        return logits


class _PhraseOffsets(nn.Module):
    """Raises the logits of new phrases to the range of the trained predicates.

    A phrase that training saw seldom or never gets low logits everywhere, though it orders pairs
    well. So its best logit on a stored sample of related pairs is raised to a typical predicate's.
    """

    pairs: Tensor
    level: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("pairs", torch.zeros(_SAMPLED_PAIRS, dim))
        self.register_buffer("level", torch.tensor(-100.0))  # until `fit`, nothing is raised

    def set_vocabulary(self, *_: object) -> None:
        """Do nothing. Having this method makes the buffers optional in a checkpoint."""

    def fit(self, pairs: Tensor, classify: Callable[[Tensor], Tensor]) -> None:
        """Store a sample of the (n, dim) vectors of related pairs, and the predicates' level."""
        if len(pairs):
            self.pairs.copy_(pairs[torch.linspace(0, len(pairs) - 1, _SAMPLED_PAIRS).long()])
            self.level.copy_(classify(self.pairs).amax(dim=0).median())

    def forward(self, classify: Callable[[Tensor], Tensor], rows: list[int]) -> Tensor:
        """Return (K,) offsets, which are 0 but for the predicates at `rows`."""
        offsets = (self.level - classify(self.pairs).amax(dim=0)).clamp(min=0)
        return offsets * offsets.new_tensor([row in rows for row in range(len(offsets))])


class _PairAppearance(nn.Module):
    """Gives the correction to a pair's prior logits, from the features of its two boxes."""

    def __init__(self, appearance_dim: int, prior_dim: int, text_dim: int) -> None:
        super().__init__()
        self.normalize = BoxAppearance(appearance_dim)
        self.as_subject = nn.Linear(appearance_dim, APPEARANCE_DIM)
        self.as_object = nn.Linear(appearance_dim, APPEARANCE_DIM)
        self.of_blind = nn.Linear(prior_dim, APPEARANCE_DIM)
        self.classifier = NameClassifier(APPEARANCE_DIM, text_dim)

    def forward(
        self, pooled: Tensor, has_image: Tensor, names: Tensor
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the function from (n, 2) pairs and their prior vectors to (n, K) corrections."""
        features = self.normalize(pooled, has_image)
        subject_term = self.as_subject(features)
        object_term = self.as_object(features)
        classify = self.classifier(names)

        def corrections(pairs: Tensor, prior_vectors: Tensor) -> Tensor:
            hidden = take(subject_term, pairs[:, 0]) + take(object_term, pairs[:, 1])
            hidden = F.relu(hidden + self.of_blind(prior_vectors.detach()))
            logits = classify(F.dropout(hidden, APPEARANCE_DROPOUT, self.training))
            return logits * take(has_image, pairs[:, 0])[:, None]

        return corrections


@RELATION_PREDICTOR_REGISTRY.register()
class OpenPairTransformer(PairTransformer):
    """Scores each predicate by its name, with a sigmoid of its own, and gives attributes too.

    A first guess comes from the classes' names and the boxes. Where there is an image, appearance
    corrects it. docs/open-pair-transformer.md describes the method.
    """

    works_without_pixels = True
    reads_predicate_names = True
    predicts_attributes = True
    optional_parts = ("appearance", "attribute_head")
    config_keys = (*PairTransformer.config_keys, "COMPETITION")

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
        competition: bool = False,
        **kwargs: Any,
    ) -> None:
        """The arguments are PairTransformer's, an attribute head, and whether pairs compete."""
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
        self.competition = _PairCompetition(text_dim) if competition else None
        self.calibration = Calibration()
        self.phrase_offsets = _PhraseOffsets(dim)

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
        return replace(
            OpenSampler.from_config(cfg),
            keeps_rivals=cfg.MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.COMPETITION,
            complete_attributes=cfg.MODEL.ROI_ATTRIBUTE_HEAD.COMPLETE_LABELS,
        )

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return OpenLoss(cfg.MODEL.ROI_ATTRIBUTE_HEAD.LOSS_WEIGHT)

    def forward(self, batch: PairBatch) -> OpenOutput:
        pooled = None
        has_image = torch.zeros_like(batch.labels, dtype=torch.bool)
        if self.appearance is not None:
            pooled = batch.pooled_boxes.flatten(start_dim=1)
            has_image = pooled.abs().sum(dim=1) > 0  # an input without an image gives zeros
        pair_vectors = self._pair_encoder(batch, self._object_vectors(batch))
        parts = self._predicate_logits(batch, pair_vectors, pooled, has_image)
        output = OpenOutput(
            F.pad(self.calibration(parts), (0, 1)),  # "no relation" has no logit of its own
            features=lambda kept: pair_vectors(batch.pairs[kept]),
            object_features=pooled,
            predicate_logits=parts,
        )
        if self.attribute_head is not None:
            class_names = self.of_class[0](batch.labels)  # type: ignore[index]
            output.attribute_logits = self.attribute_head(batch, class_names, has_image)
            output.attributes = self.attribute_head.best(output.attribute_logits)
        return output

    def _predicate_logits(
        self,
        batch: PairBatch,
        pair_vectors: Callable[[Tensor], Tensor],
        pooled: Tensor | None,
        has_image: Tensor,
    ) -> SplitLogits:
        names = self.predicate_names(slice(None))
        classify = self.classifier(names)
        correct = None if self.appearance is None else self.appearance(pooled, has_image, names)

        def both_parts(pairs: Tensor) -> Tensor:
            vectors = pair_vectors(pairs)
            prior_logits = classify(vectors) + _UNRELATED_LOGIT
            residual = (
                torch.zeros_like(prior_logits) if correct is None else correct(pairs, vectors)
            )
            return torch.stack([prior_logits, residual], dim=1)

        prior_logits, residual = in_chunks(both_parts, batch.pairs).unbind(1)
        if new_rows := self.predicate_names.new_rows:
            prior_logits = prior_logits + self.phrase_offsets(classify, new_rows)
        if self.competition is not None:
            prior_logits = self.competition(prior_logits, batch, names)
        return SplitLogits(prior_logits, residual, take(has_image, batch.pairs[:, 0]))

    def probabilities(self, logits: Tensor) -> Tensor:
        """Give each predicate its own probability. "No relation" gets 1 minus the highest."""
        probs = logits[:, :-1].float().sigmoid()
        return torch.cat([probs, 1 - probs.max(dim=1, keepdim=True).values], dim=1)

    def calibrate(self, images: Iterable[tuple[OpenOutput, OpenSample]]) -> None:
        """Fit the calibrations to each validation image's output and its sample's targets."""
        outputs, samples = map(list, zip(*images))
        logits = SplitLogits.cat([x.predicate_logits for x in outputs])
        self.calibration.fit(logits, predicate_targets(samples))
        related = [x.features_of((y.targets == 1).any(dim=1)) for x, y in zip(outputs, samples)]
        classify = self.classifier(self.predicate_names(slice(None)))
        self.phrase_offsets.fit(torch.cat(related), classify)
        if self.attribute_head is not None:
            logits = SplitLogits.cat([x.attribute_logits for x in outputs])
            targets = attribute_targets(samples, logits.prior_logits.shape[1])
            self.attribute_head.calibration.fit(logits, targets)


def _values_in(shape: ShapeSpec) -> int:
    return shape.channels * shape.height * shape.width
