"""The files that a trained model is kept in: checkpoints, bundles and timm's ResNets."""

from .model import SavedModel, find_model, read_model

__all__ = ["SavedModel", "find_model", "read_model"]
