"""Statistics of datasets and predictions."""
