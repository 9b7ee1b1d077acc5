"""Match predictions to ground-truth items (triplets, boxes or attributes), in float64.

The graphs of many images are held as flat arrays, so that one numpy call serves them all. Labels
are compared first, so that overlaps are computed only for the few rows whose labels agree.

Shapes: I images, N boxes, P pairs, R triplets, A attributes, K predicates. N, P, R and A are
totals over the I images, and box and pair indices count from 0 through the whole batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..graph.boxes import iou
from ..graph.scene_graph import SceneGraph, triplet_scores
from ..graph.vocabulary import Vocabulary

MIN_IOU = 0.5
BOX_TOLERANCE = 2.0  # in pixels; other codebases round given boxes, or scale them there and back
NEVER = np.iinfo(np.int32).max  # The rank of a ground-truth item that no prediction hits.


@dataclass
class TripletRows:
    """Triplets as columns of equal length, grouped by image.

    Attributes:
        image: The index of each triplet's image in the batch.
        subjects, objects: Indices into the batch's boxes.
        predicates: Predicate ids.
        scores: Triplet scores.
    """

    image: np.ndarray
    subjects: np.ndarray
    objects: np.ndarray
    predicates: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.image)

    def __getitem__(self, rows: np.ndarray) -> "TripletRows":
        return TripletRows(*(column[rows] for column in vars(self).values()))

    def merged_with(self, other: "TripletRows") -> "TripletRows":
        """Return these rows and the `other` ones, grouped by image."""
        if not len(other):
            return self
        rows = TripletRows(*map(np.concatenate, zip(vars(self).values(), vars(other).values())))
        return rows[np.argsort(rows.image, kind="stable")]

    def distinct_rows(self) -> np.ndarray:
        """Return the row with the highest score for each combination of boxes and predicate."""
        return argmin_per_group(
            row_keys(self.subjects, self.objects, self.predicates), -self.scores
        )


class FlatGraphs:
    """Several graphs, with each of their arrays concatenated in the order of the images.

    Attributes:
        boxes, labels: (N, 4) and (N,). They are copies, so writing to them changes no graph.
        scores: (N,) the score of each box, or 1 where its graph has no scores.
        box_counts, box_starts: (I,) each image's number of boxes, and the index of its first.
        box_image, pair_image: (N,) and (P,) the image of each box, and of each pair.
        pair_starts: (I + 1,) the index of each image's first pair, followed by P.
        pairs: (P, 2) the box indices of each pair's subject and object.
    """

    def __init__(self, graphs: Sequence[SceneGraph]) -> None:
        self.graphs = graphs
        self.boxes = self._concatenate("boxes")
        self.labels = self._concatenate("labels")
        self.scores = self._scores("scores", "labels")
        self.box_counts = np.array([len(graph.labels) for graph in graphs])
        self.box_starts = np.cumsum(self.box_counts) - self.box_counts
        self.box_image = self._image_of("labels")
        self.pair_image = self._image_of("pairs")
        self.pair_starts = np.searchsorted(self.pair_image, np.arange(len(graphs) + 1))
        self.pairs = self._concatenate("pairs") + self.box_starts[self.pair_image, None]

    def _concatenate(self, field: str) -> np.ndarray:
        return np.concatenate([getattr(graph, field) for graph in self.graphs])

    def _image_of(self, field: str) -> np.ndarray:
        """Return the image index of each entry of `field`."""
        counts = [len(getattr(graph, field)) for graph in self.graphs]
        return np.repeat(np.arange(len(counts)), counts)

    def _scores(self, field: str, length_field: str, default: float = 1.0) -> np.ndarray:
        """Concatenate `field`. A graph without it gives `default` per entry of `length_field`."""
        parts = [getattr(graph, field) for graph in self.graphs]
        lengths = (len(getattr(graph, length_field)) for graph in self.graphs)
        if all(part is None for part in parts):
            return np.full(sum(lengths), default)
        return np.concatenate(
            [np.full(n, default) if part is None else part for part, n in zip(parts, lengths)]
        )

    @cached_property
    def clipped_boxes(self) -> np.ndarray:
        """(N, 4) the boxes clipped to width - 1 and height - 1, where the image size is known."""
        sizes = np.array([(g.width or np.nan, g.height or np.nan) * 2 for g in self.graphs])
        limits = sizes[self.box_image] - 1
        return np.where(np.isnan(limits), self.boxes, np.minimum(self.boxes.clip(min=0), limits))

    @cached_property
    def probs(self) -> np.ndarray | None:
        """(P, K) the predicate probabilities without the background, or None if there are none.

        Either all graphs that have pairs must have probabilities, or none of them.
        """
        parts = [graph.predicate_probs for graph in self.graphs if len(graph.pairs)]
        if not parts or parts[0] is None or parts[0].shape[1] == 1:
            return None
        return np.concatenate([part[:, :-1] for part in parts if part is not None])

    @cached_property
    def triplet_pairs(self) -> np.ndarray:
        """(R,) the pair of each stored triplet."""
        return self._concatenate("triplet_pairs") + self.pair_starts[self._image_of("predicates")]

    def rows(self, pairs: np.ndarray, predicates: np.ndarray, scores: np.ndarray) -> TripletRows:
        """Return the triplets with these indices into `self.pairs`, predicates and scores."""
        subjects, objects = self.pairs[pairs].T
        return TripletRows(self.pair_image[pairs], subjects, objects, predicates, scores)

    @cached_property
    def triplets(self) -> TripletRows:
        """The triplets as they are stored. A missing score is computed by `triplet_scores`."""
        pairs = self.triplet_pairs
        predicates = self._concatenate("predicates")
        scores = self._scores("triplet_scores", "predicates", default=np.nan)
        missing = np.isnan(scores)
        if missing.any():
            probs = None if self.probs is None else self.probs[pairs, predicates]
            computed = triplet_scores(self.scores, self.pairs[pairs], probs)
            scores = np.where(missing, computed, scores)
        return self.rows(pairs, predicates, scores)

    @cached_property
    def best_per_pair(self) -> TripletRows:
        """One triplet for each pair, which is what the graph constraint allows.

        With `probs`, row i is pair i with its most probable predicate. Without, each pair is
        represented by its stored triplet with the highest score, or the first of several.
        """
        if self.probs is None:
            return self.triplets[argmin_per_group(self.triplet_pairs, -self.triplets.scores)]
        best = self.probs.argmax(axis=1)
        scores = triplet_scores(self.scores, self.pairs, self.probs[np.arange(len(best)), best])
        subjects, objects = self.pairs.T
        return TripletRows(self.pair_image, subjects, objects, best, scores)

    @cached_property
    def triplets_or_pairs(self) -> TripletRows:
        """The stored triplets, and `best_per_pair` in the images that store only pairs."""
        triplet_counts = np.bincount(self.triplets.image, minlength=len(self.graphs))
        pairs_only = triplet_counts[self.pair_image] == 0
        if self.probs is None or not pairs_only.any():
            return self.triplets
        return self.triplets.merged_with(self.best_per_pair[pairs_only])

    @cached_property
    def attributes(self) -> TripletRows:
        """The attributes, as triplets from a box to itself. A missing score is 1."""
        image = self._image_of("attributes")
        boxes, ids = self._concatenate("attributes").T
        boxes = boxes + self.box_starts[image]
        scores = self._scores("attribute_scores", "attributes")
        return TripletRows(image, boxes, boxes, ids, scores)


@dataclass
class ScoringBatch:
    """The ground truth and the predictions of the same images, in one vocabulary and one unit.

    Attributes:
        image_numbers: (I,) each image's number in the whole dataset, or -1 if the ground truth
            lacks the image.
        vocabulary: The ground truth's names, followed by those that only the predictions have.
    """

    gt: FlatGraphs
    pred: FlatGraphs
    image_numbers: np.ndarray
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.image_numbers)

    def count_per_image(self, image: np.ndarray) -> np.ndarray:
        """Return (I,) how often each image index occurs in `image`."""
        return np.bincount(image, minlength=len(self))

    def aligned_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the ground-truth and the predicted boxes that correspond one to one.

        These are the boxes of the images that have equally many on both sides.
        """
        same_count = self.gt.box_counts == self.pred.box_counts
        return same_count[self.gt.box_image], same_count[self.pred.box_image]

    def same_pairs(self, gt_rows: TripletRows, pred_rows: TripletRows) -> "Candidates":
        """Join the triplets that have the same two box indices within the same image."""
        max_boxes = max(self.gt.box_counts.max(), self.pred.box_counts.max())

        def keys(graphs: FlatGraphs, rows: TripletRows) -> np.ndarray:
            start = graphs.box_starts[rows.image]
            subjects, objects = rows.subjects - start, rows.objects - start
            return (rows.image * max_boxes + subjects) * max_boxes + objects

        return join(keys(self.gt, gt_rows), keys(self.pred, pred_rows))

    def box_errors(self, gt_rows: np.ndarray, pred_rows: np.ndarray) -> np.ndarray:
        """Return (n,) the largest difference in a coordinate between true and predicted boxes.

        A predicted coordinate may also be that of the true box clipped to its image.
        """
        boxes, gt = self.pred.boxes[pred_rows], self.gt
        errors = np.minimum(abs(boxes - gt.boxes[gt_rows]), abs(boxes - gt.clipped_boxes[gt_rows]))
        return errors.max(axis=1)

    def differs_from_given(self, labels_given: bool) -> np.ndarray:
        """Return a mask of the images whose predicted objects are not the given ones."""
        gt, pred = self.gt, self.pred
        gt_mask, pred_mask = self.aligned_boxes()
        image = gt.box_image[gt_mask]
        tolerance = np.array([0.005 if graph.normalized else BOX_TOLERANCE for graph in gt.graphs])
        relabelled = (pred.labels[pred_mask] != gt.labels[gt_mask]) & labels_given
        changed = (self.box_errors(gt_mask, pred_mask) > tolerance[image]) | relabelled
        differs = (gt.box_counts != pred.box_counts) | (self.count_per_image(image[changed]) > 0)
        return differs & (pred.box_counts > 0) & (self.image_numbers >= 0)


