"""Decoding JSON into typed records, and taking columns out of them.

This is the hot path of scoring a large file. msgspec checks types and decodes base64 as it goes.
"""

import binascii
from base64 import b64decode, b64encode
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from ...utils.arrays import floats
from ...utils.errors import InputError, brief, located
from ...utils.files import open_binary, parse_json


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


Index = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Side = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Vector = bytes | list[float] | None  # base64 of little-endian float32 values, or plain numbers


class Decoder:
    def __init__(self, kind: Any) -> None:
        # Not strict: 2.0 will do for an index, and "0.5" for a score.
        self._decode = msgspec.json.Decoder(kind, strict=False).decode

    def __call__(self, text: bytes) -> Any:
        try:
            return self._decode(text)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            parse_json(text)  # says more about JSON that is not valid
            raise _where_first(error) from None


def _where_first(error: Exception) -> InputError:
    cause, _, path = str(error).partition(" - at `$")
    return InputError(f"{path.strip('.`')}: {cause}" if path else cause)


def read_typed(path: Path, kind: Any) -> Any:
    """A whole JSON file as records of that type."""
    with open_binary(path) as file:
        data = file.read()
    with located(path):
        return Decoder(kind)(data.removeprefix(BOM_UTF8))


def converted(value: Any, kind: Any) -> Any:
    """Parsed JSON as records of that type."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _where_first(error) from None


def columns(records: Sequence[Any], kind: Any) -> dict[str, tuple]:
    """Each field's values in all records."""
    names = kind.__struct_fields__
    return dict(
        zip(names, zip(*map(msgspec.structs.astuple, records)) if records else [()] * len(names))
    )


def all_or_none(noun: str, key: str, values: tuple) -> tuple | None:
    """The values of an optional field, or None if no record has it."""
    if values and values[0] is not None and None not in values:
        return values
    if values.count(None) < len(values):
        raise InputError(f'{noun} {values.index(None)} has no "{key}", though others do')
    return None


def vectors(noun: str, key: str, values: tuple, length: int | None = None) -> np.ndarray | None:
    """(N, length) float32 from a Vector in each record, or None."""
    if all_or_none(noun, key, values) is None:
        return None
    try:
        data = bytearray().join(values)
    except TypeError:
        with np.errstate(over="ignore"):  # infinity is reported with the graph's other checks
            values = tuple(
                x if isinstance(x, bytes) else np.array(x, "<f4").tobytes() for x in values
            )
        data = bytearray().join(values)
    length = len(values[0]) // 4 if length is None else length
    if set(map(len, values)) != {4 * length}:
        index, found = next((i, len(x) / 4) for i, x in enumerate(values) if len(x) != 4 * length)
        raise InputError(f'"{key}" of {noun} {index} has {found:g} values, and needs {length}')
    return np.frombuffer(data, dtype="<f4").reshape(len(values), length)


def set_column(records: list[dict], key: str, values: np.ndarray | None) -> None:
    """Give each record its row of `values`, if there are any: a number, or else a Vector."""
    if values is None:
        return
    for record, row in zip(records, values.tolist() if values.ndim == 1 else values.astype("<f4")):
        record[key] = row if values.ndim == 1 else b64encode(row.tobytes()).decode("ascii")
