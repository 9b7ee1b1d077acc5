"""IMP: Xu et al., "Scene Graph Generation by Iterative Message Passing" (2017)."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ...chunks import in_chunks
from ..features import PairBatch
from ..layers import in_parts, mean_by, take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from .base import MessagePassingPredictor


@RELATION_PREDICTOR_REGISTRY.register()
class IMP(MessagePassingPredictor):
    """A GRU for objects and one for pairs, each fed by the other through scalar gates."""

    @configurable
    def __init__(self, *, dim: int = 512, steps: int = 2, **kwargs: Any) -> None:
        super().__init__(dim=dim, **kwargs)
        self.steps = steps
        self.object_gru, self.pair_gru = nn.GRUCell(dim, dim), nn.GRUCell(dim, dim)
        # Each list has the subject's gate, then the object's.
        self.object_gates = nn.ModuleList(nn.Linear(2 * dim, 1) for _ in range(2))
        self.pair_gates = nn.ModuleList(nn.Linear(2 * dim, 1) for _ in range(2))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD.IMP
        return {**super().from_config(cfg, input_shape), "dim": node.DIM, "steps": node.STEPS}

    def forward(self, batch: PairBatch) -> PredictorOutput:
        vectors = self.box_vectors(batch)
        objects, (pairs, rows) = self.object_embedding(vectors), self.pair_states(batch)
        for remaining in reversed(range(self.steps)):
            before = objects, pairs, rows, batch.pairs
            if remaining or batch.wants_object_logits:
                objects = self._update_objects(*before)
            pairs, rows = self._update_pairs(*before), batch.pair_rows
        return PredictorOutput(
            self.pair_classifier(pairs),
            features=pairs,
            object_logits=self.object_classifier(objects) if batch.wants_object_logits else None,
            object_features=vectors,
        )

    def _update_objects(self, objects: Tensor, pairs: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        gates, own = _gates(self.object_gates, objects, pairs, rows, ends), take(pairs, rows)
        count = objects.shape[0]
        heard = [mean_by(end, gate * own, count, 1e-5) for end, gate in zip(ends.T, gates)]
        return self.object_gru((heard[0] + heard[1]) / 2, objects)

    def _update_pairs(self, objects: Tensor, pairs: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        # The GRU cell, written out: a gate is a scalar, so its input's product is made per object.
        gru = self.pair_gru
        of_objects = F.linear(objects / 2, gru.weight_ih)
        of_pairs = F.linear(pairs, gru.weight_hh, gru.bias_hh)
        dim = gru.hidden_size

        def cell(rows: Tensor, ends: Tensor, *gates: Tensor) -> Tensor:
            x, h = gru.bias_ih[None], take(of_pairs, rows)
            for end, gate in zip(ends.T, gates):
                x = torch.addcmul(x, gate, take(of_objects, end))
            reset, keep = (x[:, : 2 * dim] + h[:, : 2 * dim]).sigmoid().chunk(2, dim=1)
            new = torch.addcmul(x[:, 2 * dim :], reset, h[:, 2 * dim :]).tanh()
            return torch.addcmul(new, keep, take(pairs, rows) - new)

        gates = _gates(self.pair_gates, objects, pairs, rows, ends)
        return in_chunks(cell, rows, ends, *gates, size=256)


def _gates(
    layers: nn.ModuleList, objects: Tensor, pairs: Tensor, rows: Tensor, ends: Tensor
) -> list[Tensor]:
    """(P, 1) between each pair and its subject, and the same for its object."""
    gates = []
    for layer, end in zip(layers, ends.T):
        of_objects, of_pairs = in_parts(layer, objects, pairs)
        gates.append(torch.sigmoid(take(of_objects, end) + take(of_pairs, rows)))
    return gates
