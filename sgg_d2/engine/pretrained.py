"""Finding a trained model, which brings its own config and names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..errors import InputError
from ..files import StrPath
from ..model_zoo import bundle
from .checkpoint_file import read_checkpoint, stored_config
from .checkpointer import last_checkpoint_in
from .config_check import check_model_config
from .config_file import config_from_values, load_config


def pretrained_config(source: StrPath, overrides: Sequence[Any] = ()) -> CfgNode:
    """The config of a bundle, a checkpoint or a run's folder, with MODEL.WEIGHTS set to it."""
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"{path}: there is no such model bundle, checkpoint or run folder")
    if path.name in (bundle.WEIGHTS, bundle.CONFIG) and bundle.is_bundle(path.parent):
        path = path.parent
    if path.is_dir() and not bundle.is_bundle(path):
        path = Path(last_checkpoint_in(path) or path)
    if path.is_dir():
        bundle.read_bundle_names(path)  # a later version may have keys that this one lacks
        cfg = load_config(path / bundle.CONFIG, overrides)
    elif values := stored_config(read_checkpoint(str(path))):
        values.get("MODEL", {}).pop("DEVICE", None)  # that of its training
        cfg = config_from_values(values, path, overrides)
    else:
        raise InputError(
            f"{path}: it has no config or names; if it is the paper's or VinVL's, make a bundle of "
            "it with sgg-d2 import-checkpoint"
        )
    cfg.MODEL.WEIGHTS, cfg.OUTPUT_DIR = str(path), str(path if path.is_dir() else path.parent)
    check_model_config(cfg)
    return cfg
