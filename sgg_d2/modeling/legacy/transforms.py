"""The paper's resizing and flipping."""

import numpy as np
from detectron2.data import transforms as T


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
