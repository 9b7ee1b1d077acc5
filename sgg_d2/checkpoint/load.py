"""Finding a trained model, which brings its own config and names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..config.checks import check_model_config
from ..config.loading import config_from_values, load_config
from ..engine.output_dir import last_checkpoint_in
from ..model_zoo import BUNDLED, bundled_path
from ..utils.errors import InputError
from ..utils.files import StrPath
from . import bundle
from .bundle import download_bundle, is_repo_id
from .names import predicted_kinds
from .reading import read_checkpoint, stored_config


def refuse_overrides(overrides: Sequence[Any], *more: str) -> None:
    """Of the class counts and any `more` keys, which a trained model decides."""
    counts = ("ROI_HEADS.NUM_CLASSES", "ROI_RELATION_HEAD.NUM_PREDICATES")
    for key in (*more, *(f"MODEL.{x}" for x in (*counts, "ROI_ATTRIBUTE_HEAD.NUM_ATTRIBUTES"))):
        if key in list(overrides)[::2]:
            raise InputError(f"cannot set {key}: the model's files decide it")


def pretrained_config(source: StrPath, overrides: Sequence[Any] = ()) -> CfgNode:
    """The config of a bundle, a checkpoint or a run's folder, with MODEL.WEIGHTS set to it.

    Text may also be the name of a bundle that ships, or a Hugging Face repo id.
    """
    path = Path(source).expanduser()
    if source in BUNDLED and not bundle.is_bundle(path):
        path = bundled_path(str(source))
    elif isinstance(source, str) and is_repo_id(source):
        path = download_bundle(source)
    if not path.exists():
        raise InputError(f"{path}: there is no such model bundle, checkpoint or run folder")
    refuse_overrides(overrides, "MODEL.WEIGHTS")
    if path.name == bundle.CONFIG or (
        path.name == bundle.WEIGHTS and bundle.is_bundle(path.parent)
    ):
        path = path.parent
    if path.is_dir() and not bundle.is_bundle(path):
        if (last := last_checkpoint_in(path)) is None:
            raise InputError(f"{path}: it is not a model bundle, nor a run that has a checkpoint")
        path = last
    if path.is_dir():
        names = bundle.read_bundle_names(path)  # first: a later version may have other keys
        cfg = load_config(path / bundle.CONFIG, overrides)
        if lacking := [kind for kind in predicted_kinds(cfg) if not getattr(names, kind)]:
            raise InputError(f"{path / bundle.NAMES}: it names no {lacking[0]}")
    elif values := stored_config(read_checkpoint(str(path))):
        values.get("MODEL", {}).pop("DEVICE", None)  # that of its training
        cfg = config_from_values(values, path, overrides)
    else:
        raise InputError(
            f"{path}: it has no config or names; if it is the paper's or VinVL's, make a bundle of "
            "it with sgg-d2 import-checkpoint"
        )
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(path), str(path if path.is_dir() else path.parent)
    cfg.DATASETS.TEST = ()  # those of its training need not exist any more
    check_model_config(cfg)
    return cfg
