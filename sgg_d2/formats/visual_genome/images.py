"""Visual Genome's list of photos, and the folders that they come in."""

import os
from pathlib import Path

import msgspec
import numpy as np

from ...utils.errors import InputError, located
from ..text.json import Side, read_typed

_FOLDERS = ("VG_100K", "VG_100K_2", "images", "images2")


class _Image(msgspec.Struct, gc=False):
    width: Side
    height: Side
    image_id: int | str | None = None
    id: int | str | None = None  # in release 1.0


def read_image_data(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """(n,) ids as text, and (n, 2) widths and heights."""
    images = read_typed(path, list[_Image])
    ids = [x.id if x.image_id is None else x.image_id for x in images]
    with located(path):
        if None in ids:
            raise InputError(f'entry {ids.index(None)} has no "image_id"')
    sizes = np.array([(x.width, x.height) for x in images], dtype=np.int32).reshape(-1, 2)
    return np.array(list(map(str, ids)), dtype=str), sizes


class PhotoFolders:
    """The official download has two folders, which many people merge."""

    def __init__(self, here: Path, root: Path | None) -> None:
        bases = [root] if root else [here, here / "images", here.parent]
        listed = [base / name for base in bases for name in _FOLDERS] + ([root] if root else [])
        self._folders = [str(x) for x in dict.fromkeys(listed) if x.is_dir()]
        self._usual = self._folders[0] if self._folders else str(root or here / _FOLDERS[0])

    def find(self, image_id: str) -> tuple[str, bool]:
        """The photo's path, and whether it is there."""
        for suffix in (".jpg", ".png", ".JPG", ".jpeg", ""):
            for folder in self._folders:
                if os.path.isfile(path := f"{folder}/{image_id}{suffix}"):
                    return path, True
        return f"{self._usual}/{image_id}.jpg", False
