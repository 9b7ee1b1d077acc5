"""Reading any saved model, loading its weights, and saving checkpoints and bundles."""
