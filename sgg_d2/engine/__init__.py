"""Training and testing."""

from .config_file import load_config
from .trainer import SceneGraphTrainer

__all__ = ["SceneGraphTrainer", "load_config"]
