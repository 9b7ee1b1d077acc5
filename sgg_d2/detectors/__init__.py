"""Detectors from anywhere, which give boxes, labels and scores to save."""

from pathlib import Path

from ..errors import InputError
from ..model_zoo.bundle import is_bundle
from .base import Detector, DetectorOptions
from .huggingface import HuggingFaceDetector
from .own import OwnDetector
from .stock import StockDetector

__all__ = ["Detector", "DetectorOptions", "load_detector"]


def load_detector(model: str, options: DetectorOptions) -> Detector:
    """`model` is one of ours, a Detectron2 config, or a Hugging Face name or folder."""
    path = Path(model).expanduser()
    if path.suffix.lower() in (".yaml", ".yml", ".py") and not is_bundle(path.parent):
        return StockDetector(model, options)
    if options.weights or options.names:
        raise InputError(f"{model} has its own weights and names; those flags are for a config")
    is_name = not path.exists() and model.count("/") == 1 and model[0].isalnum()
    if (is_name and path.suffix not in (".pth", ".pkl")) or (path / "config.json").is_file():
        return HuggingFaceDetector(model, options)
    return OwnDetector(model, options)
