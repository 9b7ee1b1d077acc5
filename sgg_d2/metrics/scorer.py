"""Scoring a stream of images under a named protocol, a chunk at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import MODES, SceneGraph
from ..transforms.attribute_triplets import vocabulary_with_is, with_is_rows
from ..utils.errors import InputError, brief, check_choice, located
from ..vocabulary import Vocabulary
from . import warnings as score_warnings
from .batch import Chunk, Graphs
from .protocols import PROTOCOLS
from .protocols.base import Settings
from .statistics import BOOTSTRAP_SAMPLES, Metric, bootstrap
from .tally import Tally
from .zero_shot import zero_shot_test

# A chunk ends at whichever comes first, which bounds the memory that matching takes.
_CHUNK_IMAGES, _CHUNK_ROWS = 256, 20_000
_EMPTY = SceneGraph(boxes=np.zeros((0, 4)), labels=np.zeros(0))


class Scorer:
    """Scores predictions in `vocabulary` against `truth`, joined by image id and by name.

    `evaluate` describes the other arguments.
    """

    def __init__(
        self,
        truth: SceneGraphDataset,
        vocabulary: Vocabulary,
        protocol: str | None = None,
        mode: str = "sgdet",
        *,
        k: Sequence[int] | None = None,
        per_predicate: bool = False,
        train: Iterable[SceneGraph] | None = None,
        zero_shot: Iterable[Sequence[str]] | None = None,
    ) -> None:
        self.name = protocol or truth.default_protocol
        check_choice("the protocol", self.name, PROTOCOLS)
        check_choice("the mode", mode, MODES)
        self._protocol, self._truth, self._predicted_names = PROTOCOLS[self.name], truth, vocabulary
        if not all(isinstance(x, (int, np.integer)) and 0 < x < 2**31 for x in k or ()):
            raise InputError(f"cut-offs must be positive whole numbers, not {brief(k)}")
        if self.name != "tang" and (train is not None or zero_shot is not None):
            raise InputError(f"{self.name} has no zero-shot recall; the protocol tang has")

        names = truth.vocabulary
        self._with_is = self._protocol.attributes_as_relations and bool(names.attributes)
        names = vocabulary_with_is(names) if self._with_is else names
        # The truth's ids come first and stay as they are, so only predictions are renumbered.
        self._names = names.union(vocabulary_with_is(vocabulary) if self._with_is else vocabulary)
        self.settings = Settings(
            mode=mode,
            cutoffs=sorted({int(x) for x in k or self._protocol.cutoffs}),
            names=names,
            per_predicate=per_predicate,
            is_zero_shot=zero_shot_test(names, train, zero_shot),
        )
        # Images are numbered by id, so that the order of neither file breaks a tie.
        ordered = sorted(truth.positions, key=lambda image_id: (len(image_id), image_id))
        self._numbers = {image_id: number for number, image_id in enumerate(ordered)}
        self.reset()

    def reset(self) -> None:
        self._tally = Tally()
        # Graphs with probabilities and graphs without are scored in separate chunks.
        self._waiting: tuple[list, list] = ([], [])
        self._waiting_rows = 0

    @property
    def image_ids(self) -> dict[str, int]:
        """The images that were added, and the `position` of each."""
        return self._tally.image_ids

    def add(self, prediction: SceneGraph, truth: SceneGraph | None, position: int = 0) -> None:
        """Add an image that has not been added. `truth` is its true graph, if there is one."""
        self._tally.image_ids[prediction.image_id] = position
        if truth is not None or self._protocol.counts_strays:
            self._enqueue(truth, prediction)

    def _enqueue(self, truth: SceneGraph | None, prediction: SceneGraph | None) -> None:
        number = -1 if truth is None else self._numbers[truth.image_id]
        if truth is not None:
            if truth.normalized and self._protocol.needs_pixels:
                raise InputError(
                    f"{self.name} needs boxes in pixels, and those of image {truth.image_id!r} in "
                    f"{self._truth.path} are normalised; use sg-benchmark-oi or oi-official"
                )
            if self._protocol.refuses_inverted_boxes:
                with located(f"image {truth.image_id!r} of {self._truth.path}"):
                    _refuse_inverted(truth)
            if prediction is not None:
                prediction = prediction.in_units_of(truth)
            truth = with_is_rows(truth, self._names) if self._with_is else truth
        if prediction is not None:
            if self._protocol.refuses_inverted_boxes:
                _refuse_inverted(prediction)
            renumber = with_is_rows if self._with_is else SceneGraph.with_vocabulary
            prediction = renumber(prediction, self._names)
        truth, prediction = truth or _EMPTY, prediction or _EMPTY
        waiting = self._waiting[prediction.predicate_probs is None]
        waiting.append((truth, prediction, number))
        self._waiting_rows += len(prediction.pairs) + len(prediction.predicates) // 4
        if len(waiting) >= _CHUNK_IMAGES or self._waiting_rows >= _CHUNK_ROWS:
            self._flush()

    def _flush(self) -> None:
        for waiting in filter(None, self._waiting):
            truth, predicted, numbers = zip(*waiting)
            chunk = Chunk(Graphs(truth), Graphs(predicted), np.array(numbers), self._names)
            self._protocol.count(chunk, self.settings, self._tally)
            score_warnings.inspect(chunk, self.settings, self._protocol.needs_pixels, self._tally)
            self._tally.counts["true relations"] += len(chunk.truth.triplets)
            waiting.clear()
        self._waiting_rows = 0

    def take_tally(self) -> Tally:
        """All that is known of the images added so far, which this scorer then forgets."""
        self._flush()
        tally = self._tally
        self.reset()
        return tally

    def merge(self, tally: Tally) -> None:
        """Add the images of another scorer's `take_tally`."""
        self._tally.merge(tally)

    def _whole_tally(self) -> tuple[Tally, list[str]]:
        """With an empty prediction for each image that was not added, and the ids of those."""
        if not self._numbers:
            raise InputError(f"{self._truth.path}: the ground truth has no image")
        missing = [image_id for image_id in self._numbers if image_id not in self.image_ids]
        for image_id in missing:
            self._enqueue(self._truth.get(image_id), None)
        return self.take_tally(), missing

    def figures(self) -> dict[str, Metric]:
        """In place of `result`: each figure as a function of the images' weights."""
        return self._protocol.metrics(self._whole_tally()[0], self.settings)

    def result(self, ci: bool = False, seed: int = 0) -> dict[str, Any]:
        """The content of metrics.json."""
        (tally, missing), images = self._whole_tally(), len(self._numbers)
        metrics = self._protocol.metrics(tally, self.settings)
        weights = np.ones(images + 1)
        values = {key: metric(weights) for key, metric in metrics.items()}
        if not tally.counts["true relations"]:
            values.update(
                {k: None for k in values if not k.startswith(("objects/", "attributes/"))}
            )
        result = {
            "protocol": self.name,
            "mode": self.settings.mode,
            "metrics": values,
            "images": images,
            "images_skipped": tally.counts["skipped"],
            "images_without_prediction": len(missing),
            "images_not_in_truth": len(tally.image_ids) - (images - len(missing)),
            "warnings": score_warnings.warnings(tally, self.settings, self._predicted_names),
        }
        if ci:
            keys = [
                key.format(k=k) for key in self._protocol.headline for k in self.settings.cutoffs
            ]
            headline = {key: metrics[key] for key in keys if values[key] is not None}
            result["intervals"] = bootstrap(headline, images, seed)
            result["bootstrap"] = {"level": 0.95, "samples": BOOTSTRAP_SAMPLES, "seed": seed}
        return result


def _refuse_inverted(graph: SceneGraph) -> None:
    for index in np.flatnonzero((graph.boxes[:, 2:] < graph.boxes[:, :2]).any(axis=1)):
        raise InputError(f"box {index}, {graph.boxes[index].tolist()}, ends before it starts")
