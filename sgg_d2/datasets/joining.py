"""Finding each image's row in a file that may call the images by other ids."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..dataset import SceneGraphDataset
from ..utils.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)


class ImageName(NamedTuple):
    id: str
    path: str | None = None
    id_is_file_name: bool = False  # as in YOLO's files, where it is never a dataset's id

    @property
    def file_name(self) -> str | None:
        """Without the folders or an image's extension."""
        return self.id if self.id_is_file_name else self.path and _stem(self.path)


def image_names(dataset: SceneGraphDataset) -> list[ImageName]:
    return [
        ImageName(x.image_id, x.image_path, dataset.ids_are_file_names) for x in dataset.distinct()
    ]


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(base := name.replace("\\", "/").rpartition("/")[2])
    return stem if suffix.lower() in IMAGE_SUFFIXES else base


# A file's name comes before an id, because 1.jpg need not be the image that COCO numbers 1.
_KEYS: list[Callable[[ImageName], str | None]] = [
    lambda x: x.path and os.path.abspath(x.path),
    lambda x: x.file_name and f"{x.id}\0{x.file_name}",
    lambda x: x.file_name,
    lambda x: None if x.id_is_file_name else x.id,
    lambda x: x.file_name or _stem(x.id),
]


def _are_other_files(a: ImageName, b: ImageName) -> bool:
    if not (a.path and b.path) or a.path == b.path:
        return False
    try:
        return os.path.getsize(a.path) != os.path.getsize(b.path)
    except (OSError, ValueError):
        return False


def match_images(wanted: Iterable[ImageName], rows: Iterable[ImageName]) -> dict[str, str]:
    """For each wanted id that has a row, that row's id. Only a key that is unique counts."""
    everyone = left, right = list(wanted), list(rows)
    matches: dict[str, str] = {}
    doubtful = []
    for key in _KEYS:
        if not (left and right):
            break
        ours, theirs = (Counter(map(key, side)) for side in everyone)
        by_key = {k: x for x in right if (k := key(x)) and theirs[k] == 1 == ours[k]}
        for image, row in ((x, by_key[k]) for x in left if (k := key(x)) in by_key):
            if _are_other_files(image, row):
                if image.file_name != row.file_name:
                    continue  # two datasets that number their images alike
                doubtful.append((row.path, image.path))
            matches[image.id] = row.id
        taken = set(matches.values())
        left = [x for x in left if x.id not in matches]
        right = [x for x in right if x.id not in taken]
    if doubtful:
        logger.warning(
            "The boxes of {} are taken for {}, a different file of the same name".format(
                *doubtful[0]
            )
            + f" ({len(doubtful)} are like it)."
        )
    return matches
