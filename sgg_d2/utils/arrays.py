"""Turning what users give into checked numpy arrays."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import InputError, brief

Shape = tuple[int | None, ...]  # None stands for any length
_TYPES = {"q": np.dtype(np.int64), "d": np.dtype(np.float64)}


def _shaped(what: str, value: Any, shape: Shape, dtype: type) -> np.ndarray:
    try:
        array: np.ndarray = np.asarray(value, dtype=dtype)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} must be {_wanted(shape)}, not {brief(value)}") from None
    found = array.shape
    if found == shape or (len(found) == len(shape) and all(map(_fits, shape, found))):
        return array
    if found == (0,) and not shape[0]:
        return array.reshape([n or 0 for n in shape])
    raise InputError(f"{what} must be {_wanted(shape)}, not of shape {found}")


def _fits(wanted: int | None, found: int) -> bool:
    return wanted is None or wanted == found


def _wanted(shape: Shape) -> str:
    return f"numbers of shape ({', '.join('any' if n is None else str(n) for n in shape)})"


def floats(what: str, value: Any, shape: Shape, dtype: type = np.float64) -> np.ndarray:
    """`value` as finite numbers of the given shape."""
    array = _shaped(what, value, shape, dtype)
    check_finite(what, array)
    return array


def check_finite(what: str, array: np.ndarray) -> None:
    if b"\0" in np.isfinite(array).tobytes():  # on small arrays, much quicker than all()
        row = np.argwhere(~np.isfinite(array))[0][0]
        raise InputError(f"{what}: entry {row} is not a finite number")


def packed(code: str, values: Sequence[Any]) -> np.ndarray:
    """Python numbers as int64 ("q") or float64 ("d"), in half the time that np.array takes."""
    return np.frombuffer(
        bytearray(struct.pack(f"{len(values)}{code}", *values)), dtype=_TYPES[code]
    )


def indices(what: str, value: Any, shape: Shape, count: int | None = None) -> np.ndarray:
    """`value` as int64 of the given shape, from 0 and, if `count` is given, below it."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "i":
        array = _shaped(what, value, shape, np.int64)
    else:
        numbers = floats(what, value, shape)
        broken = (numbers != np.floor(numbers)) | (np.abs(numbers) > 2**53)
        if broken.any():
            raise InputError(f"{what}: {numbers[broken][0]:g} is not a valid index")
        array = numbers.astype(np.int64)
    check_range(what, array, count)
    return array


def check_range(what: str, array: np.ndarray, count: int | None, error: type = InputError) -> None:
    """`array` is int64. Seen as unsigned, a negative index is too large as well."""
    limit = 2**62 if count is None else count
    if array.size and np.count_nonzero(outside := array.view(np.uint64) >= limit):
        where = tuple(np.argwhere(outside)[0])
        valid = "" if count is None else f": there are {count}, counted from 0"
        raise error(f"{what}: index {array[where]} in entry {where[0]} is out of range{valid}")


def first_occurrences(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique` on (n,) keys, but in order of first occurrence.

    Returns the position of each distinct key, and for every key its number among those.
    """
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[inverse]


def pixel_count(what: str, value: Any) -> int | None:
    """An image's width or height; None if it is unknown."""
    if value is None:
        return None
    try:
        if 0 < (side := int(float(value))) == float(value) < 2**31:
            return side
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{what} must be a positive whole number of pixels, not {brief(value)}")


MAX_PIXELS = 178_956_970  # Pillow's own
MAX_BOXES = 100_000  # in one image of a file
MAX_RELATED_BOXES = 2_000  # that the relation head pairs up
MAX_ROW_BYTES = 256 << 20


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")


def check_box_count(count: int, limit: int = MAX_BOXES, purpose: str = "") -> None:
    if count > limit:
        raise InputError(f"{count:,} boxes in one image are over the limit of {limit:,}{purpose}")
