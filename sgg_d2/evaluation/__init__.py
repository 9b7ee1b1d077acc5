"""Detectron2's DatasetEvaluator interface over `sgg_d2.metrics`."""

from .evaluator import SceneGraphEvaluator

__all__ = ["SceneGraphEvaluator"]
