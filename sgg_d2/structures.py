"""Relations, the pair-wise companion of Detectron2's Instances."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Relations:
    """The P pairs and R triplets of one image. Indices refer to that image's Instances.

    Attributes:
        pairs: (P, 2) subject and object index. A pair is stored once.
        triplet_pairs, predicates: (R,) each triplet's row in `pairs`, and its predicate id.
        scores: (R,) triplet scores, best first, which include both boxes' scores.
        probs: (P, K + 1) over the predicates, with "no relation" last.
        features: (P, any).
    """

    pairs: Tensor
    triplet_pairs: Tensor
    predicates: Tensor
    scores: Tensor | None = None
    probs: Tensor | None = None
    features: Tensor | None = None

    @classmethod
    def from_triplets(cls, triplets: Tensor) -> "Relations":
        """From (R, 3) rows of subject index, object index and predicate id."""
        first, triplet_pairs = distinct_pairs(triplets[:, :2])
        return cls(triplets[first, :2], triplet_pairs, triplets[:, 2])

    @property
    def triplets(self) -> Tensor:
        """(R, 3): subject index, object index and predicate id."""
        return torch.cat([self.pairs[self.triplet_pairs], self.predicates[:, None]], dim=1)

    def to(self, device: torch.device | str) -> "Relations":
        fields: dict = {k: v.to(device) for k, v in vars(self).items() if v is not None}
        return Relations(**fields)

    def __len__(self) -> int:
        return len(self.predicates)


def best_first(scores: Tensor) -> tuple[Tensor, Tensor]:
    """(n,) scores in descending order, and their positions. Ties keep their order."""
    if torch.jit.is_tracing():  # ONNX's sort is always stable, and the flag does not export
        return scores.sort(descending=True)
    return scores.sort(descending=True, stable=True)


def first_occurrences(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The position of each distinct key of (n,), in order, and every key's number among those."""
    distinct, inverse = keys.unique(return_inverse=True)
    positions = torch.arange(keys.shape[0], device=keys.device)
    first = torch.full_like(distinct, 2**62).scatter_reduce(0, inverse, positions, "amin")
    first, order = first.sort()
    return first, order.argsort()[inverse]


def distinct_pairs(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """`first_occurrences` of the rows of (n, 2) indices."""
    return first_occurrences(pairs[:, 0] * 2**31 + pairs[:, 1])
