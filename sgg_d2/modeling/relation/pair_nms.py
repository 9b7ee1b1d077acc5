"""The pair NMS with which PE-Net's evaluator ranks the triplets of predcls and sgcls."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from ...structures import Relations, best_first
from ..boxes import iou_matrix
from .greedy import greedy_labels

_RIVAL_IOU = 0.6


@dataclass
class PairNMS:
    """Gives different predicates to pairs whose subjects coincide, and whose objects do too.

    Attributes:
        limit: The most triplets to keep. With 0, every pair keeps one.
    """

    limit: int = 100

    def __call__(
        self,
        pairs: Tensor,
        probs: Tensor,
        objects: Instances,
        features: Callable[[Tensor], Tensor | None],
    ) -> Relations:
        """Return one triplet for each of the best pairs. The arguments are as in `Ranking`.

        The result has no probabilities, since an evaluator would rank by those again.
        """
        boxes = objects.get_fields().get("original_boxes", objects.pred_boxes).tensor
        same_class = objects.pred_classes[:, None] == objects.pred_classes
        coincide = (
            (same_class & (iou_matrix(boxes, boxes, legacy=True) >= _RIVAL_IOU)).cpu().numpy()
        )
        subjects, targets = pairs.cpu().numpy().T

        def rivals(pair: int, predicate: int) -> np.ndarray:
            return coincide[subjects[pair], subjects] & coincide[targets[pair], targets]

        predicates = pairs.new_tensor(greedy_labels(probs[:, :-1].detach().cpu().numpy(), rivals))
        # The published figures square the subject's score, and leave out the object's.
        keys = probs.gather(1, predicates[:, None])[:, 0] * objects.scores[pairs[:, 0]] ** 2
        scores, order = (x[: self.limit or None] for x in best_first(keys))
        return Relations(
            pairs=pairs[order],
            triplet_pairs=torch.arange(len(order), device=order.device),
            predicates=predicates[order],
            scores=scores,
            features=features(order),
        )
