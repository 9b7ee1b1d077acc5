"""Score a stream of images under a named protocol, in one process or in several."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..graph.boxes import is_inverted
from ..graph.dataset import SceneGraphDataset, unify_vocabulary
from ..graph.renaming import attributes_to_triplets, vocabulary_with_is
from ..graph.scene_graph import MODES, SceneGraph, at_size
from ..graph.vocabulary import Vocabulary
from ..io.joining import ImageName, image_names, on_images_of
from ..io.runs import check_shared_images, triplet_limit
from ..utils.errors import InputError, brief, check_choice, located
from ..utils.system import exit_with_parent
from .matching import FlatGraphs, ScoringBatch, TripletMatches
from .open_vocabulary import NovelNames, count_novel, novel_ids, novel_metrics
from .protocols import PROTOCOLS
from .protocols.base import Settings
from .protocols.tang import zero_shot_test
from .report import BOX_METRICS, count_suspect_images, warning_messages
from .statistics import Accumulator, Metric, undefined

# A batch ends when it reaches either limit, which bounds the memory that matching takes.
_BATCH_IMAGES = 128
_BATCH_ROWS = 20_000
_SHARD = 512  # The number of images in one task of a worker.
_READ_AT_ONCE = 16
_EMPTY = SceneGraph.empty()

_ShardJob = Callable[[list[int]], Accumulator]  # Scores the predictions in the given rows.
_worker_job: _ShardJob  # Set in worker processes only.


class PreparedImage(NamedTuple):
    """One image's graphs as the protocol sees them.

    Attributes:
        number: The image's number in the whole dataset, or -1 if the ground truth lacks it.
        is_scaled: Whether the prediction stated another image size than the ground truth.
    """

    truth: SceneGraph
    prediction: SceneGraph
    number: int
    is_scaled: bool

    @property
    def has_probs(self) -> bool:
        """Whether the prediction has predicate probabilities."""
        return self.prediction.predicate_probs is not None

    @property
    def num_rows(self) -> int:
        """A measure of the memory that matching this image takes."""
        return len(self.prediction.pairs) + len(self.prediction.predicates) // 4


def in_batches(images: Iterable[PreparedImage]) -> Iterator[list[PreparedImage]]:
    """Split images, in their order, into lists that `Scorer.match` takes."""
    batch: list[PreparedImage] = []
    num_rows = 0
    for image in images:
        is_full = len(batch) >= _BATCH_IMAGES or num_rows >= _BATCH_ROWS
        if batch and (is_full or image.has_probs != batch[0].has_probs):
            yield batch
            batch = []
            num_rows = 0
        batch.append(image)
        num_rows += image.num_rows
    if batch:
        yield batch


class Scores(NamedTuple):
    """Each metric as a function of image weights, and the result that `evaluate` returns."""

    metrics: dict[str, Metric]
    result: dict[str, Any]


class Scorer:
    """Scores predictions as they come, and keeps only a few numbers about their matches.

    Call `add` for each image, and then `finish`, which leaves the scorer empty.

    Args:
        truth: The ground truth. Images are matched to it by id, and classes by name.
        vocabulary: The vocabulary of the predictions.
        protocol, mode, k, train, zero_shot, novel, threshold, labelled_subjects: As in `evaluate`.
        settings: Other fields of Settings.
    """

    def __init__(
        self,
        truth: SceneGraphDataset,
        vocabulary: Vocabulary,
        protocol: str | None = None,
        mode: str = "sgdet",
        *,
        k: Sequence[int] | None = None,
        train: Iterable[SceneGraph] | None = None,
        zero_shot: Iterable[Sequence[str]] | None = None,
        novel: NovelNames | None = None,
        threshold: float | None = None,
        labelled_subjects: bool = False,
        **settings: Any,
    ) -> None:
        self.name = protocol or truth.default_protocol
        check_choice("the protocol", self.name, PROTOCOLS)
        check_choice("the mode", mode, MODES)
        if not all(isinstance(x, (int, np.integer)) and 0 < x < 2**31 for x in k or ()):
            raise InputError(f"cut-offs must be positive whole numbers, not {brief(k)}")
        if self.name != "tang" and (train is not None or zero_shot is not None):
            raise InputError(f"{self.name} has no zero-shot recall; use the protocol tang")
        self._options = protocol_options(self.name, threshold, labelled_subjects)
        self._protocol = PROTOCOLS[self.name]
        self._truth = truth

        gt_vocabulary = truth.vocabulary
        self._with_is = self._protocol.attributes_as_relations and bool(gt_vocabulary.attributes)
        if self._with_is:
            gt_vocabulary = vocabulary_with_is(gt_vocabulary)
            vocabulary = vocabulary_with_is(vocabulary)
        # The ground truth's ids come first and do not change, so only predictions are renumbered.
        self._vocabulary = gt_vocabulary.union(vocabulary)
        self.settings = Settings(
            mode=mode,
            cutoffs=sorted({int(x) for x in k or self._protocol.cutoffs}),
            vocabulary=gt_vocabulary,
            pred_vocabulary=vocabulary,
            is_zero_shot=zero_shot_test(gt_vocabulary, train, zero_shot),
            novel=novel_ids(novel, truth) if novel else {},
            **self._options,
            **settings,
        )
        # Images are numbered by id, so that ties do not depend on the order of either file.
        ordered = sorted(truth.positions, key=lambda image_id: (len(image_id), image_id))
        self._image_numbers = {image_id: number for number, image_id in enumerate(ordered)}
        self.reset()

    @classmethod
    def for_file(
        cls, truth: SceneGraphDataset, predictions: SceneGraphDataset, *args: Any, **options: Any
    ) -> "Scorer":
        """Return a scorer with the settings that follow from a file of predictions."""
        options["triplets_per_image"] = triplet_limit(predictions)
        # Only a test states its mode. Any other file holds the triplets that its model returned.
        options["every_predicate"] = predictions.mode is not None
        options["from_answers"] = predictions.answers is not None
        scorer = cls(truth, predictions.vocabulary, *args, **options)
        if predictions.unusable_boxes and PROTOCOLS[scorer.name].uses_boxes:
            raise InputError(f"{predictions.path}: {predictions.unusable_boxes}")
        return scorer

    def reset(self) -> None:
        """Forget all images that were added."""
        self._state = Accumulator()
        self._queue: list[PreparedImage] = []
        self._queued_rows = 0

    @property
    def image_ids(self) -> dict[str, int]:
        """The id of each image that was added, and the order in which it came."""
        return self._state.image_ids

    def add(self, prediction: SceneGraph, truth: SceneGraph | None) -> None:
        """Add an image's prediction. `truth` is its ground-truth graph, or None if it has none."""
        if (first := self.image_ids.get(prediction.image_id)) is not None:
            raise InputError(
                f"image id {prediction.image_id!r} is already used at prediction {first}"
            )
        self.image_ids[prediction.image_id] = len(self.image_ids)
        if truth is not None or self._protocol.counts_unknown_images:
            self._enqueue(truth, prediction)

    def prepare(self, truth: SceneGraph | None, prediction: SceneGraph | None) -> PreparedImage:
        """Check an image's graphs, and bring them to one vocabulary, size and unit.

        A graph that is None becomes an empty one. The scorer does not change.
        """
        number = -1 if truth is None else self._image_numbers[truth.image_id]
        is_scaled = False
        if truth is not None:
            if truth.normalized and self._protocol.needs_pixels:
                raise InputError(
                    f"{self.name} needs boxes in pixels, but those of image {truth.image_id!r} in "
                    f"{self._truth.path} are normalised; use sg-benchmark-oi or oi-official"
                )
            if self._protocol.refuses_inverted_boxes:
                with located(f"image {truth.image_id!r} of {self._truth.path}"):
                    _check_not_inverted(truth)
            if prediction is not None:
                scaled = at_size(prediction, truth.width, truth.height)
                is_scaled = scaled is not prediction
                prediction = scaled.in_units_of(truth)
            truth = attributes_to_triplets(truth, self._vocabulary) if self._with_is else truth
        if prediction is not None:
            if self._protocol.refuses_inverted_boxes:
                _check_not_inverted(prediction)
            renumber = attributes_to_triplets if self._with_is else SceneGraph.with_vocabulary
            prediction = renumber(prediction, self._vocabulary)
        return PreparedImage(truth or _EMPTY, prediction or _EMPTY, number, is_scaled)

    def match(self, images: Sequence[PreparedImage], state: Accumulator) -> TripletMatches:
        """Match one image, or a list from `in_batches`, and add the outcome to `state`."""
        gt_graphs, pred_graphs, numbers, is_scaled = zip(*images)
        gt, pred = FlatGraphs(gt_graphs), FlatGraphs(pred_graphs)
        batch = ScoringBatch(gt, pred, np.array(numbers), self._vocabulary)
        matches = self._protocol.count(batch, self.settings, state)
        state.counts.update({"scaled": sum(is_scaled), "gt triplets": len(gt.triplets)})
        count_suspect_images(batch, self.settings, self._protocol, state)
        if not self._protocol.recall_is_pooled:
            state.counts["skipped"] += len(batch) - len(np.unique(matches.matcher.gt_rows.image))
        if self.settings.novel:
            count_novel(matches, self.settings, state)
        return matches

    def _enqueue(self, truth: SceneGraph | None, prediction: SceneGraph | None) -> None:
        self._queue.append(self.prepare(truth, prediction))
        self._queued_rows += self._queue[-1].num_rows
        if len(self._queue) >= _BATCH_IMAGES or self._queued_rows >= _BATCH_ROWS:
            self._flush()

    def _flush(self) -> None:
        for images in in_batches(sorted(self._queue, key=lambda image: image.has_probs)):
            self.match(images, self._state)
        self._queue.clear()
        self._queued_rows = 0

    def take_accumulator(self) -> Accumulator:
        """Return the accumulator of the images added so far, and reset the scorer."""
        self._flush()
        state = self._state
        self.reset()
        return state

    def merge(self, state: Accumulator) -> None:
        """Add the images of another scorer's `take_accumulator`."""
        self._state.merge(state)

    def finish(self) -> Scores:
        """Score an empty prediction for each image that was not added, and compute the metrics."""
        num_images = len(self._image_numbers)
        if not num_images:
            raise InputError(f"{self._truth.path}: the ground truth has no image")
        missing = [image_id for image_id in self._image_numbers if image_id not in self.image_ids]
        for image_id in missing:
            self._enqueue(self._truth.get(image_id), None)
        state = self.take_accumulator()
        metrics = self._protocol.metrics(state, self.settings)
        if self.settings.novel:
            metrics |= novel_metrics(state, self.settings, self._protocol)
        if not state.counts["gt triplets"]:  # Then only the metrics of boxes are defined.
            metrics |= {key: undefined for key in metrics if not key.startswith(BOX_METRICS)}
        weights = np.ones(num_images + 1)
        warnings = warning_messages(state, self.settings, self._protocol)
        result = {
            "protocol": self.name,
            "mode": self.settings.mode,
            **self._options,
            "metrics": {key: metric(weights) for key, metric in metrics.items()},
            "images": num_images,
            "images_skipped": state.counts["skipped"],
            "images_without_prediction": len(missing),
            "images_not_in_truth": len(state.image_ids) - (num_images - len(missing)),
            "warnings": [*self._truth.notes, *warnings],
        }
        return Scores(metrics, result)


