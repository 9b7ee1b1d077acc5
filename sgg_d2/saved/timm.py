"""Loading timm's ImageNet weights for one of Detectron2's ResNets."""

import os
import re

import numpy as np
from detectron2.config import CfgNode
from safetensors.torch import load_file
from torch import Tensor

from ..utils.errors import InputError, located
from ..utils.hub import download
from .checkpoint_file import check_finite

# The normalisation that the weights were trained with, for RGB values from 0 to 255.
PIXEL_MEAN = [123.675, 116.28, 103.53]
PIXEL_STD = [58.395, 57.12, 57.375]

_RENAMES = [
    (r"^conv1\.", "stem.conv1."),
    (r"^bn1\.", "stem.conv1.norm."),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    *((rf"^layer{stage}\.", f"res{stage + 1}.") for stage in range(1, 5)),
]


def is_timm_name(weights: str) -> bool:
    """Return whether `weights` is a name like "timm/resnet18.a1_in1k" or such a model's folder."""
    if os.path.isdir(weights):
        return os.path.isfile(os.path.join(weights, "config.json"))
    return weights.startswith("timm/") and not os.path.exists(weights)


def load_timm_resnet(name: str, cfg: CfgNode) -> dict[str, Tensor]:
    """Return a timm ResNet's tensors under the keys of Detectron2's ResNet.

    Args:
        name: a model name, which is downloaded, or a folder with that model's files.
        cfg: the config of the backbone. InputError is raised if it does not suit the weights.
    """
    _check_settings(name, cfg)
    file = "model.safetensors"
    advice = "give a folder that holds that file and config.json"
    path = os.path.join(name, file) if os.path.isdir(name) else download(name, file, advice)
    try:
        tensors = load_file(path)
    except Exception as error:  # safetensors' own error has no useful base class
        raise InputError(f"{path}: cannot read the weights: {error}") from None
    with located(path):
        check_finite(tensors)
    converted = {}
    for key, tensor in tensors.items():
        if not key.startswith("fc.") and not key.endswith("num_batches_tracked"):
            for pattern, replacement in _RENAMES:
                key = re.sub(pattern, replacement, key)
            converted[key] = tensor
    return converted


def _check_settings(name: str, cfg: CfgNode) -> None:
    """Raise InputError for settings that let the weights load but make the features useless."""
    resnet = cfg.MODEL.RESNETS
    requirements = {
        "FORMAT RGB": cfg.INPUT.FORMAT == "RGB",
        f"PIXEL_MEAN {PIXEL_MEAN}": np.allclose(cfg.MODEL.PIXEL_MEAN, PIXEL_MEAN, atol=0.5),
        f"PIXEL_STD {PIXEL_STD}": np.allclose(cfg.MODEL.PIXEL_STD, PIXEL_STD, atol=0.5),
        "RESNETS.STRIDE_IN_1X1 False": resnet.DEPTH < 50 or not resnet.STRIDE_IN_1X1,
    }
    unmet = [setting for setting, is_met in requirements.items() if not is_met]
    if unmet:
        raise InputError(f"{name} needs a backbone with {', '.join(unmet)}")
