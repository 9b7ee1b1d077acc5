"""Explain and compare predictions: error sources, differences between models, and the prior."""
