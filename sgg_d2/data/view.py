"""An image as the model sees it."""

from collections.abc import Sequence

import numpy as np
import torch
from detectron2.data import transforms as T
from detectron2.structures import Boxes, Instances

from ..errors import InputError


class View:
    """An image after augmentation, and what that does to boxes in the original."""

    def __init__(
        self, image: np.ndarray, augmentations: Sequence[T.Augmentation], legacy: bool
    ) -> None:
        self._original_size, self._margin = image.shape[:2], int(legacy)
        augmented = T.AugInput(image)
        try:
            self._transforms = T.AugmentationList(list(augmentations))(augmented)
        except ValueError:  # Pillow's, for a side that would be 0
            height, width = self._original_size
            raise InputError(f"an image of {width} x {height} is too thin to resize") from None
        self.image, self.size = augmented.image, augmented.image.shape[:2]
        steps = self._transforms.transforms
        self.flipped = sum(isinstance(step, T.HFlipTransform) for step in steps) % 2 == 1
        self._cropped = any(isinstance(step, T.CropTransform) for step in steps)

    def tensor(self) -> torch.Tensor:
        """(3, H, W)."""
        return torch.from_numpy(self.image.transpose(2, 0, 1).copy())

    def _clip(self, boxes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        return boxes.clip(0, [size[1] - self._margin, size[0] - self._margin] * 2)

    def move(self, boxes: np.ndarray) -> Boxes:
        moved = self._transforms.apply_box(self._clip(boxes, self._original_size))
        return Boxes(torch.from_numpy(self._clip(moved, self.size) if self._cropped else moved))

    def given(self, boxes: np.ndarray) -> Instances:
        original = Boxes(torch.from_numpy(self._clip(boxes, self._original_size)))
        return Instances(self.size, pred_boxes=self.move(boxes), original_boxes=original)
