"""Data loaders, and the mapper that turns a dataset dict into the model's input."""

from ..catalog import register_scene_graphs
from .build import build_train_loader
from .mapper import SceneGraphMapper

__all__ = ["SceneGraphMapper", "build_train_loader", "register_scene_graphs"]
