"""sgg-d2 train, and train_net.py."""

from ..engine.run import main

__all__ = ["main"]
