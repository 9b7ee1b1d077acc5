"""Datasets as Detectron2 sees them. Importing this package registers the built-in names."""

from .catalog import register_scene_graphs
from .mapper import SceneGraphMapper

__all__ = ["SceneGraphMapper", "register_scene_graphs"]
