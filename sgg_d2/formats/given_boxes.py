"""The user's own boxes for a list of images."""

import logging
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from ..errors import InputError, located, some
from ..files import plain_suffix
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from . import open_as_stored
from .dataset import SceneGraphDataset
from .tsv import TsvRows
from .tsv_labels import names_in_use
from .tsv_table import Table

logger = logging.getLogger(__name__)


def check_corners(boxes: np.ndarray) -> None:
    if len(inverted := np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(axis=1))):
        raise InputError(
            f"box {inverted[0]} ends before it starts; boxes are x1, y1, x2, y2, and not x, y, "
            "width, height"
        )


class GivenBoxes:
    """A file in any format, joined to images by id or else by the name of the image's file.

    It is read through once, so that a bad row stops a job before it starts. `digest` tells
    whether its boxes are those of an earlier run.
    """

    def __init__(self, path: Path, image_ids: Sequence[str], classes: Vocabulary | None) -> None:
        """With `classes`, the file's labels are used, and must be among those."""
        self._dataset: SceneGraphDataset
        if plain_suffix(path) == ".tsv":
            table = Table(path)
            self._dataset = TsvRows(table, names_in_use(table), boxes_only=True)
        else:
            self._dataset = open_as_stored(path, None)
        by_file: dict[str, int] = {}
        if not all(key in self._dataset.positions for key in image_ids):
            for row in self._dataset.positions.values():
                graph = self._dataset[row]
                by_file.setdefault(Path(graph.image_path or graph.image_id).stem, row)
        rows = by_file | self._dataset.positions
        self._rows = {key: rows[key] for key in image_ids if key in rows}
        if not self._rows:
            known = some([repr(key) for key in self._dataset.positions], 3)
            raise InputError(f"{path} has boxes for {known}, and none for {image_ids[0]!r}")
        if missing := [key for key in image_ids if key not in self._rows]:
            logger.warning(f"{path} has no boxes for the images {some(missing)}.")

        digest = blake2b(digest_size=16)
        for key, row in self._rows.items():
            graph = self._dataset[row]
            with located(self._dataset.place(row)):
                check_corners(graph.boxes)
                digest.update(repr((key, graph.boxes.tolist())).encode())
                if classes is not None:
                    labels = classes.ids("objects", self.labels(graph))
                    digest.update(labels.tobytes() + np.asarray(graph.scores, float).tobytes())
        self.digest = digest.hexdigest()

    def get(self, image_id: str) -> SceneGraph:
        """An image that the file lacks has no boxes."""
        if image_id in self._rows:
            return self._dataset[self._rows[image_id]]
        return SceneGraph(boxes=np.zeros((0, 4)), labels=np.zeros(0))

    @staticmethod
    def labels(graph: SceneGraph) -> list[str]:
        return [graph.names.objects[label] for label in graph.labels]
