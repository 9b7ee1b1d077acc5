"""Graph R-CNN: Yang et al., "Graph R-CNN for Scene Graph Generation" (2018).

`MessagePassingPredictor` describes the states and their shapes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ..features import PairBatch
from ..layers import group_mean, group_sizes, group_sum, normal_linear, take
from ..losses import Loss
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from .base import MessagePassingPredictor
from .relpn import RelationProposalNetwork, RelPNSampler, relpn_loss

_EPS = 1e-7


class GraphConvolution(nn.Module):
    """Several steps of message passing between objects and pairs, with residual updates.

    In each step, an object receives messages from its pairs and from the other objects of its
    image. A pair receives messages from its subject and its object.
    """

    def __init__(self, object_dim: int, pair_dim: int, steps: int) -> None:
        super().__init__()
        self.steps = steps
        # Each list has the subject's layer, then the object's.
        self.to_objects = nn.ModuleList(normal_linear(pair_dim, object_dim) for _ in range(2))
        self.to_pairs = nn.ModuleList(normal_linear(object_dim, pair_dim) for _ in range(2))
        self.among_objects = normal_linear(object_dim, object_dim)

    def forward(
        self, object_states: Tensor, pair_states: Tensor, rows: Tensor, batch: PairBatch
    ) -> tuple[Tensor, Tensor]:
        """Return the final (N, object_dim) object states and (P, pair_dim) pair states."""

        def sum_per_pair(terms: Tensor) -> Tensor:
            return take(terms[0], batch.pairs[:, 0]) + take(terms[1], batch.pairs[:, 1])

        # A pair's state is always its initial state plus a term for its subject and one for its
        # object. So each linear layer runs once on the initial table, and then only on the terms.
        initial_messages = [take(layer(pair_states), rows) for layer in self.to_objects]
        terms = None  # (2, N, pair_dim): what each box adds as a subject, and as an object
        for _ in range(self.steps):
            received = self._messages_from_other_objects(object_states, batch)
            for layer, messages, boxes in zip(self.to_objects, initial_messages, batch.pairs.T):
                if terms is not None:
                    weight = layer.get_parameter("weight")
                    messages = messages + sum_per_pair(F.linear(terms, weight))
                received = received + group_mean(
                    boxes, F.relu(messages), object_states.shape[0], _EPS
                )
            new_terms = torch.stack([F.relu(layer(object_states)) for layer in self.to_pairs]) / 2
            object_states = object_states + received / 3
            terms = new_terms if terms is None else terms + new_terms
        assert terms is not None
        return object_states, take(pair_states, rows) + sum_per_pair(terms)

    def _messages_from_other_objects(self, object_states: Tensor, batch: PairBatch) -> Tensor:
        """Return, for each object, the mean message of the other objects in its image."""
        messages = F.relu(self.among_objects(object_states))
        images = batch.image_index
        num_others = take(group_sizes(images, len(batch.objects)), images) - 1
        image_totals = take(group_sum(images, messages, len(batch.objects)), images)
        return (image_totals - messages) / num_others.clamp(min=1)


@RELATION_PREDICTOR_REGISTRY.register()
class GRCNN(MessagePassingPredictor):
    """Graph convolutions on features and then on logits, over pairs that it learns to propose."""

    @configurable
    def __init__(
        self, *, dim: int = 1024, feature_steps: int = 2, score_steps: int = 2, **kwargs: Any
    ) -> None:
        super().__init__(dim=dim, **kwargs)
        self.on_features = GraphConvolution(dim, dim, feature_steps)
        self.on_scores = GraphConvolution(
            self.object_classifier.out_features, self.pair_classifier.out_features, score_steps
        )
        if self.object_features is not None:
            # As in the paper's code, no gradient reaches these layers.
            self.object_features.requires_grad_(False)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD.GRCNN
        return {
            **super().from_config(cfg, input_shape),
            "dim": node.DIM,
            "feature_steps": node.FEATURE_STEPS,
            "score_steps": node.SCORE_STEPS,
        }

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
        node = cfg.MODEL.ROI_RELATION_HEAD.GRCNN
        return RelPNSampler.from_config(cfg, batch_size=node.PAIRS_TRAIN)

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return relpn_loss

    def forward(self, batch: PairBatch) -> PredictorOutput:
        box_vectors = self.box_vectors(batch).detach()
        initial_states, rows = self.initial_pair_states(batch)
        object_states, pair_states = self.on_features(
            self.object_embedding(box_vectors), initial_states, rows, batch
        )
        object_logits, logits = self.on_scores(
            self.object_classifier(object_states),
            self.pair_classifier(pair_states),
            batch.pair_rows,
            batch,
        )
        return PredictorOutput(
            logits,
            features=lambda kept: initial_states[rows[kept]],
            object_logits=object_logits,
            object_features=box_vectors,
        )
