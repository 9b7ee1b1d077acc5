"""The relation head: a pipeline of parts that the predictor's class chooses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Instances
from torch import Tensor, nn

from ...structures import Relations
from ...transforms.adjustment import adjusted, adjustment_factors, check_strength
from ...utils.errors import InputError, check_choice
from ..detections import copy_instances
from ..pooler import pooled_maps
from .features import PairBatch
from .losses import Loss
from .pairs import PairProposer
from .pooler import RelationPooler
from .predictor import PredictorOutput, RelationPredictor, predictor_class
from .prior import PriorTable
from .ranking import Ranking
from .sampling import Sample, Sampler


class RelationHead(nn.Module):
    """Relates labelled boxes. It never moves them, and relabels them only with `refine_labels`."""

    predicate_counts: list[int] | None = None  # in training; set by whoever loads the weights

    @configurable
    def __init__(
        self,
        *,
        predictor: RelationPredictor,
        proposer: PairProposer,
        ranking: Ranking,
        sampler: Sampler | None = None,
        loss: Loss | None = None,
        in_features: Sequence[str] = (),
        pooler: ROIPooler | None = None,
        frequency_bias: PriorTable | None = None,
        refine_labels: bool = False,
        logit_adjustment: float = 0.0,
    ) -> None:
        super().__init__()
        self.refine_labels, self.logit_adjustment = refine_labels, logit_adjustment
        self.predictor, self.proposer, self.ranking = predictor, proposer, ranking
        self.sampler, self.loss = sampler, loss
        self.in_features, self.pooler = in_features, pooler
        self.frequency_bias = frequency_bias

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        node, method = cfg.MODEL.ROI_RELATION_HEAD, predictor_class(cfg)
        if node.NUM_PREDICATES <= 0:
            raise InputError(
                "MODEL.ROI_RELATION_HEAD.NUM_PREDICATES is not set; set it, or build the model "
                "with SceneGraphTrainer.build_model, which takes it from the data"
            )
        parts = cls._init_pooler(cfg, input_shape) if method.reads_pixels(cfg) else {}
        parts["loss"] = method.build_loss(cfg)
        if node.USE_BIAS:
            if parts["loss"] is None:
                raise InputError(f"{node.NAME} learns nothing, so it cannot have USE_BIAS")
            counts = cfg.MODEL.ROI_HEADS.NUM_CLASSES, node.NUM_PREDICATES
            parts["frequency_bias"] = PriorTable(*counts, trained=True, log=True)
        predictor = method(cfg, parts.pop("pooled_shape", None))
        for key, possible in (
            ("REFINE_LABELS", predictor.classifies_objects),
            ("SHARE_BOX_FEATURES", predictor.shares_box_features),
            ("APPEND_TRUE_BOXES", predictor.classifies_objects and not node.SHARE_BOX_FEATURES),
        ):
            if node[key] and not possible:
                raise InputError(f"{node.NAME}, as configured, cannot have {key}")
        return {
            "predictor": predictor,
            "refine_labels": node.REFINE_LABELS,
            "logit_adjustment": check_strength(cfg.TEST.LOGIT_ADJUSTMENT),
            "proposer": method.build_proposer(cfg),
            "sampler": method.build_sampler(cfg),
            "ranking": Ranking(node.RANKING, cfg.TEST.TRIPLETS_PER_IMAGE),
            **parts,
        }

    @classmethod
    def _init_pooler(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        node, legacy = cfg.MODEL.ROI_RELATION_HEAD, cfg.MODEL.LEGACY_BOX_ARITHMETIC
        in_features = node.IN_FEATURES or cfg.MODEL.ROI_HEADS.IN_FEATURES
        for name in in_features:
            check_choice("MODEL.ROI_RELATION_HEAD.IN_FEATURES", name, input_shape)
        shapes = [input_shape[name] for name in in_features]
        if len({shape.channels for shape in shapes}) > 1:
            raise InputError(f"the maps {in_features} differ in channels; pool from one, or an FPN")
        size, channels = node.POOLER_RESOLUTION, shapes[0].channels
        return {
            "in_features": in_features,
            "pooled_shape": ShapeSpec(channels=channels, height=size, width=size),
            "pooler": RelationPooler(size, shapes, node.POOLER_SAMPLING_RATIO, legacy),
        }

    def predict(
        self,
        features: dict[str, Tensor],
        objects: list[Instances],
        pairs: list[Tensor],
        mode: str = "sgdet",
        object_targets: Tensor | None = None,
    ) -> PredictorOutput:
        """The output, with the frequency bias, for each image's (P, 2) pairs, end to end.

        It has `object_labels` only where they replace those of `objects`.
        """
        refines = self.refine_labels and mode in ("sgdet", "sgcls")
        maps = pooled_maps(features, self.in_features)
        if isinstance(self.pooler, RelationPooler):
            maps = self.pooler.prepare(maps, sum(map(len, pairs)))
        batch = PairBatch(
            objects,
            pairs,
            maps,
            self.pooler,
            mode=mode,
            object_targets=object_targets,
            wants_object_logits=self.training or refines,
        )
        output = self.predictor(batch)
        labels = _own_labels(output) if refines else None
        logits = output.logits
        if self.frequency_bias is not None:
            logits = logits + self.frequency_bias(batch, labels)
        return replace(output, logits=logits, object_labels=labels)

    def forward(
        self,
        features: dict[str, Tensor],
        objects: list[Instances],
        given_pairs: Sequence[Tensor | None] | None = None,
        mode: str = "sgdet",
    ) -> list[dict[str, Any]]:
        """Each image's "instances" and ranked "relations". `given_pairs` are all answered."""
        given_pairs = given_pairs or [None] * len(objects)
        pairs = [self.proposer(x) if p is None else p for x, p in zip(objects, given_pairs)]
        seen, all_probs, output = self.score(features, objects, pairs, mode)
        counts, results = [len(x) for x in pairs], []
        for i, (instances, probs) in enumerate(zip(seen, all_probs.split(counts))):
            relations = self.ranking(
                pairs[i],
                probs,
                instances.scores,
                features=partial(_features_from, output, sum(counts[:i])),
                keep_all=given_pairs[i] is not None,
            )
            results.append({"instances": instances, "relations": relations})
        return results

    def score(
        self,
        features: dict[str, Tensor],
        objects: list[Instances],
        pairs: list[Tensor],
        mode: str = "sgdet",
    ) -> tuple[list[Instances], Tensor, PredictorOutput]:
        """The objects as the head sees them, all pairs' (P, K + 1) probabilities, and the rest."""
        output = self.predict(features, objects, pairs, mode)
        probs = self._adjusted(self.predictor.probabilities(output.logits))
        return _as_the_head_sees(objects, output), probs, output

    def _adjusted(self, probs: Tensor) -> Tensor:
        if not self.logit_adjustment:
            return probs
        if self.predicate_counts is None:
            raise InputError("TEST.LOGIT_ADJUSTMENT needs the relation head's predicate_counts")
        counts = tuple(self.predicate_counts)
        return adjusted(probs, _factors(counts, self.logit_adjustment, probs.device))

    def losses(
        self,
        features: dict[str, Tensor],
        objects: list[Instances],
        truth: list[Instances],
        relations: list[Relations],
    ) -> dict[str, Tensor]:
        """`relations` are the true ones among `truth`; the head learns them on `objects`."""
        if self.loss is None:
            return {}
        assert self.sampler is not None, "a head with a loss needs a sampler"
        samples = [self.sampler(*image, self.proposer) for image in zip(objects, truth, relations)]
        return self.loss(self.predict_samples(features, samples), samples)

    def predict_samples(
        self, features: dict[str, Tensor], samples: list[Sample]
    ) -> PredictorOutput:
        targets = [s.object_targets for s in samples if s.object_targets is not None]
        objects, pairs = [s.objects for s in samples], [s.pairs for s in samples]
        return self.predict(
            features, objects, pairs, "sgdet", torch.cat(targets) if targets else None
        )


