"""EXIF orientations, 1 to 8. Boxes in files always refer to the pixels as stored."""

from typing import Any

import numpy as np

AS_STORED = 1


def _steps(orientation: int) -> tuple[bool, bool, bool]:
    """From stored to upright: whether the axes swap, and then whether x and y are mirrored."""
    return orientation >= 5, orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)


def upright_pixels(pixels: np.ndarray, orientation: int) -> np.ndarray:
    swap, mirror_x, mirror_y = _steps(orientation)
    turned = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(turned[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


def _undoing(orientation: int) -> int:
    """The two quarter turns undo each other, and every other orientation undoes itself."""
    return {6: 8, 8: 6}.get(orientation, orientation)


def stored_pixels(upright: np.ndarray, orientation: int) -> np.ndarray:
    return upright_pixels(upright, _undoing(orientation))


def stored_size(upright: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (upright[1], upright[0]) if _steps(orientation)[0] else upright


def stored_boxes(boxes: np.ndarray, extent: Any, orientation: int) -> np.ndarray:
    """(N, 4) boxes on the upright image, whose x and y reach to `extent`, on the stored one."""
    swap, *mirrored = _steps(orientation)
    corners = boxes.reshape(-1, 2, 2)
    corners = np.where(mirrored, np.subtract(extent, corners[:, ::-1]), corners)
    return (corners[:, :, ::-1] if swap else corners).reshape(-1, 4)


def upright_boxes(boxes: np.ndarray, extent: Any, orientation: int) -> np.ndarray:
    """The reverse of `stored_boxes`. `extent` is the stored image's."""
    return stored_boxes(boxes, extent, _undoing(orientation))
