"""From a training run to a model bundle."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from detectron2.config import CfgNode

from ..files import read_json
from ..metrics.report import summary
from ..modeling import SceneGraphRCNN
from . import bundle
from .card import trained_card


def export_bundle(
    model: SceneGraphRCNN, cfg: CfgNode, folder: Path, card: str, overwrite: bool = False
) -> None:
    assert model.vocabulary is not None
    head = model.roi_heads.relation_head
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(model.vocabulary.objects)
    counts = None if head is None else head.predicate_counts
    bundle.write_bundle(folder, cfg, model.vocabulary, model.state_dict(), card, overwrite, counts)


def card_of(cfg: CfgNode, as_tested: bool) -> str:
    """A bundle keeps its card, and a run's results go in. Those hold only `as_tested`."""
    weights = Path(cfg.MODEL.WEIGHTS)
    if (weights / bundle.CARD).is_file():
        card = (weights / bundle.CARD).read_text("utf-8", errors="replace")
        warning = "**Settings were changed on export; this card describes the model before.**\n\n"
        return card if as_tested or card.startswith(warning) else warning + card
    tested = as_tested and weights.name == "model_final.pth"
    return trained_card(cfg, set_names(cfg.DATASETS.TRAIN), [*_results(weights)] if tested else [])


def set_names(sources: Sequence[str]) -> list[str]:
    """Without the folders of this machine."""
    return [Path(source).name for source in sources]


def _results(weights: Path) -> Iterator[str]:
    for file in sorted(weights.parent.glob("inference/*/*/metrics.json")):
        if file.stat().st_mtime >= weights.stat().st_mtime:  # else it is an earlier model's
            result = read_json(file)
            figures = [f"{k} {100 * x:.1f}" for k, x in summary(result).items() if x is not None]
            about = f"{file.parts[-3]}, {result['mode']}, {result['protocol']}"
            yield f"{about}: {', '.join(figures[:3])}"
