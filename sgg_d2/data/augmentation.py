"""Augmentations from a config, and what a horizontal flip does to names."""

import logging
import re

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from ..errors import check_choice
from ..modeling.legacy.transforms import LegacyFlip, LegacyResize
from ..vocabulary import KINDS, Vocabulary

logger = logging.getLogger(__name__)

# The word in "left of", "to_the_left", "isLeftOf" or "leftmost", but not in "bright".
_SIDE = re.compile(r"((?<![A-Za-z])(?i:left|right)|Left|Right)(?=most|[^a-z]|$)")


def mirrored_name(name: str) -> str:
    """Swap the words left and right. The result is in lower case."""
    swap = {"left": "right", "right": "left"}
    return _SIDE.sub(lambda match: swap[match[1].lower()], name).lower()


def mirrored_ids(vocabulary: Vocabulary, kind: str) -> np.ndarray:
    """For each name, its id after a flip; -1 if it tells a side and lacks its mirror image."""
    names = getattr(vocabulary, kind)
    known = {name.lower(): index for index, name in enumerate(names)}
    return np.array(
        [
            known.get(mirrored_name(name), -1) if _SIDE.search(name) else index
            for index, name in enumerate(names)
        ],
        dtype=np.int64,
    )


def build_augmentations(
    cfg: CfgNode, vocabulary: Vocabulary, is_train: bool, reads_pixels: bool
) -> list[T.Augmentation]:
    """Detectron2's crop, resize and flip. A model that reads no pixels is not resized for."""
    node, legacy = cfg.INPUT, cfg.MODEL.LEGACY_BOX_ARITHMETIC
    augmentations = []
    if is_train and node.CROP.ENABLED:
        augmentations.append(T.RandomCrop(node.CROP.TYPE, node.CROP.SIZE))
    if reads_pixels:
        sides = np.atleast_1d(node.MIN_SIZE_TRAIN if is_train else node.MIN_SIZE_TEST).tolist()
        max_size = node.MAX_SIZE_TRAIN if is_train else node.MAX_SIZE_TEST
        style = node.MIN_SIZE_TRAIN_SAMPLING if is_train else "choice"
        if legacy:
            choices = list(range(sides[0], sides[-1] + 1)) if style == "range" else sides
            augmentations.append(LegacyResize(choices, max_size))
        else:
            augmentations.append(T.ResizeShortestEdge(sides, max_size, style))
    if is_train and _may_flip(node.RANDOM_FLIP, vocabulary):
        augmentations.append(LegacyFlip() if legacy else T.RandomFlip())
    return augmentations


def _may_flip(setting: str, vocabulary: Vocabulary) -> bool:
    # A vertical flip would make "on" and "above" false.
    check_choice("INPUT.RANDOM_FLIP", setting, ("horizontal", "none"))
    if setting == "none":
        return False
    for kind, noun in KINDS.items():
        for index in np.flatnonzero(mirrored_ids(vocabulary, kind) < 0):
            name = getattr(vocabulary, kind)[index]
            logger.info(f"Flips are off: the {noun} {name!r} has no {mirrored_name(name)!r}.")
            return False
    return True
