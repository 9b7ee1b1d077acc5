"""Object detectors from Hugging Face, from stock Detectron2, and from our own models."""

from pathlib import Path

from ...saved.bundle import download_bundle, is_bundle
from ...saved.model import is_repo_id
from ...utils.errors import InputError
from .base import Detector, DetectorOptions
from .huggingface import HuggingFaceDetector
from .scene_graph import SceneGraphDetector
from .stock import StockDetector

__all__ = ["Detector", "DetectorOptions", "load_detector"]


def load_detector(model: str, options: DetectorOptions) -> Detector:
    """Load one of our saved models, a Detectron2 config, or a Hugging Face name or folder."""
    path = Path(model).expanduser()
    if path.suffix.lower() in (".yaml", ".yml", ".py") and not is_bundle(path.parent):
        return StockDetector(model, options)
    if options.weights or options.names:
        raise InputError(f"{model} has its own weights and names; those flags are for a config")
    if (path / "config.json").is_file():
        return HuggingFaceDetector(model, options)
    if is_repo_id(model):
        try:
            return HuggingFaceDetector(model, options)
        except InputError as error:
            try:
                model = str(download_bundle(model))
            except InputError:
                raise error from None
    return SceneGraphDetector(model, options)