def row_keys(*columns: np.ndarray) -> np.ndarray:
    """Return an integer for each row of these columns of indices, in the order of the rows."""
    return np.ravel_multi_index(columns, [column.max(initial=0) + 1 for column in columns])


def row_mask(rows: np.ndarray | slice, count: int) -> np.ndarray:
    """Return a (count,) mask that is true at the indices `rows`."""
    mask = np.zeros(count, dtype=bool)
    mask[rows] = True
    return mask


class Candidates(NamedTuple):
    """Possible matches: entry i joins ground-truth row `gt[i]` with predicted row `pred[i]`."""

    gt: np.ndarray
    pred: np.ndarray

    def select(self, index: np.ndarray) -> "Candidates":
        """Return the candidates that a mask or an array of positions picks."""
        return Candidates(self.gt[index], self.pred[index])


def join(gt_keys: np.ndarray, pred_keys: np.ndarray) -> Candidates:
    """Pair up all rows with equal keys, ordered by prediction and then by ground-truth row."""
    order = np.argsort(gt_keys, kind="stable")
    distinct, starts, sizes = np.unique(gt_keys[order], return_index=True, return_counts=True)
    if not len(distinct):
        return Candidates(order, order)
    groups = np.searchsorted(distinct, pred_keys).clip(max=len(distinct) - 1)
    pred_rows = np.flatnonzero(distinct[groups] == pred_keys)
    starts = starts[groups[pred_rows]]
    sizes = sizes[groups[pred_rows]]
    offsets = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return Candidates(order[np.repeat(starts, sizes) + offsets], np.repeat(pred_rows, sizes))