def protocol_options(
    protocol: str, threshold: float | None = None, labelled_subjects: bool = False
) -> dict[str, Any]:
    """Check the options that only some protocols take, and return those that this one takes."""
    given: dict[str, Any] = {"labelled_subjects": True} if labelled_subjects else {}
    if threshold is not None:
        if not (isinstance(threshold, Real) and 0 <= float(threshold) <= 1):
            raise InputError(f"the threshold must be a number from 0 to 1, not {brief(threshold)}")
        given["threshold"] = float(threshold)
    for name in sorted(given.keys() - PROTOCOLS[protocol].options):
        raise InputError(f"{protocol} has no option {name}; use the protocol ap")
    return {**PROTOCOLS[protocol].options, **given}


def _check_not_inverted(graph: SceneGraph) -> None:
    for index in np.flatnonzero(is_inverted(graph.boxes)):
        raise InputError(f"box {index}, {graph.boxes[index].tolist()}, ends before it starts")


def score_predictions(
    truth: SceneGraphDataset,
    predictions: Iterable[SceneGraph],
    protocol: str | None,
    mode: str | None,
    *,
    workers: int = 1,
    progress: bool = False,
    **options: Any,
) -> Scores:
    """Score a dataset or any graphs. `options` go to Scorer, and the rest is as in `evaluate`."""
    progress_bar = partial(tqdm, unit=" images", delay=1, leave=False, disable=not progress or None)
    notes, answers = [], None
    if isinstance(predictions, SceneGraphDataset):
        predictions = on_images_of(truth, predictions)
        check_shared_images(truth, predictions.positions, predictions.path)
        if mode and predictions.mode and mode != predictions.mode:
            raise InputError(
                f"{predictions.path}: these are {predictions.mode} predictions, not {mode}"
            )
        mode = mode or predictions.mode
        notes = [note for note in predictions.notes if note not in truth.notes]
        answers = predictions.answers
        scorer = Scorer.for_file(truth, predictions, protocol, mode or "sgdet", **options)
        shards = _split(list(predictions.positions.values()), _SHARD)
        # Each shard empties `scorer`, so the total is kept apart until all are done.
        total = Accumulator()
        with progress_bar(total=len(predictions.positions)) as bar:
            job = partial(_score_shard, scorer, truth, predictions)
            for state in _map_shards(job, shards, workers):
                total.merge(state)
                bar.update(len(state.image_ids))
        scorer.merge(total)
    else:
        vocabulary, graphs = unify_vocabulary(predictions, None, fallback=truth.vocabulary)
        scorer = Scorer(truth, vocabulary, protocol, mode or "sgdet", **options)
        for index, graph in enumerate(_with_checked_files(progress_bar(graphs), truth)):
            with located(f"prediction {index}"):
                scorer.add(graph, truth.get(graph.image_id))
        check_shared_images(truth, scorer.image_ids, "the predictions")
    if not (mode or answers):
        notes.append("the predictions state no mode, so they are scored as sgdet")
    scores = scorer.finish()
    scores.result["warnings"] += notes
    scores.result.update({"answers": answers} if answers else {})
    return scores


