"""From the probabilities of one image's pairs to its best triplets."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...structures import Relations, best_first, distinct_pairs
from ...utils.errors import InputError, check_choice

PREDICATES_PER_PAIR = {"constrained": 1, "top2": 2}
MIN_SCORE = 1e-5


def _best_columns(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` along rows, in which the first column wins a tie."""
    columns = values.argmax(dim=1, keepdim=True)
    for _ in range(count - 1):
        runner_up = values.scatter(1, columns, -1.0).argmax(dim=1, keepdim=True)
        columns = torch.cat([columns, runner_up], dim=1)
    return values.gather(1, columns), columns


@dataclass
class Ranking:
    """Keeps the best `limit` triplets above MIN_SCORE or, if `limit` is 0, all of them."""

    kind: str = "constrained"
    limit: int = 100

    def __post_init__(self) -> None:
        check_choice("MODEL.ROI_RELATION_HEAD.RANKING", self.kind, PREDICATES_PER_PAIR)
        if self.limit < 0:
            raise InputError(f"TEST.TRIPLETS_PER_IMAGE is {self.limit}; use 0 to keep every pair")

    def triplets(
        self, pairs: Tensor, probs: Tensor, box_scores: Tensor, keep_all: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(R,) each: the triplets' rows in `pairs`, their predicates and their scores."""
        per_pair = min(PREDICATES_PER_PAIR[self.kind], int(probs.shape[1]) - 1)
        best, predicates = _best_columns(probs[:, :-1], per_pair)
        # In float64, as evaluators rank, so that their order cannot differ from this one.
        ends = box_scores.double()[pairs]
        scores, order = best_first((ends[:, :1] * ends[:, 1:] * best).flatten())
        if self.limit and not keep_all:
            order = order[: self.limit][scores[: self.limit] > MIN_SCORE]
        rows = torch.div(order, per_pair, rounding_mode="floor")
        return rows, predicates.flatten()[order], scores[: order.shape[0]].float()

    def __call__(
        self,
        pairs: Tensor,
        probs: Tensor,
        box_scores: Tensor,
        features: Callable[[Tensor], Tensor | None] = lambda rows: None,
        keep_all: bool = False,
    ) -> Relations:
        """Ties keep the order of the pairs, and then that of the predicates.

        Args:
            pairs: (P, 2). A repeated pair repeats its triplets, and is stored once.
            probs: (P, K + 1). box_scores: (N,).
            features: gives the vectors of some rows of `pairs`.
        """
        rows, predicates, scores = self.triplets(pairs, probs, box_scores, keep_all)
        first, triplet_pairs = distinct_pairs(pairs[rows])
        kept = rows[first]
        return Relations(
            pairs=pairs[kept],
            triplet_pairs=triplet_pairs,
            predicates=predicates,
            scores=scores,
            probs=probs[kept],
            features=features(kept),
        )
