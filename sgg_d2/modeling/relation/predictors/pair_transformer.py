"""PairTransformer: attention among the objects, and a light layer for each pair.

Shapes: N boxes, P pairs, K predicates.
"""

from collections.abc import Callable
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

HEADS = 4
GEOMETRY_DIM = 64
TEXT_DROPOUT = 0.2
APPEARANCE_DROPOUT = 0.3


class ObjectAttention(nn.Module):
    """A pre-norm transformer layer. torch's own fixes the number of boxes when it is exported."""

    def __init__(self, dim: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.merge = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(dropout))
        self.update = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, 2 * dim),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(2 * dim, dim),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor, same_image: Tensor) -> Tensor:
        """Update (N, dim) vectors. Each attends to the boxes that the (N, N) mask allows."""
        parts = self.project(x).view(x.shape[0], 3, HEADS, x.shape[1] // HEADS)
        queries, keys, values = parts.permute(1, 2, 0, 3).unbind(0)
        attended = F.scaled_dot_product_attention(queries, keys, values, same_image)
        x = x + self.merge(attended.transpose(0, 1).flatten(start_dim=1))
        return x + self.update(x)


@RELATION_PREDICTOR_REGISTRY.register()
class PairTransformer(RelationPredictor):
    """Lets an image's objects attend to each other, and scores each pair with a small MLP.

    docs/pair-transformer.md describes the method.
    """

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
        """
        Args:
            input_shape: The shape of one pooled box. With None, no pixels are read.
            dim: The width of the objects' and the pairs' vectors.
            layers: The number of attention layers.
            text_encoder, text_dim: The Hugging Face text model that embeds the classes' names,
                and the width of its output. With "", a vector is learned for each class.
        """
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
        # Each gives two vectors: a term to add, and a factor to multiply with the other's factor.
        self.as_subject = nn.Linear(dim, 2 * dim)
        self.as_object = nn.Linear(dim, 2 * dim)
        self.of_pair = nn.Sequential(
            nn.Linear(PAIR_VALUES, GEOMETRY_DIM), nn.ReLU(), nn.Linear(GEOMETRY_DIM, dim)
        )
        self.hidden = nn.Sequential(nn.ReLU(), nn.Linear(dim, dim), nn.ReLU())
        self.classifier = self._build_classifier(dim, num_predicates, text_dim)

    def _build_classifier(self, dim: int, num_predicates: int, text_dim: int) -> nn.Module:
        classifier = nn.Linear(dim, num_predicates + 1)
        nn.init.constant_(classifier.bias[:-1], -3)  # most pairs are unrelated
        return classifier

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
        return EveryPredicateSampler.from_config(cfg)

    @classmethod
    def build_loss(cls, cfg: CfgNode) -> Loss:
        return every_predicate_loss

    def forward(self, batch: PairBatch) -> PredictorOutput:
        pair_vectors = self._pair_encoder(batch, self._object_vectors(batch))
        logits = in_chunks(lambda pairs: self.classifier(pair_vectors(pairs)), batch.pairs)
        return PredictorOutput(logits, lambda kept: pair_vectors(batch.pairs[kept]))

    def _object_vectors(self, batch: PairBatch) -> Tensor:
        """Return an (N, dim) vector for each object, which has attended to those of its image."""
        boxes = unit_boxes(batch.boxes, batch.image_sizes)
        x = self.of_class(batch.labels) + self.of_box(box_geometry(boxes, batch.image_sizes))
        if self.of_appearance is not None:
            x = x + self.of_appearance(batch.pooled_boxes)
        same_image = batch.image_index[:, None] == batch.image_index
        for layer in self.attention:
            x = layer(x, same_image)
        return self.norm(x)

    def _pair_encoder(self, batch: PairBatch, objects: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function from (n, 2) pairs of the batch's boxes to their (n, dim) vectors.

        The work that depends on one object alone is done here, once for each.
        """
        boxes = unit_boxes(batch.boxes, batch.image_sizes)
        subject_term, subject_factor = _halves(self.as_subject(objects))
        object_term, object_factor = _halves(self.as_object(objects))

        def pair_vectors(pairs: Tensor) -> Tensor:
            subjects, targets = pairs[:, 0], pairs[:, 1]
            total = self.of_pair(pair_geometry(take(boxes, subjects), take(boxes, targets)))
            total = total + take(subject_term, subjects) + take(object_term, targets)
            product = take(subject_factor, subjects) * take(object_factor, targets)
            return self.hidden(total + product)

        return pair_vectors


def _halves(vectors: Tensor) -> list[Tensor]:
    # Rows are picked from contiguous copies much faster than from views.
    return [half.contiguous() for half in vectors.chunk(2, dim=1)]
