"""From one of the paper's checkpoints to a model bundle."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ...checkpoint.bundle import check_bundle_target, write_bundle
from ...checkpoint.load import refuse_overrides
from ...checkpoint.names import predicted_kinds, with_class_counts
from ...checkpoint.reading import METADATA_KEY, read_checkpoint
from ...config.checks import check_model_config
from ...config.loading import load_config
from ...engine.trainer import SceneGraphTrainer
from ...formats.label_map import read_label_map
from ...model_zoo import config_path
from ...modeling import SceneGraphRCNN
from ...modeling.legacy.anchors import LegacyAnchorGenerator
from ...utils.errors import InputError, located
from ...utils.files import StrPath
from ...vocabulary import Vocabulary
from ..bundle import imported_card
from .structure import Structure
from .tensors import Conversion, convert_reference_tensors, plain_keys

_ANCHORS = "rpn.anchor_generator.cell_anchors."


@dataclass
class Imported:
    """The bundle's config, the published config that it started from, and the keys left over."""

    cfg: CfgNode
    config_name: str
    tensors: int
    unused: list[str]


def import_checkpoint(
    file: StrPath,
    labelmap: StrPath,
    out: StrPath,
    overrides: Sequence[Any] = (),
    *,
    overwrite: bool = False,
) -> Imported:
    """Write a model bundle to `out`. A missing key is an error that lists them all.

    `overrides` are KEY, VALUE, ... for settings that differ from the published models'.
    """
    check_bundle_target(Path(out), overwrite)
    refuse_overrides(overrides, "MODEL.WEIGHTS")
    if Path(file).is_dir():
        raise InputError(f"{file}: this is a folder; name the checkpoint's .pth file")
    names = read_label_map(Path(labelmap))
    checkpoint = read_checkpoint(str(file))
    tensors = checkpoint["model"]
    asked = dict(zip(overrides[::2], map(str, overrides[1::2])))
    with located(file):
        if METADATA_KEY in checkpoint:
            raise InputError("this is one of sgg_d2's own, and needs no import")
        structure = Structure(plain_keys(tensors), asked.get("MODEL.RELATION_ON") != "False")
    found = chain(*structure.settings.items())
    cfg = load_config(config_path(structure.config_name), [*found, *overrides])
    check_model_config(cfg)
    with located(labelmap):
        vocabulary = _fitting(names, cfg, structure.counts)
    cfg = with_class_counts(cfg, vocabulary)

    model = _shapes_only(cfg, vocabulary)
    with located(file):
        result = convert_reference_tensors(tensors, model.state_dict(), structure.predictor)
        _refuse_gaps(result)
        anchors = _check_anchors(tensors, cfg, model)
        if broken := [key for key, x in result.state.items() if not x.sum().isfinite()]:
            raise InputError(f"{broken[0]} would not be finite: the weights are damaged")
    unused = [key for key in result.unused if key not in anchors]
    card = imported_card(Path(file).name, structure.config_name, cfg, unused)
    write_bundle(Path(out), cfg, vocabulary, result.state, card, overwrite)
    return Imported(cfg, structure.config_name, len(result.state), unused)


def _fitting(names: Vocabulary, cfg: CfgNode, counts: Mapping[str, int]) -> Vocabulary:
    """The kinds of names that the model predicts, which must be as many as it has."""
    kept = {kind: getattr(names, kind) for kind in predicted_kinds(cfg)}
    for kind, listed in kept.items():
        if not listed or len(listed) != counts.get(kind, len(listed)):
            needed = counts.get(kind, "some")
            raise InputError(f"it names {len(listed)} {kind}, and the checkpoint has {needed}")
    return Vocabulary(**kept)


def _shapes_only(cfg: CfgNode, vocabulary: Vocabulary) -> SceneGraphRCNN:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.DEVICE = "meta"
    with torch.device("meta"):
        return SceneGraphTrainer.build_model(cfg, vocabulary)


def _refuse_gaps(result: Conversion) -> None:
    if not (result.missing or result.misshaped):
        return
    unused = [key for key in result.unused if not key.startswith(_ANCHORS)]
    groups = {"missing": result.missing, "of another shape": result.misshaped, "unused": unused}
    counts = ", ".join(f"{len(keys)} {problem}" for problem, keys in groups.items() if keys)
    lines = [f"\n  {problem}: {key}" for problem, keys in groups.items() for key in keys]
    raise InputError(f"its tensors do not make a whole model ({counts})" + "".join(lines))


def _check_anchors(tensors: Mapping[str, Tensor], cfg: CfgNode, model: SceneGraphRCNN) -> set[str]:
    """In the paper's code saved anchors win over the config's. Returns the keys that agree."""
    if model.proposal_generator is None:
        return set()
    shapes = model.backbone.output_shape()
    generator = LegacyAnchorGenerator(cfg, [shapes[name] for name in cfg.MODEL.RPN.IN_FEATURES])
    ours = {f"{_ANCHORS}{level}": x for level, x in enumerate(generator.cell_anchors)}
    for key, anchors in ours.items():
        theirs = tensors.get(key, anchors).float()
        if theirs.shape != anchors.shape or not torch.allclose(theirs, anchors, atol=1e-3):
            raise InputError(
                f"{key} is not the published models' anchors; give this model's with --set "
                "MODEL.ANCHOR_GENERATOR.SIZES and MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
            )
    return set(ours)
