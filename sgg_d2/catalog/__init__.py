"""Scene graph datasets in Detectron2's catalogs. Importing this registers the built-in names."""

from .datasets import load_dataset, register_scene_graphs
from .statistics import TrainingStatistics

__all__ = ["TrainingStatistics", "load_dataset", "register_scene_graphs"]
