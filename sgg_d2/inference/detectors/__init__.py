"""Object detectors from Hugging Face, from stock Detectron2, and from our own models."""

from pathlib import Path

from ...saved.bundle import download_bundle, is_bundle
from ...saved.model import is_repo_id
from ...utils.errors import InputError
from .base import Detector, DetectorOptions
from .huggingface import HuggingFaceDetector, UnsupportedModel
from .scene_graph import SceneGraphDetector
from .stock import StockDetector
from .zero_shot import load_zero_shot_detector

__all__ = [
    "Detector",
    "DetectorOptions",
    "HuggingFaceDetector",
    "SceneGraphDetector",
    "load_detector",
]


def load_detector(model: str, options: DetectorOptions) -> Detector:
    """Load one of our saved models, a Detectron2 config, or a Hugging Face name or folder.

    With `options.classes`, it must be one of Hugging Face's zero-shot detectors.
    """
    path = Path(model).expanduser()
    is_config = path.suffix.lower() in (".yaml", ".yml", ".py") and not is_bundle(path.parent)
    is_hub_folder = (path / "config.json").is_file()
    if options.classes is not None and not (is_hub_folder or is_repo_id(model)):
        raise InputError(f"{model} is not a zero-shot detector, so it cannot take --classes")
    if is_config:
        return StockDetector(model, options)
    if options.weights or options.names:
        raise InputError(f"{model} has its own weights and names; those flags are for a config")
    if options.classes is not None:
        return load_zero_shot_detector(model, options)
    if is_hub_folder:
        return HuggingFaceDetector(model, options)
    if is_repo_id(model):
        try:
            return HuggingFaceDetector(model, options)
        except UnsupportedModel:
            raise
        except InputError as error:
            try:
                model = str(download_bundle(model))
            except InputError:
                raise error from None
    return SceneGraphDetector(model, options)
