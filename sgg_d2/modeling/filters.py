"""From one image's scored proposals to its detections.

Shapes: R proposals, C classes. `probs` is (R, C), without background, and `boxes` (R, C, 4).
A detection is a row of proposal and class.
"""

from dataclasses import dataclass

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..structures import first_occurrences
from ..utils.errors import InputError, check_choice
from .boxes import exclusive, nms_by_class

# The paper's code numbers them 0, 1 and 2.
FILTERS = ("per_class", "per_box", "class_agnostic")
_PER_BOX_IOU = 0.3
_HALVINGS = 10


@dataclass
class DetectionFilter:
    """docs/detectors.md describes the three kinds. A negative `max_count` is no limit."""

    kind: str = "per_class"
    score_thresh: float = 0.05
    nms_thresh: float = 0.5
    min_count: int = 0
    max_count: int = 100
    ignore_regression: bool = False
    legacy: bool = False
    legacy_nms: bool = False

    def __post_init__(self) -> None:
        check_choice("MODEL.DETECTION_FILTER.NAME", self.kind, FILTERS)
        if self.kind == "class_agnostic" and not self.ignore_regression:
            raise InputError("the class_agnostic filter needs DETECTION_FILTER.IGNORE_REGRESSION")
        if self.legacy_nms and not self.legacy:
            raise InputError("DETECTION_FILTER.LEGACY_NMS needs MODEL.LEGACY_BOX_ARITHMETIC")
        if 0 <= self.max_count < self.min_count:
            raise InputError(
                f"MODEL.DETECTION_FILTER.MIN_DETECTIONS is {self.min_count}, which is more than "
                f"TEST.DETECTIONS_PER_IMAGE, {self.max_count}"
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "DetectionFilter":
        node = cfg.MODEL.DETECTION_FILTER
        return cls(
            kind=node.NAME,
            score_thresh=cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
            nms_thresh=cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST,
            min_count=node.MIN_DETECTIONS,
            max_count=cfg.TEST.DETECTIONS_PER_IMAGE,
            ignore_regression=node.IGNORE_REGRESSION,
            legacy=cfg.MODEL.LEGACY_BOX_ARITHMETIC,
            legacy_nms=node.LEGACY_NMS,
        )

    def __call__(self, probs: Tensor, boxes: Tensor) -> Tensor:
        """(N, 2), best first; under `legacy`, per_class lists them by class."""
        return getattr(self, f"_{self.kind}")(probs, boxes)

    def _survivors(self, candidates: Tensor, probs: Tensor, boxes: Tensor, iou: float) -> Tensor:
        """The entries of an (R, C) mask that NMS within each class keeps, best first."""
        found = torch.nonzero(candidates)
        own = exclusive(boxes[found.unbind(1)], self.legacy_nms)
        return found[nms_by_class(own, probs[found.unbind(1)], found[:, 1], iou)]

    def _per_class(self, probs: Tensor, boxes: Tensor) -> Tensor:
        for halvings in range(_HALVINGS + 1):
            passing = probs > self.score_thresh / 2**halvings
            found = self._survivors(passing, probs, boxes, self.nms_thresh)
            if len(found) >= self.min_count:
                break
        best = found[: self._limit]
        if not (self.legacy and len(best)):
            return best
        scores = probs[found.unbind(1)]
        found = found[scores >= scores[len(best) - 1]]  # ties with the last stay too
        return found[found[:, 1].argsort(stable=True)]

    def _per_box(self, probs: Tensor, boxes: Tensor) -> Tensor:
        # The paper's code suppresses among all R x C entries. Only a higher score can suppress an
        # entry, so those under a floor are needed only while too few boxes are above it.
        for floor in (self.score_thresh, *(self.score_thresh / 10**n for n in (1, 2, 4)), 0):
            found = self._survivors(probs >= floor, probs, boxes, _PER_BOX_IOU)
            found = found[first_occurrences(found[:, 0])[0]]
            if len(found) >= self.min_count:
                break
        return self._counted(found, probs)

    def _class_agnostic(self, probs: Tensor, boxes: Tensor) -> Tensor:
        scores, classes = probs.max(dim=1, keepdim=True)
        upright = (boxes[:, :1, 2:] >= boxes[:, :1, :2]).all(dim=2)
        passing = upright & (scores > self.score_thresh / 100)
        rows = self._survivors(passing, scores, boxes, self.nms_thresh)[:, 0]
        return self._counted(torch.column_stack([rows, classes[rows]]), probs)

    def _counted(self, found: Tensor, probs: Tensor) -> Tensor:
        passing = int((probs[found.unbind(1)] >= self.score_thresh).sum())
        return found[: max(passing, self.min_count)][: self._limit]

    @property
    def _limit(self) -> int | None:
        return None if self.max_count < 0 else self.max_count
