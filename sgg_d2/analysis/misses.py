"""Why each true triplet of an image was missed. docs/analysis.md defines the causes."""

from dataclasses import dataclass

import numpy as np

from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, true_graphs
from ..graph import SceneGraph
from ..metrics.batch import FlatGraphs, TripletRows
from ..metrics.matching import NEVER, iou
from ..metrics.protocols.base import MIN_IOU
from ..utils.errors import InputError

HIT, NOT_FOUND, WRONG_CLASS, NOT_PROPOSED, WRONG_PREDICATE, TOO_LOW, NOT_IN_FILE = range(7)
CAUSES = (
    "hit",
    "subject or object not found",
    "wrong class",
    "pair not proposed",
    "wrong predicate",
    "ranked too low",
    "pair not in the file",
)


@dataclass
class Verdicts:
    """Of an image's T true triplets and R predicted ones.

    Attributes:
        rows: each predicted pair's best predicate, best first.
        hits: (T, R) bool.
        ranks: (T,) the first row that hits, or NEVER.
        said: (T,) the predicate of the row that lies best on the true pair, or -1.
    """

    rows: TripletRows
    hits: np.ndarray
    ranks: np.ndarray
    said: np.ndarray
    _causes: np.ndarray

    def causes(self, k: int) -> np.ndarray:
        """(T,) indices into CAUSES, when the best `k` rows count."""
        return np.where(self.ranks < k, HIT, self._causes)


def overlaps(a: np.ndarray, b: np.ndarray, extra: int) -> np.ndarray:
    """(len(a), len(b)) IoU."""
    return iou(a.repeat(len(b), axis=0), np.tile(b, (len(a), 1)), extra).reshape(len(a), len(b))


def ranked_rows(prediction: SceneGraph) -> TripletRows:
    rows = FlatGraphs([prediction]).best_per_pair
    return rows[np.argsort(-rows.scores, kind="stable")]


def judge(truth: SceneGraph, prediction: SceneGraph, limit: int | None) -> Verdicts:
    """Hits are those of the graph-constrained recalls. `limit` is `Run.limit`."""
    boxes, extra = _true_boxes(truth)
    overlap = overlaps(boxes, prediction.boxes, extra)
    same_class = truth.labels[:, None] == prediction.labels
    right = overlap * same_class
    rows, (s, o, predicates) = ranked_rows(prediction), truth.relations.T
    fit = np.minimum(right[s][:, rows.subjects], right[o][:, rows.objects])
    placed = fit >= MIN_IOU
    hits = placed & (predicates[:, None] == rows.predicates) & (rows.scores > 0)

    def both(matches: np.ndarray) -> np.ndarray:
        """Two ends need two boxes."""
        passing = matches >= MIN_IOU
        enough = ((passing[s] | passing[o]).sum(axis=1) > 1) | (s == o)
        return passing[s].any(axis=1) & passing[o].any(axis=1) & enough

    count = len(prediction.boxes)
    whole = limit == 0 or len(rows) >= count * (count - 1)
    tests = hits.any(axis=1), placed.any(axis=1), both(right), both(overlap)
    absent = NOT_PROPOSED if whole else NOT_IN_FILE
    causes = np.select(tests, [TOO_LOW, WRONG_PREDICATE, absent, WRONG_CLASS], NOT_FOUND)
    ranks, said = np.full(len(s), NEVER), np.full(len(s), -1)
    if len(rows):
        ranks = np.where(tests[0], hits.argmax(axis=1), ranks)
        said = np.where(tests[1], rows.predicates[fit.argmax(axis=1)], said)
    return Verdicts(rows, hits, ranks, said, causes)


def has_phrases(truth: SceneGraph, prediction: SceneGraph) -> np.ndarray:
    """(T,): whether two boxes of the right classes have each true triplet's union."""
    (boxes, extra), same_class = _true_boxes(truth), truth.labels[:, None] == prediction.labels
    ends = truth.relations[:, :2]
    found = [_has_phrase(boxes[x], prediction.boxes, same_class[x], extra) for x in ends]
    return np.array(found, dtype=bool)


def _true_boxes(truth: SceneGraph) -> tuple[np.ndarray, int]:
    """As the protocols see them, and what those add to each side."""
    return (truth.boxes, 0) if truth.normalized else (FlatGraphs([truth]).clipped_boxes, 1)


def _has_phrase(ends: np.ndarray, boxes: np.ndarray, fitting: np.ndarray, extra: int) -> bool:
    """`fitting` (2, N) marks the `boxes` that have the subject's class, and the object's."""
    candidates = fitting[0][:, None] & fitting[1]
    np.fill_diagonal(candidates, False)
    pairs = np.concatenate([ends[None], boxes[np.argwhere(candidates)]])
    unions = np.hstack([pairs[:, :, :2].min(axis=1), pairs[:, :, 2:].max(axis=1)])
    return bool((overlaps(unions[:1], unions[1:], extra) >= MIN_IOU).any())


@dataclass
class Judged:
    """Each array has an entry for each true triplet. See `Verdicts` and `has_phrases`.

    Attributes:
        pairs: a number that triplets share if they are on the same pair of the same image.
    """

    run: Run
    predicates: np.ndarray
    pairs: np.ndarray
    causes: np.ndarray
    said: np.ndarray
    phrases: np.ndarray

    @property
    def said_a_truth(self) -> np.ndarray:
        """Whether the pair's best predicate is one of its true ones, if not this one."""
        return np.isin(self.pairs, self.pairs[self.said == self.predicates])


def judge_all(truth: SceneGraphDataset, run: Run, k: int) -> Judged:
    columns, start = [], 0
    for true in true_graphs(truth):
        if len(true.predicates):
            found = judge(true, prediction := run.of(true), run.limit)
            pairs, phrases = true.triplet_pairs + start, has_phrases(true, prediction)
            columns.append((true.predicates, pairs, found.causes(k), found.said, phrases))
            start += len(true.pairs)
    if not columns:
        raise InputError(f"{truth.path} has no relation to recall")
    return Judged(run, *map(np.concatenate, zip(*columns)))