def pairwise_iou(a: np.ndarray, b: np.ndarray, extra: int) -> np.ndarray:
    """Return (len(a), len(b)) the IoU of every two boxes. A box is x2 - x1 + `extra` wide."""
    return iou(a.repeat(len(b), axis=0), np.tile(b, (len(a), 1)), extra).reshape(len(a), len(b))


def union_boxes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return (n, 4) the smallest box around each box in `a` and the box in the same row of `b`."""
    return np.hstack([np.minimum(a[:, :2], b[:, :2]), np.maximum(a[:, 2:], b[:, 2:])])


def ranks_in_image(image: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each row's rank within its image, from 0 for the highest score. Ties keep their order.

    `image` must be sorted.
    """
    order = positions = np.arange(len(image))
    # Files often list their rows best first, which saves the sort.
    if ((scores[1:] > scores[:-1]) & (image[1:] == image[:-1])).any():
        order = np.lexsort((-scores, image))
    image_starts = np.searchsorted(image, np.arange(image.max(initial=0) + 1))
    ranks = np.empty_like(positions)
    ranks[order] = positions - image_starts[image]
    return ranks


def argmin_per_group(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the position of the lowest value in each group. A tie goes to the earliest."""
    order = np.lexsort((values, groups))
    return order[np.flatnonzero(np.diff(groups[order], prepend=-1))]


def match_greedily(matches: Candidates, overlaps: np.ndarray, scores: np.ndarray) -> Candidates:
    """Return the matches that are true positives, when no prediction gets a second choice.

    In order of descending score, each prediction takes the ground-truth item that it overlaps
    most. If that item is taken, the prediction is a false positive.

    Args:
        matches: The candidates whose overlap passes the threshold.
        overlaps: The overlap of each of the `matches`.
        scores: The score of every prediction.
    """
    choices = matches.select(argmin_per_group(matches.pred, -overlaps))
    return choices.select(argmin_per_group(choices.gt, -scores[choices.pred]))


@dataclass
class TripletMatcher:
    """Finds the predictions of a batch that have the names and the boxes of a true triplet.

    Attributes:
        gt_rows: The T ground-truth triplets that the protocol counts.
        pred_rows: The R predicted triplets that compete.
        extra: As in `iou`.
        gt_boxes, pred_boxes: The batch's boxes. A protocol may replace them, as by clipped ones.
    """

    batch: ScoringBatch
    gt_rows: TripletRows
    pred_rows: TripletRows
    extra: int

    def __post_init__(self) -> None:
        self.gt_boxes, self.pred_boxes = self.batch.gt.boxes, self.batch.pred.boxes

    @cached_property
    def pred_ranks(self) -> np.ndarray:
        """(R,) each prediction's rank within its image, from 0."""
        return ranks_in_image(self.pred_rows.image, self.pred_rows.scores)

    def box_overlaps(self, gt: np.ndarray, pred: np.ndarray) -> np.ndarray:
        """Return the overlaps of (n,) ground-truth and (n,) predicted boxes, given as indices."""
        return iou(self.gt_boxes[gt], self.pred_boxes[pred], self.extra)

    def _keys(self, rows: TripletRows, labels: np.ndarray, any_predicate: bool) -> np.ndarray:
        """Return an integer per row that encodes its image, its classes and its predicate."""
        names = self.batch.vocabulary
        keys = rows.image * len(names.objects) + labels[rows.subjects]
        keys = keys * len(names.objects) + labels[rows.objects]
        num_ids = max(len(names.predicates), len(names.attributes))
        return keys if any_predicate else keys * num_ids + rows.predicates

    def matches(
        self, *, phrase: bool = False, any_predicate: bool = False
    ) -> tuple[Candidates, np.ndarray]:
        """Return the rows that have the same names and overlap enough, and their overlaps.

        An overlap is the lesser of the subjects' and the objects'. With `phrase`, it is the IoU of
        the two union boxes instead.
        """
        found = join(
            self._keys(self.gt_rows, self.batch.gt.labels, any_predicate),
            self._keys(self.pred_rows, self.batch.pred.labels, any_predicate),
        )
        gt, pred = self.gt_rows[found.gt], self.pred_rows[found.pred]
        if phrase:
            gt_unions = union_boxes(self.gt_boxes[gt.subjects], self.gt_boxes[gt.objects])
            pred_unions = union_boxes(self.pred_boxes[pred.subjects], self.pred_boxes[pred.objects])
            overlaps = iou(gt_unions, pred_unions, self.extra)
        else:
            overlaps = self.box_overlaps(gt.subjects, pred.subjects)
            overlaps = np.minimum(overlaps, self.box_overlaps(gt.objects, pred.objects))
        passing = overlaps >= MIN_IOU
        return found.select(passing), overlaps[passing]

    def hits_with_second_choice(self, *, phrase: bool = False) -> Candidates:
        """Return the matches that are true positives, when a prediction may take a second choice.

        By rank, each prediction takes the triplet that it overlaps most among those still free.
        """
        matches, overlaps = self.matches(phrase=phrase)
        order = np.lexsort((-overlaps, self.pred_ranks[matches.pred]))
        taken_by: dict[int, int] = {}
        used = set()
        for gt_row, pred_row in zip(matches.gt[order].tolist(), matches.pred[order].tolist()):
            if gt_row not in taken_by and pred_row not in used:
                taken_by[gt_row] = pred_row
                used.add(pred_row)
        return Candidates(*np.array(list(taken_by.items()), dtype=np.int64).reshape(-1, 2).T)

    def box_matches(self, *, any_class: bool = False) -> Candidates:
        """Return the boxes that have the same class and overlap enough, the closest first."""
        gt, pred = self.batch.gt, self.batch.pred
        found = join(gt.box_image, pred.box_image)
        if not any_class:
            found = found.select(gt.labels[found.gt] == pred.labels[found.pred])
        overlaps = self.box_overlaps(*found)
        close = np.flatnonzero(overlaps >= MIN_IOU)
        return found.select(close[np.argsort(-overlaps[close], kind="stable")])

    def gt_table(self, hits: Candidates, ranks: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return the "image" number, the "predicate" and the "rank" of each of `gt_rows`.

        A triplet's rank is the best of the predictions that hit it, or NEVER. `ranks` replaces
        `pred_ranks`.
        """
        ranks = self.pred_ranks if ranks is None else ranks
        best = np.full(len(self.gt_rows), NEVER)
        np.minimum.at(best, hits.gt, ranks[hits.pred])
        image = self.batch.image_numbers[self.gt_rows.image]
        return {"image": image, "predicate": self.gt_rows.predicates, "rank": best}


class TripletMatches(NamedTuple):
    """The matches behind a protocol's main recall, on one batch.

    Attributes:
        matcher: The matcher that found them.
        hits: Joins the matcher's `gt_rows` with the `pred_rows` that hit them, at any rank.
        counted: Selects the matcher's `gt_rows` from all of the batch's ground-truth triplets.
        min_score: A prediction with a lower score cannot hit.
    """

    matcher: TripletMatcher
    hits: Candidates
    counted: np.ndarray | slice = slice(None)
    min_score: float = -np.inf

    def gt_table(self) -> dict[str, np.ndarray]:
        """Return `TripletMatcher.gt_table` of the hits."""
        return self.matcher.gt_table(self.hits)
