"""The user's own boxes for a list of images."""

import logging
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from ..errors import InputError, located, some
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .joining import ImageName, image_names, match_images
from .opening import open_as_stored
from .options import Options

logger = logging.getLogger(__name__)


def check_corners(boxes: np.ndarray) -> None:
    if len(inverted := np.flatnonzero((boxes[:, 2:] < boxes[:, :2]).any(axis=1))):
        raise InputError(
            f"box {inverted[0]} ends before it starts; boxes are x1, y1, x2, y2, and not x, y, "
            "width, height"
        )


def check_scores(scores: np.ndarray | None) -> None:
    if scores is not None and len(odd := np.flatnonzero((scores < 0) | (scores > 1))):
        raise InputError(f"box {odd[0]} has the score {scores[odd[0]]:g}; scores are from 0 to 1")


class GivenBoxes:
    """A file in any format, joined to images by their files' names or their ids.

    It is read through once, so that a bad row stops a job before it starts. `digest` tells
    whether its boxes are those of an earlier run. `used` are those of its `names` that they have.
    """

    def __init__(
        self,
        path: Path,
        images: Sequence[ImageName],
        classes: Vocabulary | None,
        labelled: bool = False,
    ) -> None:
        """The file's labels are used if `labelled`; or with `classes`, which must have them."""
        self._dataset = dataset = open_as_stored(path, Options(any_names=True))
        self.names, classes = (
            dataset.vocabulary.objects,
            dataset.vocabulary if labelled else classes,
        )
        self.upright = dataset.boxes_are_upright
        matches = match_images(images, image_names(dataset))
        self._rows = {x.id: dataset.positions[matches[x.id]] for x in images if x.id in matches}
        if not self._rows:
            known = some([repr(key) for key in dataset.positions], 3)
            raise InputError(f"{path} has boxes for {known}, and none for {images[0].id!r}")
        if missing := [x.id for x in images if x.id not in matches]:
            logger.warning(f"{path} has no boxes for the images {some(missing)}.")

        digest, self.used = blake2b(digest_size=16), dict[str, None]()
        for key, row in self._rows.items():
            graph = self._dataset[row]
            with located(self._dataset.place(row)):
                check_corners(graph.boxes)
                digest.update(repr((key, graph.boxes.tolist())).encode())
                if classes is not None:
                    check_scores(graph.scores)
                    classes.ids("objects", labels := self.labels(graph))
                    self.used.update(dict.fromkeys(labels))
                    digest.update(
                        ascii(labels).encode() + np.asarray(graph.scores, float).tobytes()
                    )
        self.digest = digest.hexdigest()

    def get(self, image_id: str) -> SceneGraph:
        """An image that the file lacks has no boxes."""
        if image_id in self._rows:
            return self._dataset[self._rows[image_id]]
        return SceneGraph.empty()

    @staticmethod
    def labels(graph: SceneGraph) -> list[str]:
        return [graph.names.objects[label] for label in graph.labels]
