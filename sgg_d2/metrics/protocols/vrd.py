"""vrd: the relationship and phrase recall of Lu et al. (2016)."""

from ..batch import Chunk
from ..matching import claim_in_order, join, ranks_in_image, relation_overlap
from ..statistics import Metric, Recall, by_name, mean
from ..tally import Tally
from .base import MIN_IOU, Protocol, Settings

_OVERLAPS = ("relationship", "phrase")


def _count(chunk: Chunk, settings: Settings, tally: Tally) -> None:
    truth, predicted = chunk.truth, chunk.predicted
    true, rows = truth.triplets, predicted.triplet_form
    candidates = join(chunk.label_triples(truth, true), chunk.label_triples(predicted, rows))
    ranks, claims = ranks_in_image(rows.image, rows.scores), {}
    for kind in _OVERLAPS:
        sides = (truth.boxes, true), (predicted.boxes, rows)
        overlaps = relation_overlap(candidates, *sides, extra=1, phrase=kind == "phrase")
        near = overlaps >= MIN_IOU
        claims[kind] = claim_in_order(candidates.where(near), overlaps[near], ranks, len(true))
    tally.add("true", image=chunk.numbers[true.image], predicate=true.predicates, **claims)


def _metrics(tally: Tally, settings: Settings) -> dict[str, Metric]:
    true, names = tally.table("true"), settings.names.predicates
    overall = Recall(true["image"])
    per_predicate = Recall(true["image"], true["predicate"], len(names))
    metrics: dict[str, Metric] = {}
    for kind in _OVERLAPS:
        for k in settings.cutoffs:
            key, hit = f"{kind}/R@{k}", true[kind] < k
            metrics[key] = mean(overall.pooled(hit))
            if settings.per_predicate:
                metrics.update(by_name(key, per_predicate.pooled(hit), names))
    return metrics


VRD = Protocol(_count, _metrics, headline=("relationship/R@{k}", "phrase/R@{k}"), cutoffs=(50, 100))
