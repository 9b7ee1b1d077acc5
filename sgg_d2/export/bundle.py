"""Writing a loaded model as a bundle."""

from functools import partial
from pathlib import Path

from detectron2.config import CfgNode

from ..checkpoint.load import load_model, saved_config
from ..config.plugins import without_unused_plugins
from ..modeling import SceneGraphRCNN
from ..modeling.vocabulary import with_class_counts
from ..saved.bundle import OWN_DETECTOR, write_bundle
from ..saved.model import configured_detector_name, read_model
from .card import card_of


def export_bundle(
    model: SceneGraphRCNN, cfg: CfgNode, folder: Path, card: str, overwrite: bool = False
) -> None:
    """Write the model, its config and its `card` as a bundle in `folder`."""
    vocabulary = model.vocabulary
    assert vocabulary is not None
    cfg = with_class_counts(without_unused_plugins(cfg), vocabulary)
    state = model.state_dict()
    write_detector = (
        partial(_export_detector, cfg) if cfg.PREDICT.DETECTOR == OWN_DETECTOR else None
    )
    counts = model.predicate_counts
    write_bundle(folder, cfg, vocabulary, state, card, overwrite, counts, write_detector)


def _export_detector(owner: CfgNode, folder: Path) -> None:
    saved = read_model(configured_detector_name(owner))
    cfg = saved_config(saved, ["MODEL.DEVICE", "cpu"])
    export_bundle(load_model(saved, cfg), cfg, folder, card_of(cfg, as_tested=True))
