"""Graph R-CNN: Yang et al., "Graph R-CNN for Scene Graph Generation" (2018)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ..features import PairBatch
from ..layers import group_sizes, mean_by, normal_linear, sum_by, take
from ..losses import Loss
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from .base import MessagePassingPredictor
from .relpn import RelationProposalNetwork, RelPNSampler, relpn_loss

EPS = 1e-7


class GraphConvolution(nn.Module):
    """In each step, objects hear the other objects and their pairs, and pairs their two ends."""

    def __init__(self, object_dim: int, pair_dim: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        # Each list has the subject's layer, then the object's.
        self.to_objects = nn.ModuleList(normal_linear(pair_dim, object_dim) for _ in range(2))
        self.to_pairs = nn.ModuleList(normal_linear(object_dim, pair_dim) for _ in range(2))
        self.among_objects = normal_linear(object_dim, object_dim)

    def forward(
        self, objects: Tensor, pairs: Tensor, rows: Tensor, batch: PairBatch
    ) -> tuple[Tensor, Tensor]:
        """The last (N, object_dim) and (P, pair_dim) states.

        A pair's state is always its first plus a term for each end. So a linear layer of it is
        made once for the table `pairs`, and after that only for the (2, N, pair_dim) terms.
        """

        def of_ends(terms: Tensor) -> Tensor:
            return take(terms[0], batch.pairs[:, 0]) + take(terms[1], batch.pairs[:, 1])

        firsts = [take(layer(pairs), rows) for layer in self.to_objects]
        terms = None
        for _ in range(self.steps):
            heard = self._from_other_objects(objects, batch)
            for layer, said, end in zip(self.to_objects, firsts, batch.pairs.T):
                if terms is not None:
                    said = said + of_ends(F.linear(terms, layer.get_parameter("weight")))
                heard = heard + mean_by(end, F.relu(said), objects.shape[0], EPS)
            more = torch.stack([F.relu(layer(objects)) for layer in self.to_pairs]) / 2
            objects, terms = objects + heard / 3, more if terms is None else terms + more
        assert terms is not None
        return objects, take(pairs, rows) + of_ends(terms)

    def _from_other_objects(self, objects: Tensor, batch: PairBatch) -> Tensor:
        said, images = F.relu(self.among_objects(objects)), batch.image_index
        count = len(batch.objects)
        others = take(group_sizes(images, count), images) - 1
        return (take(sum_by(images, said, count), images) - said) / others.clamp(min=1)


@RELATION_PREDICTOR_REGISTRY.register()
class GRCNN(MessagePassingPredictor):
    """Graph convolutions on features, then on logits, over pairs that it learns to propose."""

    @configurable
    def __init__(
        self, *, dim: int = 1024, feature_steps: int = 2, score_steps: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(dim=dim, **kwargs)
        self.on_features = GraphConvolution(dim, dim, feature_steps)
        widths = self.object_classifier.out_features, self.pair_classifier.out_features
        self.on_scores = GraphConvolution(*widths, score_steps)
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
        first, rows = self.pair_states(batch)
        objects, pairs = self.on_features(self.object_embedding(vectors), first, rows, batch)
        objects, pairs = self.on_scores(
            self.object_classifier(objects), self.pair_classifier(pairs), batch.pair_rows, batch
        )
        return PredictorOutput(pairs, lambda kept: first[rows[kept]], objects, vectors)
