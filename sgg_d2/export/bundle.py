"""A model in words, for its bundle's card and for the terminal."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from detectron2.config import CfgNode

from ..checkpoint import bundle
from ..metrics.report import summary
from ..modeling import SceneGraphRCNN
from ..modeling.layout import model_layout
from ..utils.files import read_json


def describe(cfg: CfgNode) -> list[str]:
    """A line for each part of a model."""
    model, layout = cfg.MODEL, model_layout(cfg)
    given = "Detector: none; it takes boxes of " + (
        "any class, by name" if layout.any_classes else f"{model.ROI_HEADS.NUM_CLASSES} classes"
    )
    lines = _detector(cfg) if layout.detector else [given]
    if model.ATTRIBUTE_ON:
        lines.append(f"Attributes: {model.ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES}")
    if model.RELATION_ON:
        head = model.ROI_RELATION_HEAD
        pixels = "decoupled" if model.RELATION_BACKBONE.NAME else "coupled"
        lines.append(
            f"Relations: {head.NAME}, {head.NUM_PREDICATES} predicates, "
            f"{pixels if layout.reads_pixels else 'no pixels'}, "
            f"{'with' if head.USE_BIAS else 'without'} the frequency bias, "
            f"{'overlapping' if head.OVERLAP_FILTER else 'all'} pairs, {head.RANKING} ranking"
        )
    return lines


def _detector(cfg: CfgNode) -> list[str]:
    model, resnet = cfg.MODEL, cfg.MODEL.RESNETS
    family = "ResNet" if resnet.NUM_GROUPS == 1 else "ResNeXt"
    neck = "FPN" if "fpn" in model.BACKBONE.NAME else "C4"
    own = model.DETECTION_FILTER
    return [
        f"Detector: {family}-{resnet.DEPTH}-{neck}, {model.ROI_HEADS.NUM_CLASSES} classes",
        f"Input: short side {cfg.INPUT.MIN_SIZE_TEST}, long side up to {cfg.INPUT.MAX_SIZE_TEST}",
        f"Detections: {own.MIN_DETECTIONS} to {cfg.TEST.DETECTIONS_PER_IMAGE}, filter {own.NAME}, "
        f"threshold {model.ROI_HEADS.SCORE_THRESH_TEST}, "
        f"box regression {'ignored' if own.IGNORE_REGRESSION else 'applied'}",
    ]


def _literal(lines: Sequence[str]) -> str:
    """An indented block, in which a name from a file stays text."""
    return "".join(f"    {line!r}\n" for line in lines)


def imported_card(file_name: str, config_name: str, cfg: CfgNode, unused: Sequence[str]) -> str:
    parts = [
        "# A model for sgg_d2\n",
        "Converted from this checkpoint of microsoft/scene_graph_benchmark, whose terms apply:\n",
        _literal([file_name]),
        "".join(f"- {line}\n" for line in describe(cfg)),
        "The structure was read from the tensors. Other settings, unless set on import, are those "
        f"of sgg_d2's `{config_name}`.\n",
    ]
    if unused:
        parts += ["These tensors of the checkpoint were not used:\n", _literal(unused)]
    return "\n".join(parts)


def trained_card(cfg: CfgNode, training_sets: Sequence[str], results: Sequence[str] = ()) -> str:
    """`results` are lines of text."""
    parts = ["# A model for sgg_d2\n", "".join(f"- {line}\n" for line in describe(cfg))]
    if training_sets:
        parts += ["Trained on these sets, whose terms may apply:\n", _literal(training_sets)]
    if results:
        parts += ["The last test of its training run, in per cent:\n", _literal(results)]
    return "\n".join(parts)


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
