"""Taking columns out of parsed JSON records, with errors that name the record."""

import binascii
from base64 import b64decode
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


def box_column(noun: str, records: list, key: str) -> np.ndarray:
    """(N, 4) float64, in the order that the file has."""
    boxes = column(noun, records, key)
    try:
        return floats(key, boxes, (len(boxes), 4))
    except InputError:
        for index, box in enumerate(boxes):
            floats(f'"{key}" of {noun} {index}', box, (4,))
        raise


def decode_base64(what: str, text: Any) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise InputError(f"{what} is not base64: {brief(text, 30)}") from None
