"""MSDN: Li et al., "Scene Graph Generation from Objects, Phrases and Region Captions" (2017)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ....structures import first_occurrences
from ....utils.errors import check_choice
from ...chunks import in_chunks
from ..features import PairBatch
from ..layers import in_parts, mean_by, take
from ..predictor import RELATION_PREDICTOR_REGISTRY, PredictorOutput
from .base import MessagePassingPredictor

GATE_UNITS = 128
# From each pair's row in the table of states, and its (n, 2) ends, to (n, dim).
Messages = Callable[[Tensor, Tensor], Tensor]


class _Update(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.of_message, self.of_state = nn.Linear(dim, dim), nn.Linear(dim, dim)

    def without_message(self, states: Tensor) -> Tensor:
        return states + self.of_state(F.relu(states))


@RELATION_PREDICTOR_REGISTRY.register()
class MSDN(MessagePassingPredictor):
    """Gated messages with residual updates. There is no caption branch."""

    @configurable
    def __init__(
        self, *, dim: int = 1024, steps: int = 2, message: str = "first", **kwargs: Any
    ) -> None:
        """With the `message` "first", an object hears only its first pair on each side."""
        super().__init__(dim=dim, **kwargs)
        check_choice("MODEL.ROI_RELATION_HEAD.MSDN.MESSAGE", message, ("first", "mean"))
        self.steps, self.message = steps, message
        self.object_update, self.pair_update = _Update(dim), _Update(dim)
        # Each list has the subject's gate, then the object's.
        self.object_gates = nn.ModuleList(nn.Linear(2 * dim, GATE_UNITS) for _ in range(2))
        self.pair_gates = nn.ModuleList(nn.Linear(2 * dim, GATE_UNITS) for _ in range(2))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        node = cfg.MODEL.ROI_RELATION_HEAD.MSDN
        own = {"dim": node.DIM, "steps": node.STEPS, "message": node.MESSAGE}
        return {**super().from_config(cfg, input_shape), **own}

    def forward(self, batch: PairBatch) -> PredictorOutput:
        vectors, ends = self.box_vectors(batch), batch.pairs
        objects, (pairs, rows) = self.object_embedding(vectors), self.pair_states(batch)
        for _ in range(self.steps - 1):
            messages = self._messages_to_pairs(objects, pairs)
            objects = self._update_objects(objects, pairs, rows, ends)
            pairs, rows = self._update_pairs(pairs, messages, rows, ends), batch.pair_rows

        # The last states are worked out only for the pairs that are kept.
        messages = self._messages_to_pairs(objects, pairs)

        def features(kept: Tensor) -> Tensor:
            states = self.pair_update.without_message(pairs[rows[kept]])
            return states + self.pair_update.of_message(messages(rows[kept], ends[kept]))

        object_logits = None
        if batch.wants_object_logits:
            object_logits = self.object_classifier(self._update_objects(objects, pairs, rows, ends))
        logits = self._update_and_classify(pairs, messages, rows, ends)
        return PredictorOutput(logits, features, object_logits, object_features=vectors)

    def _update_objects(self, objects: Tensor, pairs: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
        heard = []
        for gate, end in zip(self.object_gates, ends.T):
            chosen = first_occurrences(end)[0] if self.message == "first" else slice(None)
            sources = take(pairs, rows[chosen])
            of_objects, of_pairs = in_parts(gate, F.relu(objects), F.relu(sources))
            share = (take(of_objects, end[chosen]) + of_pairs).sigmoid().mean(dim=1, keepdim=True)
            heard.append(mean_by(end[chosen], share * sources, objects.shape[0]))
        update = self.object_update
        return update.without_message(objects) + update.of_message(F.relu(heard[0] + heard[1]) / 2)

    def _messages_to_pairs(self, objects: Tensor, pairs: Tensor) -> Messages:
        active = F.relu(pairs), F.relu(objects)
        terms = [in_parts(gate, *active) for gate in self.pair_gates]

        def messages(rows: Tensor, ends: Tensor) -> Tensor:
            shares = [
                (take(of_pairs, rows) + take(of_objects, end)).sigmoid().mean(dim=1, keepdim=True)
                for (of_pairs, of_objects), end in zip(terms, ends.T)
            ]
            total = shares[0] / 2 * take(objects, ends[:, 0])
            return F.relu(torch.addcmul(total, shares[1] / 2, take(objects, ends[:, 1])))

        return messages

    def _update_pairs(
        self, pairs: Tensor, messages: Messages, rows: Tensor, ends: Tensor
    ) -> Tensor:
        own, layer = self.pair_update.without_message(pairs), self.pair_update.of_message
        return in_chunks(lambda r, e: take(own, r) + layer(messages(r, e)), rows, ends)

    def _update_and_classify(
        self, pairs: Tensor, messages: Messages, rows: Tensor, ends: Tensor
    ) -> Tensor:
        """The classifier of `_update_pairs`, with its weights multiplied into the update's."""
        update, weight = self.pair_update, self.pair_classifier.weight
        bias = weight @ (update.of_state.bias + update.of_message.bias)
        own = F.linear(F.relu(pairs), weight @ update.of_state.weight, bias)
        of_message = weight @ update.of_message.weight
        heard = in_chunks(lambda r, e: F.linear(messages(r, e), of_message), rows, ends, size=256)
        return take(own + self.pair_classifier(pairs), rows) + heard
