"""Finding each image's row in a file that may call the images by other ids."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple


class ImageName(NamedTuple):
    id: str
    path: str | None = None


def _stem(name: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2]
    stem, dot, suffix = base.rpartition(".")
    return stem if dot and suffix.isalpha() else base


_Key = Callable[[ImageName], str | None]
# A file's name comes before an id, because 1.jpg need not be the image that COCO numbers 1.
_KEYS: list[_Key] = [
    lambda x: x.path and f"{x.id}\0{_stem(x.path)}",
    lambda x: x.path and os.path.abspath(x.path),
    lambda x: x.path and _stem(x.path),
    lambda x: x.id,
    lambda x: _stem(x.path or x.id),
]


def match_images(wanted: Iterable[ImageName], rows: Iterable[ImageName]) -> dict[str, str]:
    """For each wanted id that has a row, that row's id. Only a key that is unique counts."""
    left, right, matches = list(wanted), list(rows), {}
    everyone = list(left), list(right)
    for key in _KEYS:
        if not (left and right):
            break
        ours, theirs = (Counter(map(key, side)) for side in everyone)
        by_key = {k: x.id for x in right if (k := key(x)) and theirs[k] == 1 == ours[k]}
        matches.update({x.id: by_key[k] for x in left if (k := key(x)) in by_key})
        taken = set(matches.values())
        left, right = (
            [x for x in left if x.id not in matches],
            [x for x in right if x.id not in taken],
        )
    return matches
