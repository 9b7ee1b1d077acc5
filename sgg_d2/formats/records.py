"""Taking columns out of parsed JSON records, with errors that name the record."""

import binascii
from base64 import b64decode, b64encode
from typing import Any

import numpy as np

from ..arrays import floats
from ..errors import InputError, brief


def mapping(what: str, value: Any) -> dict:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a JSON object, not {brief(value)}")
    return value


def listing(what: str, value: Any) -> list:
    """`value` as a list; null is an empty one."""
    if value is not None and not isinstance(value, list):
        raise InputError(f"{what} must be a list, not {brief(value)}")
    return value or []


def identifier(what: str, value: Any) -> str:
    """An id as text, so that 7, 7.0 and "7" are the same one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise InputError(f"{what} must be text or a whole number, not {brief(value)}")
    return str(value)


def column(noun: str, records: list, key: str) -> list:
    """The value of `key` in every record. `noun` is what one record is called."""
    try:
        return [record[key] for record in records]
    except (KeyError, TypeError):
        index = next(i for i, r in enumerate(records) if key not in mapping(f"{noun} {i}", r))
        raise InputError(f'{noun} {index} has no "{key}"') from None


def optional_column(noun: str, records: list[dict], key: str, default: Any = None) -> list | None:
    """Like `column`, but None if no record has `key`. Gaps take `default`, if there is one."""
    values = [record.get(key) for record in records]
    gaps = values.count(None)
    if gaps == len(values):
        return None
    if gaps and default is None:
        raise InputError(f'{noun} {values.index(None)} has no "{key}", though others do')
    return [default if value is None else value for value in values] if gaps else values


def box_column(noun: str, records: list, key: str) -> np.ndarray:
    """(N, 4) float64, in the order that the file has."""
    boxes = column(noun, records, key)
    try:
        return floats(key, boxes, (len(boxes), 4))
    except InputError:
        for index, box in enumerate(boxes):
            floats(f'"{key}" of {noun} {index}', box, (4,))
        raise


def encode_blob(values: np.ndarray) -> str:
    """Base64 of little-endian float32 values."""
    return b64encode(values.astype("<f4").tobytes()).decode("ascii")


def decode_base64(what: str, text: Any) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise InputError(f"{what} is not base64: {brief(text, 30)}") from None


def vector_column(
    noun: str, records: list[dict], key: str, length: int | None = None
) -> np.ndarray | None:
    """(N, length) float32 from a blob or a list of numbers in each record, or None."""
    values = optional_column(noun, records, key)
    if values is None:
        return None
    rows = []
    for index, value in enumerate(values):
        what = f'"{key}" of {noun} {index}'
        if isinstance(value, list):
            row = floats(what, value, (None,)).astype("<f4").tobytes()
        else:
            row = decode_base64(what, value)
        length = len(row) // 4 if length is None else length
        if len(row) != 4 * length:
            raise InputError(f"{what} has {len(row) / 4:g} values where {length} are expected")
        rows.append(row)
    return np.frombuffer(bytearray().join(rows), dtype="<f4").reshape(len(rows), length or 0)
