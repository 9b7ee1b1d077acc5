"""The relation head: a pipeline of parts that the predictor's class chooses."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Instances
from torch import Tensor, nn

from ...errors import InputError, check_choice
from ...structures import Relations
from ..legacy.pooler import LegacyROIPooler
from .features import PairBatch
from .losses import Loss
from .pairs import PairProposer
from .predictor import PredictorOutput, RelationPredictor, predictor_class
from .prior import PriorTable
from .ranking import Ranking
from .sampling import Sampler


class RelationHead(nn.Module):
    """Relates labelled boxes. It never changes them, their labels or their scores."""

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
    ) -> None:
        super().__init__()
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
        return {
            "predictor": method(cfg, parts.pop("pooled_shape", None)),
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
        if len({input_shape[name].channels for name in in_features}) > 1:
            raise InputError(f"the maps {in_features} differ in channels; pool from one, or an FPN")
        size, channels = node.POOLER_RESOLUTION, input_shape[in_features[0]].channels
        return {
            "in_features": in_features,
            "pooled_shape": ShapeSpec(channels=channels, height=size, width=size),
            "pooler": (LegacyROIPooler if legacy else ROIPooler)(
                output_size=size,
                scales=[1 / input_shape[name].stride for name in in_features],
                sampling_ratio=node.POOLER_SAMPLING_RATIO,
                pooler_type="ROIAlign" if legacy else "ROIAlignV2",
            ),
        }

    def predict(
        self, features: dict[str, Tensor], objects: list[Instances], pairs: list[Tensor]
    ) -> PredictorOutput:
        """The output, with the frequency bias, for each image's (P, 2) pairs, end to end."""
        maps = [features[name] for name in self.in_features]
        batch = PairBatch(objects, pairs, maps, self.pooler)
        output = self.predictor(batch)
        if self.frequency_bias is None:
            return output
        return replace(output, logits=output.logits + self.frequency_bias(batch))

    def forward(
        self,
        features: dict[str, Tensor],
        objects: list[Instances],
        given_pairs: Sequence[Tensor | None] | None = None,
    ) -> list[Relations]:
        """Each image's ranked relations. Its `given_pairs`, if any, are all answered."""
        given_pairs = given_pairs or [None] * len(objects)
        pairs = [self.proposer(x) if p is None else p for x, p in zip(objects, given_pairs)]
        output = self.predict(features, objects, pairs)
        counts = [len(x) for x in pairs]
        probs = self.predictor.probabilities(output.logits).split(counts)
        vectors = None if output.features is None else output.features.split(counts)
        return [
            self.ranking(
                pairs[i],
                probs[i],
                objects[i].scores,
                features=None if vectors is None else vectors[i],
                keep_all=given_pairs[i] is not None,
            )
            for i in range(len(objects))
        ]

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
        output = self.predict(features, [s.objects for s in samples], [s.pairs for s in samples])
        return self.loss(output, samples)