def _with_checked_files(
    graphs: Iterable[SceneGraph], truth: SceneGraphDataset
) -> Iterator[SceneGraph]:
    """Yield `graphs`, and raise at one with the id of one image and the file of another."""
    ids_by_file = None
    for graph in graphs:
        index = truth.positions.get(graph.image_id)
        if index is not None and graph.image_path:
            file = ImageName("", graph.image_path).file_name
            if file != ImageName(graph.image_id, truth.image_path_at(index)).file_name:
                ids_by_file = ids_by_file or {x.file_name: x.id for x in image_names(truth)}
                if file in ids_by_file:
                    raise InputError(
                        f"the prediction for image {graph.image_id!r} names {graph.image_path}, "
                        f"which is the file of image {ids_by_file[file]!r}"
                    )
        yield graph


def _split(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _score_shard(
    scorer: Scorer, truth: SceneGraphDataset, predictions: SceneGraphDataset, shard: list[int]
) -> Accumulator:
    # Taking several images through each step keeps that step's code in the processor's caches.
    for rows in _split(shard, _READ_AT_ONCE):
        graphs = [predictions[row] for row in rows]
        gt_graphs = [truth.get(graph.image_id) for graph in graphs]
        for row, graph, gt_graph in zip(rows, graphs, gt_graphs):
            try:  # `located` would look up the place of every row, and not only of a bad one.
                scorer.add(graph, gt_graph)
            except InputError as error:
                raise InputError(f"{predictions.place(row)}: {error}") from None
    return scorer.take_accumulator()


def _map_shards(job: _ShardJob, shards: list[list[int]], workers: int) -> Iterator[Accumulator]:
    """Yield the shards' results in order, so that the file's first error is the one reported."""
    workers = min(workers, len(shards) // 2)
    if workers < 2 or sys.platform != "linux":  # Only a forked worker starts at no cost.
        yield from map(job, shards)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _init_worker, (job,))
    try:
        yield from pool.map(_run_worker_job, shards)
    except BrokenProcessPool:
        raise InputError(
            "a worker process has died, usually for lack of memory; try --workers 1"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(job: _ShardJob) -> None:
    global _worker_job
    _worker_job = job
    # Parsing makes many short-lived tuples and no cycles, so collecting them is wasted time.
    gc.freeze()
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent alone reports Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()


def _run_worker_job(shard: list[int]) -> Accumulator:
    return _worker_job(shard)
