"""Match images to the rows of a file that may identify the same images differently."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..dataset import SceneGraphDataset
from ..utils.images import IMAGE_SUFFIXES

logger = logging.getLogger(__name__)


class ImageName(NamedTuple):
    """What identifies an image: its id and, if known, the path of its file."""

    id: str
    path: str | None = None
    id_is_file_name: bool = False  # True for YOLO's files, whose ids are never a dataset's ids.

    @property
    def file_name(self) -> str | None:
        """The file's name without folders or image extension, or None if it is unknown."""
        if self.id_is_file_name:
            return self.id
        return self.path and _stem(self.path)


def image_names(dataset: SceneGraphDataset) -> list[ImageName]:
    """Return the ImageName of each distinct image of `dataset`."""
    return [
        ImageName(graph.image_id, graph.image_path, dataset.ids_are_file_names)
        for graph in dataset.distinct()
    ]


def _stem(path: str) -> str:
    """Strip the folders from a POSIX or Windows path, and the extension if it is an image's."""
    name = path.replace("\\", "/").rpartition("/")[2]
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in IMAGE_SUFFIXES else name


# The keys by which images are matched, from the most reliable to the least. A file name comes
# before an id, because 1.jpg need not be the image whose COCO id is 1.
_MATCH_KEYS: list[Callable[[ImageName], str | None]] = [
    lambda image: image.path and os.path.abspath(image.path),
    lambda image: image.file_name and f"{image.id}\0{image.file_name}",
    lambda image: image.file_name,
    lambda image: None if image.id_is_file_name else image.id,
    lambda image: image.file_name or _stem(image.id),
]


def _files_differ(first: ImageName, second: ImageName) -> bool:
    """Return whether both files exist and have different sizes."""
    if not (first.path and second.path) or first.path == second.path:
        return False
    try:
        return os.path.getsize(first.path) != os.path.getsize(second.path)
    except (OSError, ValueError):
        return False


def match_images(images: Iterable[ImageName], rows: Iterable[ImageName]) -> dict[str, str]:
    """Match `images` to the `rows` of a file, by path, then by file name, then by id.

    A path, name or id gives a match only if exactly one image and exactly one row have it.

    Returns:
        The id of the matching row, for the id of each image that has one.
    """
    unmatched_images = images = list(images)
    unmatched_rows = rows = list(rows)
    matches: dict[str, str] = {}
    doubtful = []
    for key_of in _MATCH_KEYS:
        if not (unmatched_images and unmatched_rows):
            break
        image_counts = Counter(map(key_of, images))
        row_counts = Counter(map(key_of, rows))
        row_of_key = {key_of(row): row for row in unmatched_rows}
        for image in unmatched_images:
            key = key_of(image)
            if not (key and key in row_of_key and image_counts[key] == row_counts[key] == 1):
                continue
            row = row_of_key[key]
            if _files_differ(image, row):
                if image.file_name != row.file_name:
                    continue  # These are two datasets that happen to use the same ids.
                doubtful.append((row.path, image.path))
            matches[image.id] = row.id
        matched_row_ids = set(matches.values())
        unmatched_images = [image for image in unmatched_images if image.id not in matches]
        unmatched_rows = [row for row in unmatched_rows if row.id not in matched_row_ids]
    if doubtful:
        row_path, image_path = doubtful[0]
        logger.warning(
            f"The boxes of {row_path} are used for {image_path}, which is a different file with "
            f"the same name ({len(doubtful)} such files in all)."
        )
    return matches
