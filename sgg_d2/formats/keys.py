"""The other names that people's files have for a score and for a photo."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

SCORE_KEYS = ("score", "confidence", "conf", "prob", "probability")
PHOTO_KEYS = (
    *("image", "image_path", "image_file", "image_name", "img", "img_path"),
    *("file_name", "filename", "file", "path"),
)

_SCORE_KEY = re.compile(rf'"(?:{"|".join(SCORE_KEYS)})"(?=\s*:\s*"?[-.\d])'.encode())


def first_value(record: Mapping[str, Any], keys: Iterable[str]) -> Any:
    """Return the value of the first of `keys` that the record has, or None."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


def score_in(record: Mapping[str, Any]) -> float | None:
    """Return the first number that a parsed JSON object has under one of the SCORE_KEYS."""
    values = (record[key] for key in SCORE_KEYS if key in record)
    return next((float(value) for value in values if type(value) in (int, float)), None)


def lacks_scores(records: Sequence[Any] | None, field: str) -> bool:
    """Return whether there are decoded records, and the first has no score in `field`."""
    return bool(records and getattr(records[0], field) is None)


def with_score_key(text: bytes, key: str) -> bytes:
    """Return JSON in which each of the SCORE_KEYS that holds a number is called `key`."""
    if not any(name != key and f'"{name}"'.encode() in text for name in SCORE_KEYS):
        return text  # this search is much faster than the pattern's
    return _SCORE_KEY.sub(f'"{key}"'.encode(), text)
