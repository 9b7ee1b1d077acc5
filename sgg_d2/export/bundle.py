"""Writing a loaded model as a bundle."""

from pathlib import Path

from detectron2.config import CfgNode

from ..config.plugins import without_unused_plugins
from ..modeling import SceneGraphRCNN
from ..modeling.vocabulary import with_class_counts
from ..saved.bundle import write_bundle


def export_bundle(
    model: SceneGraphRCNN, cfg: CfgNode, folder: Path, card: str, overwrite: bool = False
) -> None:
    """Write the model, its config and its `card` as a bundle in `folder`."""
    vocabulary = model.vocabulary
    assert vocabulary is not None
    cfg = with_class_counts(without_unused_plugins(cfg), vocabulary)
    state = model.state_dict()
    write_bundle(folder, cfg, vocabulary, state, card, overwrite, model.predicate_counts)
