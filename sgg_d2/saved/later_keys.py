"""The config keys that Detectron2's main branch has, and that its release 0.6 refuses."""

import logging
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger(__name__)

_DEFAULTS = {
    "FLOAT32_PRECISION": "",
    "DATALOADER.REPEAT_SQRT": True,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
}
_CHANGES_THE_SCORES = "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE"


def drop_later_keys(values: dict[str, Any], installed: dict[str, Any] | None = None) -> None:
    """Remove those keys from a nested config, unless the model would then give other scores.

    Args:
        installed: The installed Detectron2's defaults. With these, only the keys that it lacks are
            removed, and there is a warning for each one that was set.
    """
    known = {key for key, _, _ in _later_keys_in(installed or {})}
    for key, node, name in _later_keys_in(values):
        is_set = node[name] != _DEFAULTS[key]
        if key in known or (is_set and key == _CHANGES_THE_SCORES):
            continue
        del node[name]
        if is_set and installed:
            logger.warning(f"{key} is ignored, because this version of Detectron2 lacks it.")


def _later_keys_in(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each key that `values` has, with the node that holds it and its name there."""
    for key in _DEFAULTS:
        *parents, name = key.split(".")
        node: Any = values
        for parent in parents:
            node = node.get(parent) if isinstance(node, dict) else None
        if isinstance(node, dict) and name in node:
            yield key, node, name
