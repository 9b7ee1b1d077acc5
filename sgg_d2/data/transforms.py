"""The paper's resizing and flipping."""

import logging
import re
from collections.abc import Sequence

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances

from ..utils.errors import InputError, check_choice
from ..vocabulary import KINDS, Vocabulary


class LegacyResize(T.Augmentation):
    """Resizes the short side to one of `short_sides`, and rounds the long side down."""

    def __init__(self, short_sides: list[int], max_size: int) -> None:
        self.short_sides, self.max_size = short_sides, max_size

    def get_transform(self, image: np.ndarray) -> T.Transform:
        height, width = image.shape[:2]
        short, long = sorted((height, width))
        new_short = int(np.random.choice(self.short_sides))
        if new_short == 0:
            return T.NoOpTransform()
        if new_short * long / short > self.max_size:
            new_short = max(round(self.max_size * short / long), 1)
        new_long = new_short * long // short
        new_size = (new_long, new_short) if height > width else (new_short, new_long)
        return T.ResizeTransform(height, width, *new_size)


class LegacyFlip(T.RandomFlip):
    """A horizontal flip that maps x to W - 1 - x."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        transform = super().get_transform(image)
        if isinstance(transform, T.HFlipTransform):
            return T.HFlipTransform(transform.width - 1)  # the width only enters coordinates
        return transform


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


class View:
    """An image after augmentation, and what that does to boxes in the original."""

    def __init__(
        self, image: np.ndarray, augmentations: Sequence[T.Augmentation], legacy: bool
    ) -> None:
        self._original_size, self._margin = image.shape[:2], int(legacy)
        augmented = T.AugInput(image)
        try:
            self.transforms = T.AugmentationList(list(augmentations))(augmented)
        except ValueError:  # Pillow's, for a side that would be 0
            height, width = self._original_size
            raise InputError(f"an image of {width} x {height} is too thin to resize") from None
        self.image, self.size = augmented.image, augmented.image.shape[:2]
        steps = self.transforms.transforms
        self.flipped = sum(isinstance(step, T.HFlipTransform) for step in steps) % 2 == 1
        self._cropped = any(isinstance(step, T.CropTransform) for step in steps)

    def tensor(self) -> torch.Tensor:
        """(3, H, W)."""
        return torch.from_numpy(self.image.transpose(2, 0, 1).copy())

    def _clip(self, boxes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        return boxes.clip(0, [size[1] - self._margin, size[0] - self._margin] * 2)

    def move(self, boxes: np.ndarray) -> Boxes:
        moved = self.transforms.apply_box(self._clip(boxes, self._original_size))
        return Boxes(torch.from_numpy(self._clip(moved, self.size) if self._cropped else moved))

    def given(self, boxes: np.ndarray) -> Instances:
        original = Boxes(torch.from_numpy(self._clip(boxes, self._original_size)))
        return Instances(self.size, pred_boxes=self.move(boxes), original_boxes=original)
