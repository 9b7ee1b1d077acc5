"""The protocol tang: the recall family of Tang et al.'s Scene-Graph-Benchmark.pytorch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...graph.scene_graph import SceneGraph, triplet_scores
from ...graph.vocabulary import Vocabulary, clean_name
from ...utils.errors import InputError, brief, located
from ..matching import (
    BOX_TOLERANCE,
    NEVER,
    Candidates,
    FlatGraphs,
    ScoringBatch,
    TripletMatcher,
    TripletMatches,
    TripletRows,
    argmin_per_group,
    join,
    ranks_in_image,
)
from ..statistics import Accumulator, Metric, Recall, by_name, mean, undefined
from .base import Protocol, Settings


def zero_shot_test(
    vocabulary: Vocabulary,
    train: Iterable[SceneGraph] | None,
    listed: Iterable[Sequence[str]] | None,
) -> Callable[[tuple[str, ...]], bool] | None:
    """Return a test of whether a triplet's three names are zero-shot, or None without a source.

    Args:
        vocabulary: The ground truth's vocabulary.
        train: A training set. Triplets that it lacks are zero-shot.
        listed: In place of `train`, the zero-shot triplets as (subject, predicate, object) names.
    """
    if train is not None and listed is not None:
        raise InputError("give a training set or a list of zero-shot triplets, not both")
    if train is not None:
        seen: set[tuple[str, ...]] = set()
        for graph in train:
            named = graph if graph.vocabulary else replace(graph, vocabulary=vocabulary)
            seen.update(triplet[:3] for triplet in named.triplets())
        classes, predicates = set(vocabulary.objects), set(vocabulary.predicates)
        if not any(s in classes and p in predicates and o in classes for s, p, o in seen):
            raise InputError("the training set has no triplet with the ground truth's names")
        return lambda names: names not in seen
    if listed is None:
        return None
    unseen = set()
    for index, names in enumerate(listed):
        with located(f"zero-shot triplet {index}"):
            if not isinstance(names, (list, tuple)) or len(names) != 3:
                raise InputError(f"expected subject, predicate and object, not {brief(names)}")
            vocabulary.ids("objects", names[::2])
            vocabulary.ids("predicates", names[1:2])
        unseen.add(tuple(map(clean_name, names)))
    return unseen.__contains__


def _in_gt_order(batch: ScoringBatch) -> np.ndarray:
    """Return (N,) the index that each predicted box would have in the ground truth's order.

    An index changes only in an image whose predicted boxes are all true ones in another order, as
    when one of the two files is a triplet CSV.
    """
    gt, pred = batch.gt, batch.pred
    indices = np.arange(len(pred.boxes))
    is_moved = batch.differs_from_given(labels_given=False) & (gt.box_counts == pred.box_counts)
    twins = join(gt.box_image, np.where(is_moved[pred.box_image], pred.box_image, -1))
    errors = batch.box_errors(*twins)
    is_twin = errors <= BOX_TOLERANCE
    costs = errors + BOX_TOLERANCE * (gt.labels[twins.gt] != pred.labels[twins.pred])
    twins = twins.select(is_twin).select(argmin_per_group(twins.pred[is_twin], costs[is_twin]))
    image = pred.box_image[twins.pred]
    is_whole = (batch.count_per_image(image) == pred.box_counts)[image]
    indices[twins.pred[is_whole]] = (twins.gt + (pred.box_starts - gt.box_starts)[image])[is_whole]
    return indices


def _with_gt_objects(batch: ScoringBatch, gt_order: np.ndarray) -> ScoringBatch:
    """Give the predictions the ground-truth boxes, labels and score 1, where the counts agree."""
    gt_mask, pred_mask = batch.aligned_boxes()
    pred = FlatGraphs(batch.pred.graphs)
    pred.boxes[pred_mask] = batch.gt.clipped_boxes[gt_mask]
    pred.labels[pred_mask] = batch.gt.labels[gt_mask]
    pred.scores[pred_mask] = 1
    pred.boxes, pred.labels = pred.boxes[gt_order], pred.labels[gt_order]
    return replace(batch, pred=pred)


def _count(batch: ScoringBatch, settings: Settings, state: Accumulator) -> TripletMatches:
    gt_order = None if settings.mode == "sgdet" else _in_gt_order(batch)
    if gt_order is not None and settings.labels_given:
        batch = _with_gt_objects(batch, gt_order)
    gt, pred = batch.gt, batch.pred
    pred_rows = pred.best_per_pair
    counted = batch.count_per_image(pred_rows.image)[gt.triplets.image] > 0
    counted |= settings.from_answers
    gt_rows = gt.triplets[counted]
    matcher = TripletMatcher(batch, gt_rows, pred_rows, extra=1)
    matcher.gt_boxes = gt.clipped_boxes

    # A pair with the right classes and boxes can hit with any of its predicates. Under the graph
    # constraint it hits only with its best one.
    matches, _ = matcher.matches(any_predicate=True)
    hits = matches.select(gt_rows.predicates[matches.gt] == pred_rows.predicates[matches.pred])

    zero_shot = np.zeros(len(gt_rows), dtype=bool)
    if settings.is_zero_shot is not None:
        names = (triplet[:3] for graph in gt.graphs for triplet in graph.triplets())
        zero_shot = np.fromiter(map(settings.is_zero_shot, names), bool)[counted]
    ngrank = _unconstrained_ranks(pred, gt_rows, matches, max(settings.cutoffs))
    state.add("gt", **matcher.gt_table(hits), zero_shot=zero_shot, ngrank=ngrank)

    if gt_order is not None:  # For A@K, only the predictions on ground-truth pairs compete.
        ends = {"subjects": gt_order[pred_rows.subjects], "objects": gt_order[pred_rows.objects]}
        kept = np.unique(batch.same_pairs(gt_rows, replace(pred_rows, **ends)).pred)
        ranks = np.full(len(pred_rows), NEVER)
        ranks[kept] = ranks_in_image(pred_rows.image[kept], pred_rows.scores[kept])
        state.add("given pairs", **matcher.gt_table(hits, ranks))
    state.counts["rows without probabilities"] += len(pred_rows) if pred.probs is None else 0
    state.counts["unclipped"] += sum(graph.width is None for graph in gt.graphs)
    return TripletMatches(matcher, hits, counted)


def _unconstrained_ranks(
    pred: FlatGraphs, gt_rows: TripletRows, matches: Candidates, limit: int
) -> np.ndarray:
    """Return the rank of each ground-truth triplet's first hit, without the graph constraint.

    Every (pair, predicate) entry of the image competes. The entries are not sorted: the rank of a
    hit is the number of entries that beat it.

    Args:
        matches: The predicted pairs that have a ground-truth triplet's classes and boxes.
        limit: The largest cut-off. A rank that is not below it may be given as NEVER.
    """
    ranks = np.full(len(gt_rows), NEVER, dtype=np.int32)
    probs = pred.probs
    if probs is None:
        return ranks
    pair_scores = triplet_scores(pred.scores, pred.pairs)
    starts = pred.pair_starts

    # Take the best hit of each ground-truth triplet, and order them by image and then by rank.
    predicates = gt_rows.predicates[matches.gt]
    images = gt_rows.image[matches.gt]
    scores = pair_scores[matches.pred] * probs[matches.pred, predicates]
    entries = (matches.pred - starts[images]) * probs.shape[1] + predicates
    best = argmin_per_group(matches.gt, -scores)
    best = best[np.lexsort((entries[best], -scores[best], images[best]))]

    current_image = -1
    rank = 0
    for gt_row, image, entry in zip(*(x[best].tolist() for x in (matches.gt, images, entries))):
        if image != current_image:
            current_image = image
            pairs = slice(starts[image], starts[image + 1])
            entry_scores = (probs[pairs] * pair_scores[pairs, None]).ravel()
        elif rank >= limit:
            continue  # The image's later hits miss the limit too.
        score = entry_scores[entry, ...]  # A 0-d array compares faster than a scalar.
        before, after = entry_scores[:entry] >= score, entry_scores[entry:] > score
        ranks[gt_row] = rank = int(np.count_nonzero(before) + np.count_nonzero(after))
    return ranks


def _metrics(state: Accumulator, settings: Settings) -> dict[str, Metric]:
    gt = state.table("gt")
    names = settings.vocabulary.predicates
    unseen = gt["zero_shot"]
    overall = Recall(gt["image"])
    zero_shot = Recall(gt["image"][unseen])
    per_predicate = Recall(gt["image"], gt["predicate"], len(names))
    metrics: dict[str, Metric] = {}
    for prefix in ("", "ng"):  # "ng" stands for "no graph constraint".
        family: dict[str, Metric] = {}
        for k in settings.cutoffs:
            hit = gt[f"{prefix}rank"] < k
            predicate_recalls = per_predicate.of(hit)
            family[f"R@{k}"] = mean(overall.of(hit))
            family[f"mR@{k}"] = mean(predicate_recalls)
            if not prefix:
                family[f"F@{k}"] = partial(_harmonic_mean, family[f"R@{k}"], family[f"mR@{k}"])
            family[f"zR@{k}"] = mean(zero_shot.of(hit[unseen])) if unseen.any() else undefined
            family.update(by_name(f"mR@{k}", predicate_recalls, names, gt["predicate"]))
        if prefix == "ng" and state.counts["rows without probabilities"]:
            family = dict.fromkeys(family, undefined)
        metrics.update({prefix + key: metric for key, metric in family.items()})
    if settings.mode != "sgdet":
        ranks = state.table("given pairs")["rank"]
        metrics |= {f"A@{k}": mean(overall.of(ranks < k, pooled=True)) for k in settings.cutoffs}
    return metrics


def _harmonic_mean(first: Metric, second: Metric, weights: np.ndarray) -> float | None:
    a, b = first(weights), second(weights)
    if a is None or b is None:
        return None
    return 2 * a * b / (a + b) if a + b else 0.0


TANG = Protocol(_count, _metrics, recall_is_pooled=False, headline=("R@{k}", "mR@{k}", "F@{k}"))
