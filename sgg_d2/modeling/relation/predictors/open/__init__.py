"""OpenPairTransformer, the method of the default model."""

from .predictor import OpenPairTransformer

__all__ = ["OpenPairTransformer"]
