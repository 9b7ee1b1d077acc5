"""Running models on images: the predictor, the extractor, detectors and resumable jobs."""
