"""Motifs: Zellers et al., "Neural Motifs: Scene Graph Parsing with Global Context" (2018)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...boxes import sizes
from ...chunks import in_chunks
from ...label_embeddings import ClassEmbedding
from ..features import PairBatch
from ..layers import normal_linear, take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from ..sampling import BalancedSampler
from .base import ContextPredictor
from .motifs_objects import LinearContext, LSTMContext, Ordering


class _BoxNorm(nn.BatchNorm1d):
    """Batch norm of (N, 4) box geometry, for any N."""

    MOMENTUM = 0.001

    def forward(self, x: Tensor) -> Tensor:
        learns, momentum = self.training and len(x) > 1, self.MOMENTUM
        if learns:
            # A plain mean at first. At this momentum, statistics that start at 0 and 1 would stay
            # far from those of pixels throughout a short run.
            assert self.num_batches_tracked is not None
            momentum = max(momentum, 1 / int(self.num_batches_tracked.add_(1)))
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, learns, momentum, self.eps)


@RELATION_PREDICTOR_REGISTRY.register()
class Motifs(ContextPredictor):
    """Labels the objects, runs an LSTM over them, and multiplies its outputs into each union."""

    exports_to_onnx = False  # it sorts and packs each image's objects for its LSTMs

    @configurable
    def __init__(
        self,
        *,
        num_classes: int,
        num_predicates: int,
        dim: int = 256,
        object_layers: int = 0,
        edge_layers: int = 2,
        embed_dim: int = 100,
        position_dim: int = 128,
        legacy: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.legacy, feature_dim = legacy, self.union_features.fc2.out_features
        self.probs_embedding = ClassEmbedding(num_classes, embed_dim)
        self.position_embedding = nn.Sequential(_BoxNorm(4), nn.Linear(4, position_dim), nn.ReLU())
        width = feature_dim + embed_dim + position_dim
        self.object_context = (
            LSTMContext(width, dim, num_classes, embed_dim, object_layers, legacy)
            if object_layers
            else LinearContext(width, dim, num_classes)
        )
        self.label_embedding = ClassEmbedding(num_classes, embed_dim)
        self.edge_lstm = nn.LSTM(embed_dim + dim, dim, edge_layers)
        self.to_ends = normal_linear(dim, 2 * feature_dim, std=10 / dim**0.5)
        self.pair_classifier = normal_linear(feature_dim, num_predicates + 1)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD.MOTIFS
        return {
            **super().from_config(cfg, input_shape),
            "dim": node.DIM,
            "object_layers": node.OBJECT_LAYERS,
            "edge_layers": node.EDGE_LAYERS,
            "embed_dim": node.EMBED_DIM,
            "position_dim": node.POSITION_DIM,
            "legacy": cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        }

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> BalancedSampler:
        boxes = cfg.MODEL.ROI_RELATION_HEAD.MOTIFS.BOXES_TRAIN
        return BalancedSampler.from_config(cfg, max_boxes=boxes)

    def forward(self, batch: PairBatch) -> PredictorOutput:
        vectors, sides = self.box_vectors(batch), sizes(batch.boxes, self.legacy)
        places = self.position_embedding(torch.cat([batch.boxes[:, :2] + sides / 2, sides], dim=1))
        inputs = torch.cat([vectors, batch.class_probs @ self.probs_embedding.weight, places], 1)
        context = self.object_context(inputs, batch)
        # The paper's code gives true labels in predcls alone: with forced pairs it predicts them.
        if batch.mode == "predcls":
            object_logits, labels, confidence = None, batch.labels, torch.ones_like(batch.scores)
        else:
            object_logits, labels = self.object_context.decode(inputs, context, batch)
            confidence = object_logits.float().softmax(dim=1).gather(1, labels[:, None])[:, 0]
        labelled = torch.cat([self.label_embedding(labels), context], dim=1)
        edge_context = Ordering(confidence, batch).run(self.edge_lstm, labelled)
        subjects, objects = self.to_ends(edge_context).chunk(2, dim=1)
        unions, rows = batch.map_unions(self.union_vectors)

        def product(pairs: Tensor) -> Tensor:
            s, o = batch.pairs[pairs].T
            return take(subjects, s) * take(objects, o) * take(unions, rows[pairs])

        logits = in_chunks(lambda p: self.pair_classifier(product(p)), batch.pair_rows, size=256)
        return PredictorOutput(logits, product, object_logits, vectors, object_labels=labels)
