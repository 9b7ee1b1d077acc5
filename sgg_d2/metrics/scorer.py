"""Scoring a stream of images under a named protocol."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import check_choice, some
from ..formats import SceneGraphDataset
from ..graph import MODES, SceneGraph
from ..reference import DISCARDED_PREDICATES, kept_relations
from ..vocabulary import KINDS, Vocabulary
from . import recall


@dataclass(frozen=True)
class Protocol:
    """Metrics that are means over images. `score` gives None for an image that is left out."""

    keys: tuple[str, ...]
    score: Callable[[SceneGraph, SceneGraph | None], list[float] | None]


PROTOCOLS = {"sg-benchmark-vg": Protocol(recall.KEYS, recall.image_recalls)}
DEFAULT_PROTOCOL = "sg-benchmark-vg"


@dataclass
class ImageScore:
    """All that is kept of a scored image. Processes exchange these, not predictions."""

    values: list[float] | None
    discarded_relations: int
    size_unknown: bool


class Scorer:
    """Scores predictions against `truth`, joined by image id and by name."""

    def __init__(
        self, truth: SceneGraphDataset, vocabulary: Vocabulary, protocol: str | None, mode: str
    ) -> None:
        """`vocabulary` is that of the predictions."""
        self.protocol, self.mode = protocol or DEFAULT_PROTOCOL, mode
        check_choice("the protocol", self.protocol, PROTOCOLS)
        check_choice("the mode", mode, MODES)
        self._truth, self._predicted_names = truth, vocabulary
        # The truth's ids come first and stay as they are, so only predictions are renumbered.
        self._names = truth.vocabulary.union(vocabulary)
        self.scored: dict[str, ImageScore] = {}

    def add(self, truth: SceneGraph, prediction: SceneGraph) -> None:
        self.scored[truth.image_id] = self._score(truth, prediction.with_vocabulary(self._names))

    def _score(self, truth: SceneGraph, prediction: SceneGraph | None) -> ImageScore:
        return ImageScore(
            values=PROTOCOLS[self.protocol].score(truth, prediction),
            discarded_relations=len(truth.predicates) - len(kept_relations(truth)),
            size_unknown=truth.width is None,
        )

    def result(self, images_not_in_truth: int = 0) -> dict[str, Any]:
        """The content of metrics.json. An image that was never added has an empty prediction."""
        images = [
            self.scored.get(image_id) or self._score(self._truth[index], None)
            for image_id, index in self._truth.positions.items()
        ]
        values = [image.values for image in images if image.values is not None]
        # fsum is exact, so the order of the images cannot change a digit.
        metrics = {
            key: math.fsum(row[i] for row in values) / len(values) if values else None
            for i, key in enumerate(PROTOCOLS[self.protocol].keys)
        }
        return {
            "protocol": self.protocol,
            "mode": self.mode,
            "metrics": metrics,
            "images": len(images),
            "images_skipped": len(images) - len(values),
            "images_without_prediction": len(images) - len(self.scored),
            "images_not_in_truth": images_not_in_truth,
            "warnings": self._warnings(images),
        }

    def _warnings(self, images: list[ImageScore]) -> list[str]:
        warnings = []
        if discarded := sum(image.discarded_relations for image in images):
            names = " and ".join(map(repr, DISCARDED_PREDICATES))
            warnings.append(f"the protocol discards {names}: {discarded} true relations")
        if unsized := sum(image.size_unknown for image in images):
            warnings.append(f"true boxes were not clipped on {unsized} images of unknown size")
        for kind in ("objects", "predicates"):
            known = set(getattr(self._truth.vocabulary, kind))
            if extra := [n for n in getattr(self._predicted_names, kind) if n not in known]:
                warnings.append(
                    f"the ground truth has no {KINDS[kind]} named {some(list(map(repr, extra)))}; "
                    "such predictions count as wrong"
                )
        return warnings
