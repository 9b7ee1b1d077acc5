"""Getting predictions into a Scorer, from one process or from several."""

import gc
import multiprocessing
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tqdm import tqdm

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..utils.errors import InputError
from .scorer import Scorer
from .tally import Tally

_SHARD = 512  # images in one worker's task
_job: Callable[[range], Tally]  # in a worker


def feed(
    scorer: Scorer,
    truth: SceneGraphDataset,
    predictions: Iterable[SceneGraph],
    workers: int,
    progress: bool,
) -> Collection[str]:
    """Add every prediction, and return their image ids."""
    bar = partial(tqdm, unit=" images", delay=1, leave=False, disable=not progress or None)
    if not isinstance(predictions, SceneGraphDataset):
        _add(scorer, truth, enumerate(bar(predictions)), "prediction {}".format)
        return scorer.image_ids

    shards = [range(len(predictions))[i : i + _SHARD] for i in range(0, len(predictions), _SHARD)]
    total = Tally()
    with bar(total=len(predictions)) as shown:
        for tally in _map(partial(_score_shard, scorer, truth, predictions), shards, workers):
            for image_id in filter(total.image_ids.__contains__, tally.image_ids):
                first, again = total.image_ids[image_id], tally.image_ids[image_id]
                raise _repeated(image_id, first, again, predictions.place)
            total.merge(tally)
            shown.update(len(tally.image_ids))
    scorer.merge(total)
    return scorer.image_ids


def _repeated(image_id: str, first: int, again: int, place: Callable[[int], str]) -> InputError:
    return InputError(f"{place(again)}: image id {image_id!r} is already used at {place(first)}")


def _add(
    scorer: Scorer,
    truth: SceneGraphDataset,
    graphs: Iterable[tuple[int, SceneGraph]],
    place: Callable[[int], str],
) -> None:
    for index, graph in graphs:
        if graph.image_id in scorer.image_ids:
            raise _repeated(graph.image_id, scorer.image_ids[graph.image_id], index, place)
        true_graph = truth.get(graph.image_id)
        try:  # not `located`, which would look up every row's place
            scorer.add(graph, true_graph, index)
        except InputError as error:
            raise InputError(f"{place(index)}: {error}") from None


def _score_shard(
    scorer: Scorer, truth: SceneGraphDataset, predictions: SceneGraphDataset, shard: range
) -> Tally:
    _add(scorer, truth, ((index, predictions[index]) for index in shard), predictions.place)
    return scorer.take_tally()


def _map(job: Callable[[range], Tally], shards: list[range], workers: int) -> Iterator[Tally]:
    """The shards' tallies, in order, so that the first error in the file is the one reported."""
    workers = min(workers, len(shards) // 2)
    if workers < 2 or sys.platform != "linux":  # only a forked worker starts at no cost
        yield from map(job, shards)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (job,))
    try:
        yield from pool.map(_run, shards)
    finally:
        pool.shutdown(cancel_futures=True)


def _start(job: Callable[[range], Tally]) -> None:
    global _job
    _job = job
    # Parsing makes many short-lived tuples and no cycles, so collecting them is wasted time.
    gc.freeze()
    gc.set_threshold(100_000)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, once


def _run(shard: range) -> Tally:
    return _job(shard)