@lru_cache(maxsize=4)
def _factors(counts: tuple[int, ...], strength: float, device: torch.device) -> Tensor:
    return torch.tensor(adjustment_factors(counts, strength), dtype=torch.float32, device=device)


def _own_labels(output: PredictorOutput) -> Tensor:
    assert output.object_logits is not None, "a predictor that classifies_objects gives logits"
    best = output.object_logits[:, :-1].argmax(dim=1)
    if output.object_labels is None:
        return best
    background = output.object_labels == output.object_logits.shape[1] - 1
    return torch.where(background, best, output.object_labels)


def _features_from(output: PredictorOutput, start: int, rows: Tensor) -> Tensor | None:
    return output.features_of(rows + start)


def _as_the_head_sees(objects: list[Instances], output: PredictorOutput) -> list[Instances]:
    """Copies of `objects` with the head's vectors and, if it refines them, labels and scores."""
    fields = {} if output.object_features is None else {"features": output.object_features}
    if (labels := output.object_labels) is not None and output.object_logits is not None:
        probs = output.object_logits.float().softmax(dim=1)
        scores = probs.gather(1, labels[:, None])[:, 0]
        fields.update(pred_classes=labels, scores=scores, pred_class_probs=probs)
    results = [copy_instances(x) for x in objects]
    for name, values in fields.items():
        # A single image is not split, so that an exported graph does not fix its count.
        parts = values.split([len(x) for x in objects]) if objects[1:] else [values]
        for result, own in zip(results, parts):
            result.set(name, own)
    return results
