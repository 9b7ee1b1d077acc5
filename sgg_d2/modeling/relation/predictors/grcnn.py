"""Graph R-CNN: Yang et al., "Graph R-CNN for Scene Graph Generation" (2018)."""

from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ..features import PairBatch
from ..layers import mean_by, normal_linear, take
from ..losses import Loss
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from .base import MessagePassingPredictor
from .relpn import RelationProposalNetwork, RelPNSampler, relpn_loss

EPS = 1e-7


class GraphConvolution(nn.Module):
    """One step: objects hear the other objects and their pairs, and pairs hear their two ends."""

    def __init__(self, object_dim: int, pair_dim: int) -> None:
        super().__init__()
        # Each list has the subject's layer, then the object's.
        self.to_objects = nn.ModuleList(normal_linear(pair_dim, object_dim) for _ in range(2))
        self.to_pairs = nn.ModuleList(normal_linear(object_dim, pair_dim) for _ in range(2))
        self.among_objects = normal_linear(object_dim, object_dim)

    def forward(
        self, objects: Tensor, pairs: Tensor, rows: Tensor, batch: PairBatch
    ) -> tuple[Tensor, Tensor]:
        """The new (N, object_dim) and (P, pair_dim) states."""
        said, images = F.relu(self.among_objects(objects)), batch.image_index
        totals = said.new_zeros(len(batch.objects), said.shape[1]).index_add(0, images, said)
        others = (images.bincount()[images, None] - 1).clamp(min=1)
        heard = (take(totals, images) - said) / others
        updated = take(pairs, rows)
        for to_objects, to_pairs, end in zip(self.to_objects, self.to_pairs, batch.pairs.T):
            heard = heard + mean_by(end, take(F.relu(to_objects(pairs)), rows), len(objects), EPS)
            updated = updated + take(F.relu(to_pairs(objects)) / 2, end)
        return objects + heard / 3, updated


@RELATION_PREDICTOR_REGISTRY.register()
class GRCNN(MessagePassingPredictor):
    """Graph convolutions on features, then on logits, over pairs that it learns to propose."""

    @configurable
    def __init__(
        self, *, dim: int = 1024, feature_steps: int = 2, score_steps: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(dim=dim, **kwargs)
        self.feature_steps, self.score_steps = feature_steps, score_steps
        self.on_features = GraphConvolution(dim, dim)
        widths = self.object_classifier.out_features, self.pair_classifier.out_features
        self.on_scores = GraphConvolution(*widths)
        if self.object_features is not None:  # as in the paper's code, no gradient reaches them
            self.object_features.requires_grad_(False)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD.GRCNN
        steps = {"feature_steps": node.FEATURE_STEPS, "score_steps": node.SCORE_STEPS}
        return {**super().from_config(cfg, input_shape), "dim": node.DIM, **steps}

    @classmethod
    def build_proposer(cls, cfg: CfgNode) -> RelationProposalNetwork:
        node = cfg.MODEL.ROI_RELATION_HEAD
        return RelationProposalNetwork(
            cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            node.GRCNN.PAIRS_TEST,
            node.OVERLAP_FILTER,
            cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        )

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> RelPNSampler:
        pairs = cfg.MODEL.ROI_RELATION_HEAD.GRCNN.PAIRS_TRAIN
        return RelPNSampler.from_config(cfg, batch_size=pairs)

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return relpn_loss

    def forward(self, batch: PairBatch) -> PredictorOutput:
        vectors = self.box_vectors(batch).detach()
        first, first_rows = self.pair_states(batch)
        objects, pairs, rows = self.object_embedding(vectors), first, first_rows
        for _ in range(self.feature_steps):
            (objects, pairs), rows = self.on_features(objects, pairs, rows, batch), batch.pair_rows
        objects, pairs = self.object_classifier(objects), self.pair_classifier(pairs)
        for _ in range(self.score_steps):
            objects, pairs = self.on_scores(objects, pairs, rows, batch)
        return PredictorOutput(
            pairs, lambda kept: first[first_rows[kept]], objects, object_features=vectors
        )
