"""Training and testing."""

from ..config.loading import load_config
from .trainer import SceneGraphTrainer

__all__ = ["SceneGraphTrainer", "load_config"]
