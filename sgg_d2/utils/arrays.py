"""Convert user input to validated numpy arrays, and enforce the size limits.

The argument `what` is the name by which an error message refers to the value.
"""

import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from .errors import InputError, brief

Shape = tuple[int | None, ...]  # None stands for any length.

MAX_PIXELS = 178_956_970  # In one image. This is also Pillow's limit.
MAX_BOXES = 100_000  # In one image of a file.
MAX_RELATED_BOXES = 2_000  # In one image that goes through a relation head.
MAX_ROW_BYTES = 256 << 20  # In one line of a file.

_DTYPE_OF_CODE = {"q": np.dtype(np.int64), "d": np.dtype(np.float64)}


def _as_array(what: str, value: Any, shape: Shape, dtype: type) -> np.ndarray:
    """Convert `value` to an array of `shape`. An empty list fits any shape that allows 0 rows."""
    try:
        array: np.ndarray = np.asarray(value, dtype=dtype)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{what} must be {_describe_shape(shape)}, not {brief(value)}") from None
    actual = array.shape
    if actual == shape or (len(actual) == len(shape) and all(map(_length_fits, shape, actual))):
        return array
    if actual == (0,) and not shape[0]:
        return array.reshape([length or 0 for length in shape])
    raise InputError(f"{what} must be {_describe_shape(shape)}, not of shape {actual}")


def _length_fits(expected: int | None, actual: int) -> bool:
    return expected is None or expected == actual


def _describe_shape(shape: Shape) -> str:
    lengths = ", ".join("any" if length is None else str(length) for length in shape)
    return f"numbers of shape ({lengths})"


def floats(what: str, value: Any, shape: Shape, dtype: type = np.float64) -> np.ndarray:
    """Return `value` as an array of finite floats with the given shape, or raise an InputError."""
    array = _as_array(what, value, shape, dtype)
    check_finite(what, array)
    return array


def indices(what: str, value: Any, shape: Shape, count: int | None = None) -> np.ndarray:
    """Return `value` as an int64 array of indices with the given shape, or raise an InputError.

    Every index must be a whole number, at least 0 and, if `count` is given, below `count`.
    """
    if isinstance(value, np.ndarray) and value.dtype.kind == "i":
        array = _as_array(what, value, shape, np.int64)
    else:
        numbers = floats(what, value, shape)
        invalid = (numbers != np.floor(numbers)) | (np.abs(numbers) > 2**53)
        if invalid.any():
            raise InputError(f"{what}: {numbers[invalid][0]:g} is not a valid index")
        array = numbers.astype(np.int64)
    check_range(what, array, count)
    return array


def pack_numbers(code: str, values: Sequence[Any]) -> np.ndarray:
    """Return Python numbers as a 1-D array, in half the time that `np.array` takes.

    Args:
        code: The `struct` type code: "q" for int64 or "d" for float64.
        values: A flat sequence of numbers.
    """
    data = bytearray(struct.pack(f"{len(values)}{code}", *values))
    return np.frombuffer(data, dtype=_DTYPE_OF_CODE[code])


def first_occurrences(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the distinct values of (n,) `keys`, in order of first occurrence.

    Returns:
        (m,) the position in `keys` where each distinct value first occurs, and
        (n,) for each key, the index of its value among those m.
    """
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.argsort(order)[inverse]


def pixel_count(what: str, value: Any) -> int | None:
    """Parse an image's width or height as a positive integer. None (unknown) stays None."""
    if value is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        length = float(value)
        if length.is_integer() and 0 < length < 2**31:
            return int(length)
    raise InputError(f"{what} must be a positive whole number of pixels, not {brief(value)}")


def check_finite(what: str, array: np.ndarray) -> None:
    """Raise an InputError that names the first row with a NaN or an infinity, if there is one."""
    # On small arrays, searching the bytes is much quicker than all().
    if b"\0" in np.isfinite(array).tobytes():
        row = np.argwhere(~np.isfinite(array))[0][0]
        raise InputError(f"{what}: entry {row} is not a finite number")


def check_range(what: str, array: np.ndarray, count: int | None, error: type = InputError) -> None:
    """Raise `error` if the int64 `array` has an index that is negative or not below `count`."""
    if not array.size:
        return
    # Viewed as unsigned, a negative index is too large, so one comparison tests both bounds.
    outside = array.view(np.uint64) >= (2**62 if count is None else count)
    if np.count_nonzero(outside):
        position = tuple(np.argwhere(outside)[0])
        hint = "" if count is None else f": there are {count}, counted from 0"
        raise error(f"{what}: index {array[position]} in entry {position[0]} is out of range{hint}")


def check_pixel_count(width: int, height: int) -> None:
    """Raise an InputError if an image has more than MAX_PIXELS pixels."""
    if width * height > MAX_PIXELS:
        raise InputError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels")


def check_box_count(count: int, limit: int = MAX_BOXES, purpose: str = "") -> None:
    """Raise an InputError if an image has more than `limit` boxes. `purpose` ends the message."""
    if count > limit:
        raise InputError(f"{count:,} boxes in one image are over the limit of {limit:,}{purpose}")


def short_decimals(values: np.ndarray) -> np.ndarray:
    """Widen float32 to the float64 of its shortest decimal: 0.1, and not 0.10000000149.

    A file then holds short numbers, and exactly those that were scored.
    """
    array = np.ascontiguousarray(values)
    numbers = orjson.loads(orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY))
    return np.array(numbers, dtype=np.float64).reshape(array.shape)
