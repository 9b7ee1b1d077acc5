"""PairTransformer: attention among the objects, and a light layer for each pair."""

from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ....utils.errors import InputError
from ...chunks import in_chunks
from ...label_embeddings import NameEmbedding
from ..features import PairBatch
from ..geometry import BOX_VALUES, PAIR_VALUES, box_geometry, pair_geometry, unit_boxes
from ..layers import mlp, take
from ..losses import Loss
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput, RelationPredictor
from .pair_transformer_training import EveryPredicateSampler, every_predicate_loss

HEADS, GEOMETRY_DIM = 4, 64
TEXT_DROPOUT, APPEARANCE_DROPOUT = 0.2, 0.3


class ObjectAttention(nn.Module):
    """A pre-norm transformer layer. torch's own fixes the number of boxes when it is exported."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.merge = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(dropout))
        hidden = nn.Linear(dim, 2 * dim), nn.ReLU(), nn.Dropout(dropout)
        self.update = nn.Sequential(
            nn.LayerNorm(dim), *hidden, nn.Linear(2 * dim, dim), nn.Dropout(dropout)
        )

    def forward(self, x: Tensor, same_image: Tensor) -> Tensor:
        """(N, dim) and (N, N) to (N, dim)."""
        parts = self.project(x).view(x.shape[0], 3, HEADS, x.shape[1] // HEADS)
        queries, keys, values = parts.permute(1, 2, 0, 3).unbind(0)
        heard = F.scaled_dot_product_attention(queries, keys, values, same_image)
        x = x + self.merge(heard.transpose(0, 1).flatten(start_dim=1))
        return x + self.update(x)


@RELATION_PREDICTOR_REGISTRY.register()
class PairTransformer(RelationPredictor):
    """docs/pair-transformer.md describes it."""

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec | None = None,
        *,
        num_classes: int,
        num_predicates: int,
        dim: int = 192,
        layers: int = 1,
        dropout: float = 0.1,
        text_encoder: str = "",
        text_dim: int = 384,
    ) -> None:
        """Without `input_shape` it reads no pixels, and without `text_encoder` no names."""
        super().__init__()
        if dim % HEADS:
            raise InputError(f"PAIR_TRANSFORMER.DIM is {dim}, and must be a multiple of {HEADS}")
        self.of_class: nn.Module = nn.Embedding(num_classes, dim)
        if text_encoder:
            names = NameEmbedding(num_classes, text_dim, text_encoder)
            self.of_class = nn.Sequential(names, nn.Dropout(TEXT_DROPOUT), nn.Linear(text_dim, dim))
        self.of_box = mlp(BOX_VALUES, dim)
        self.of_appearance = None
        if input_shape is not None:
            size = input_shape.channels * input_shape.height * input_shape.width
            norm = nn.LayerNorm(size, elementwise_affine=False)
            self.of_appearance = nn.Sequential(
                nn.Flatten(), norm, nn.Dropout(APPEARANCE_DROPOUT), nn.Linear(size, dim)
            )
        self.attention = nn.ModuleList(ObjectAttention(dim, dropout) for _ in range(layers))
        self.norm = nn.Sequential(nn.LayerNorm(dim), nn.Dropout(dropout))
        # Each gives a term to add, and a factor to multiply with the other's.
        self.as_subject, self.as_object = nn.Linear(dim, 2 * dim), nn.Linear(dim, 2 * dim)
        self.of_pair = nn.Sequential(
            nn.Linear(PAIR_VALUES, GEOMETRY_DIM), nn.ReLU(), nn.Linear(GEOMETRY_DIM, dim)
        )
        self.hidden = nn.Sequential(nn.ReLU(), nn.Linear(dim, dim), nn.ReLU())
        self.classifier = nn.Linear(dim, num_predicates + 1)
        nn.init.constant_(self.classifier.bias[:-1], -3)  # most pairs are unrelated

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec | None) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER
        return {
            "input_shape": input_shape,
            "num_classes": cfg.MODEL.ROI_HEADS.NUM_CLASSES,
            "num_predicates": cfg.MODEL.ROI_RELATION_HEAD.NUM_PREDICATES,
            "dim": node.DIM,
            "layers": node.LAYERS,
            "dropout": node.DROPOUT,
            "text_encoder": node.TEXT_ENCODER,
            "text_dim": node.TEXT_DIM,
        }

    @classmethod
    def reads_pixels(cls, cfg: CfgNode) -> bool:
        return cfg.MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.APPEARANCE

    @classmethod
    def reads_names(cls, cfg: CfgNode) -> bool:
        return bool(cfg.MODEL.ROI_RELATION_HEAD.PAIR_TRANSFORMER.TEXT_ENCODER)

    @classmethod
    def build_sampler(cls, cfg: CfgNode) -> EveryPredicateSampler:
        node = cfg.MODEL.ROI_RELATION_HEAD
        return EveryPredicateSampler(
            node.NUM_PREDICATES,
            node.BATCH_SIZE_PER_IMAGE,
            node.PAIR_TRANSFORMER.UNRELATED,
            cfg.MODEL.LEGACY_BOX_ARITHMETIC,
        )

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return every_predicate_loss

    def forward(self, batch: PairBatch) -> PredictorOutput:
        boxes = unit_boxes(batch.boxes, batch.image_sizes)
        objects = self._objects(batch, boxes)
        subject_terms, object_terms = (
            [x.contiguous() for x in layer(objects).chunk(2, dim=1)]
            for layer in (self.as_subject, self.as_object)
        )

        def vectors(pairs: Tensor) -> Tensor:
            s, o = pairs[:, 0], pairs[:, 1]
            total = self.of_pair(pair_geometry(take(boxes, s), take(boxes, o)))
            total = total + take(subject_terms[0], s) + take(object_terms[0], o)
            return self.hidden(total + take(subject_terms[1], s) * take(object_terms[1], o))

        logits = in_chunks(lambda pairs: self.classifier(vectors(pairs)), batch.pairs)
        return PredictorOutput(logits, lambda kept: vectors(batch.pairs[kept]))

    def _objects(self, batch: PairBatch, boxes: Tensor) -> Tensor:
        """(N, dim): each object, having seen the others of its image."""
        x = self.of_class(batch.labels) + self.of_box(box_geometry(boxes, batch.image_sizes))
        if self.of_appearance is not None:
            x = x + self.of_appearance(batch.pooled_boxes)
        same_image = batch.image_index[:, None] == batch.image_index
        for layer in self.attention:
            x = layer(x, same_image)
        return self.norm(x)
