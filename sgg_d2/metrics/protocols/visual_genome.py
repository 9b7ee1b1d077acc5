"""sg-benchmark-vg: the paper's two Visual Genome recalls, with object and attribute mAP."""

import numpy as np

from ..batch import Chunk
from ..matching import first_hits, first_of_each, join, ranks_in_image, relation_overlap
from ..statistics import Metric, Recall, by_name, mean
from ..tally import Tally
from . import boxes
from .base import MIN_IOU, Protocol, Settings


def _count(chunk: Chunk, settings: Settings, tally: Tally) -> None:
    truth, predicted = chunk.truth, chunk.predicted
    true, rows = chunk.without_discarded(truth.triplets), predicted.pair_form
    candidates = join(chunk.label_triples(truth, true), chunk.label_triples(predicted, rows))
    ranks = ranks_in_image(rows.image, rows.scores)

    def add(variant: str, true_boxes: np.ndarray, found: np.ndarray, counted: np.ndarray) -> None:
        hit = relation_overlap(candidates, (true_boxes, true), (found, rows), extra=1) >= MIN_IOU
        if variant == "motifs":
            hit &= rows.scores[candidates.predicted] > 0
        rank = first_hits(candidates.where(hit), ranks, len(true))[counted]
        image = chunk.numbers[true.image[counted]]
        tally.add(variant, image=image, predicate=true.predicates[counted], rank=rank)

    every = np.arange(len(true))
    last_of_pair = first_of_each(true.subjects * len(truth.boxes) + true.objects, -every)
    add("motifs", truth.clipped_boxes, predicted.boxes, every)
    add("imp", np.trunc(truth.clipped_boxes), np.trunc(predicted.boxes), last_of_pair)
    tally.counts["discarded"] += len(truth.triplets) - len(true)
    tally.counts["unclipped"] += sum(graph.width is None for graph in truth.graphs)
    tally.counts["skipped"] += int((chunk.count(true.image) == 0).sum())
    boxes.count(chunk, settings, tally)


def _metrics(tally: Tally, settings: Settings) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for variant in ("motifs", "imp"):
        true = tally.table(variant)
        recall = Recall(true["image"])
        for k in settings.cutoffs:
            metrics[f"{variant}/R@{k}"] = mean(recall.mean_of_images(true["rank"] < k))
        if settings.per_predicate and variant == "motifs":
            names = settings.names.predicates
            recall = Recall(true["image"], true["predicate"], len(names))
            for k in settings.cutoffs:
                values = recall.mean_of_images(true["rank"] < k)
                metrics.update(by_name(f"{variant}/R@{k}", values, names))
    return metrics | boxes.metrics(tally, settings)


SG_BENCHMARK_VG = Protocol(_count, _metrics, headline=("motifs/R@{k}",))
