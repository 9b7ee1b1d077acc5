"""ROI heads that host the attribute and relation heads, as stock ones host masks and keypoints."""

from .base import SceneGraphROIHeadsBase
from .cascade import SceneGraphCascadeROIHeads
from .detecting import SceneGraphRes5ROIHeads, SceneGraphROIHeads
from .given_boxes import GivenBoxesROIHeads

__all__ = [
    "GivenBoxesROIHeads",
    "SceneGraphCascadeROIHeads",
    "SceneGraphROIHeads",
    "SceneGraphROIHeadsBase",
    "SceneGraphRes5ROIHeads",
]
