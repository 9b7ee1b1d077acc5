"""Weights and configs that come from elsewhere, or with the package.

`get_config_file`, `get_config` and `get` are those of Detectron2's model zoo, for our configs.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..utils.errors import InputError

if TYPE_CHECKING:
    from detectron2.config import CfgNode

__all__ = ["get", "get_config", "get_config_file"]

logger = logging.getLogger(__name__)

# The bundles that ship in the package, by their names, and the configs that trained them.
BUNDLED = {"default": "Default/pair_transformer.yaml"}


class NotInZoo(InputError, RuntimeError):
    """Detectron2's zoo raises a RuntimeError."""


def config_path(name: str) -> Path:
    """One of our configs, such as "Demo/reldn.yaml", in an installed package or a checkout."""
    package = Path(__file__).resolve().parent.parent
    installed = package / "configs"
    return (installed if installed.is_dir() else package.parent / "configs") / name


def bundled_path(name: str) -> Path:
    return Path(__file__).resolve().parent / "bundles" / name


def get_config_file(config_path: str) -> str:
    """The file of a config such as "VG150/reldn_R50_FPN.yaml"."""
    if not (path := _file(config_path)).is_file():
        raise NotInZoo(f"{config_path} is not in the model zoo; MODEL_ZOO.md lists what is")
    return str(path)


def _file(name: str) -> Path:
    return config_path(BUNDLED.get(name, name))


def get_config(config_path: str, trained: bool = False) -> "CfgNode":
    """With `trained`, the config of the trained weights, with MODEL.WEIGHTS set to them."""
    from ..checkpoint.load import pretrained_config
    from ..engine import load_config

    file = get_config_file(config_path)
    if not trained:
        return load_config(file)
    for name in BUNDLED:
        if _file(name) == Path(file):
            return pretrained_config(bundled_path(name))
    raise NotInZoo(f"{config_path} has no trained weights; MODEL_ZOO.md says which configs have")


def get(config_path: str, trained: bool = False, device: str | None = None) -> Any:
    """The model with its `trained` weights, or else as its training would start.

    A config that states its class counts builds without its data too, with random weights.
    """
    from ..checkpoint.initialize import start_from
    from ..engine import SceneGraphTrainer
    from ..engine.trainer import build_configured

    cfg = get_config(config_path, trained)
    cfg.MODEL.DEVICE = device or cfg.MODEL.DEVICE
    if trained:
        return SceneGraphTrainer.load_model(cfg)
    try:
        model = SceneGraphTrainer.build_model(cfg)
    except InputError as error:
        if cfg.MODEL.RELATION_ON and not cfg.MODEL.ROI_RELATION_HEAD.NUM_PREDICATES:
            raise
        logger.warning(f"{config_path} gets random weights and no class names: {error}")
        return build_configured(cfg)
    start_from(model, cfg.MODEL.WEIGHTS, cfg)
    return model
