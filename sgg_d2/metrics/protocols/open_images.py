"""sg-benchmark-oi, the paper's Open Images score, and oi-official, the challenge's."""

from functools import partial

import numpy as np

from ..batch import Chunk, Rows
from ..matching import join, match_greedily, ranks_in_image, relation_overlap
from ..statistics import AveragePrecision, Metric, by_name, mean, weighted_sum
from ..tally import Table, Tally
from .base import MIN_IOU, Protocol, Settings

_OVERLAPS = ("triplet", "phrase")


def _count(chunk: Chunk, rows: Rows, tally: Tally, official: bool) -> None:
    truth, predicted, true = chunk.truth, chunk.predicted, chunk.truth.triplets
    placed = join(chunk.class_pairs(truth, true), chunk.class_pairs(predicted, rows))
    named = true.predicates[placed.true] == rows.predicates[placed.predicted]
    image, ranks = chunk.numbers[rows.image], ranks_in_image(rows.image, rows.scores)
    positives = {}
    for kind in _OVERLAPS:
        sides = (truth.boxes, true), (predicted.boxes, rows)
        overlaps = relation_overlap(placed, *sides, extra=0, phrase=kind == "phrase")
        passing = overlaps >= MIN_IOU
        right = passing & named
        positives[kind] = found = match_greedily(placed.where(right), overlaps[right], rows.scores)
        tally.add(f"{kind} hits", image=image[found], rank=ranks[found])
        if not official:
            proposed = match_greedily(placed.where(passing), overlaps[passing], rows.scores)
            tally.add(f"{kind} proposals", image=image[proposed])
    tally.add("true", image=chunk.numbers[true.image], group=true.predicates)
    tally.add_detections("rows", rows.predicates, image=image, score=rows.scores, **positives)
    if official:
        tally.add_detections("pooled", rows.image * 0, image=image, score=rows.scores, **positives)


def _count_paper(chunk: Chunk, settings: Settings, tally: Tally) -> None:
    _count(chunk, chunk.predicted.triplet_form, tally, official=False)


def _count_official(chunk: Chunk, settings: Settings, tally: Tally) -> None:
    """Only rows that the labels can judge: both classes in true relations, or one surely not."""
    truth, true, rows = chunk.truth, chunk.truth.triplets, chunk.predicted.triplet_form
    used = np.zeros((len(chunk), len(chunk.names.objects)), dtype=bool)
    negative = used.copy()
    used[true.image, truth.labels[[true.subjects, true.objects]]] = True
    for image, graph in enumerate(truth.graphs):
        if graph.verified_labels is None:
            tally.counts["unverified"] += 1
        else:
            negative[image, graph.verified_labels] = True
    ends = rows.image, chunk.predicted.labels[[rows.subjects, rows.objects]]
    judged = used[ends].all(axis=0) | (negative & ~used)[ends].any(axis=0)
    _count(chunk, rows[judged], tally, official=True)


def _recall(found: np.ndarray, true: Table, weights: np.ndarray) -> float:
    return float(weights[found].sum() / max(weights[true["image"]].sum(), 1))


def _ap_metrics(
    ap: AveragePrecision, true: Table, settings: Settings, counted: np.ndarray
) -> dict[str, Metric]:
    """mAP and each AP, over the `counted` predicates that have true relations."""

    def mean_ap(weights: np.ndarray) -> float:
        values = ap.values(weights)[counted & (ap.sizes(weights) > 0)]
        return float(values.mean()) if len(values) else 0.0

    exists = counted & (np.bincount(true["group"], minlength=len(counted)) > 0)
    each = by_name("AP", ap.values, settings.names.predicates)
    return {"mAP": mean_ap} | {k: v for (k, v), kept in zip(each.items(), exists) if kept}


def _metrics(tally: Tally, settings: Settings, official: bool) -> dict[str, Metric]:
    true, count = tally.table("true"), len(settings.names.predicates)
    metrics: dict[str, Metric] = {}
    for kind in _OVERLAPS:
        hits = tally.table(f"{kind} hits")
        recalls = {
            f"R@{k}": partial(_recall, hits["image"][hits["rank"] < k], true)
            for k in sorted({50, *settings.cutoffs})  # the score needs R@50
        }
        ap = AveragePrecision(tally, "rows", kind, true, count)
        # The paper's code leaves a predicate that is never predicted out of mAP.
        own = _ap_metrics(ap, true, settings, ap.predicted | official)
        if official:
            as_one = {**true, "group": true["group"] * 0}
            own["pooled_AP"] = mean(AveragePrecision(tally, "pooled", kind, as_one, 1).values)
            own.update(recalls)
        else:
            proposed = tally.table(f"{kind} proposals")["image"]
            own.update(wmAP=ap.weighted_mean, proposal_recall=partial(_recall, proposed, true))
            metrics.update(recalls if kind == "triplet" else {})
        metrics.update({f"{kind}/{key}": metric for key, metric in own.items()})
    recall, average = ("triplet/R@50", "mAP") if official else ("R@50", "wmAP")
    factors = {recall: 0.2, f"triplet/{average}": 0.4, f"phrase/{average}": 0.4}
    return {"score": weighted_sum(metrics, factors), **metrics}


SG_BENCHMARK_OI = Protocol(
    _count_paper,
    partial(_metrics, official=False),
    headline=("score", "R@50", "triplet/wmAP", "phrase/wmAP"),
    cutoffs=(50,),
    needs_pixels=False,
    counts_strays=True,
)
OI_OFFICIAL = Protocol(
    _count_official,
    partial(_metrics, official=True),
    headline=("score", "triplet/R@50", "triplet/mAP", "phrase/mAP"),
    cutoffs=(50, 100),
    needs_pixels=False,
    attributes_as_relations=True,
    refuses_inverted_boxes=True,
)
