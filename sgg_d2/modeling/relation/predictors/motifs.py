"""Motifs: Zellers et al., "Neural Motifs: Scene Graph Parsing with Global Context" (2018)."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...boxes import box_sizes
from ...chunks import in_chunks
from ...label_embeddings import ClassEmbedding
from ..features import PairBatch
from ..layers import BatchNorm, normal_linear, take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from ..sampling import BalancedSampler
from .base import ContextPredictor
from .motifs_objects import BoxSequences, LinearContext, LSTMContext


@RELATION_PREDICTOR_REGISTRY.register()
class Motifs(ContextPredictor):
    """Labels the objects, runs an LSTM over them, and multiplies its outputs into each union box.

    Args:
        dim: the length of an object's context, and of the LSTMs' states.
        object_layers: the layers of the LSTM that labels the objects. With 0, a linear layer does.
        edge_layers: the layers of the LSTM that runs over the labelled objects.
        embed_dim: the length of a class embedding.
        position_dim: the length of the embedding of a box's centre and size.
        legacy: use the box arithmetic of the paper's code.
    """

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
        self.legacy = legacy
        self.probs_embedding = ClassEmbedding(num_classes, embed_dim)
        self.position_embedding = nn.Sequential(
            BatchNorm(4, momentum=0.001), nn.Linear(4, position_dim), nn.ReLU()
        )
        input_dim = self.feature_dim + embed_dim + position_dim
        self.object_context = (
            LSTMContext(input_dim, dim, num_classes, embed_dim, object_layers, legacy)
            if object_layers
            else LinearContext(input_dim, dim, num_classes)
        )
        self.label_embedding = ClassEmbedding(num_classes, embed_dim)
        self.edge_lstm = nn.LSTM(embed_dim + dim, dim, edge_layers)
        # This gives each box two vectors: one for its role as a subject, and one as an object.
        self.to_ends = normal_linear(dim, 2 * self.feature_dim, std=10 / dim**0.5)
        self.pair_classifier = normal_linear(self.feature_dim, num_predicates + 1)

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
        node = cfg.MODEL.ROI_RELATION_HEAD.MOTIFS
        return BalancedSampler.from_config(cfg, max_boxes=node.BOXES_TRAIN)

    def forward(self, batch: PairBatch) -> PredictorOutput:
        box_vectors = self.box_vectors(batch)
        sizes = box_sizes(batch.boxes, self.legacy)
        centres = batch.boxes[:, :2] + sizes / 2
        positions = self.position_embedding(torch.cat([centres, sizes], dim=1))
        class_vectors = batch.class_probs @ self.probs_embedding.weight
        inputs = torch.cat([box_vectors, class_vectors, positions], dim=1)
        context = self.object_context(inputs, batch)

        # The paper's code uses ground-truth labels only in predcls. It predicts the labels even
        # when the pairs are forced.
        if batch.mode == "predcls":
            object_logits = None
            labels = batch.labels
            confidence = torch.ones_like(batch.scores)
        else:
            object_logits, labels = self.object_context.decode(inputs, context, batch)
            confidence = object_logits.float().softmax(dim=1).gather(1, labels[:, None])[:, 0]

        edge_inputs = torch.cat([self.label_embedding(labels), context], dim=1)
        edge_context = BoxSequences(confidence, batch).run_lstm(self.edge_lstm, edge_inputs)
        subject_vectors, object_vectors = self.to_ends(edge_context).chunk(2, dim=1)
        union_vectors, union_rows = batch.map_unions(self.union_vectors)

        def pair_vectors(rows: Tensor) -> Tensor:
            subjects, objects = batch.pairs[rows].T
            return (
                take(subject_vectors, subjects)
                * take(object_vectors, objects)
                * take(union_vectors, union_rows[rows])
            )

        logits = in_chunks(
            lambda rows: self.pair_classifier(pair_vectors(rows)), batch.pair_rows, size=256
        )
        return PredictorOutput(
            logits, pair_vectors, object_logits, object_features=box_vectors, object_labels=labels
        )
