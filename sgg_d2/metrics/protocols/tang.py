"""tang: the recall family of Tang et al.'s Scene-Graph-Benchmark.pytorch."""

import numpy as np

from ..batch import Chunk, Graphs, Rows
from ..matching import (
    NEVER,
    Candidates,
    first_hits,
    first_of_each,
    join,
    ranks_in_image,
    relation_overlap,
)
from ..statistics import Metric, Recall, by_name, mean, undefined
from ..tally import Tally
from .base import MIN_IOU, Protocol, Settings


def _on_true_boxes(chunk: Chunk) -> Graphs:
    """The predictions with the true boxes, labels and score 1, where the counts agree."""
    truth, given = chunk.truth, chunk.predicted
    result = Graphs(given.graphs)
    same_count = truth.box_counts == given.box_counts
    ours, theirs = same_count[given.box_image], same_count[truth.box_image]
    result.boxes[ours], result.labels[ours] = truth.clipped_boxes[theirs], truth.labels[theirs]
    result.scores[ours] = 1
    return result


def _count(chunk: Chunk, settings: Settings, tally: Tally) -> None:
    truth = chunk.truth
    predicted = _on_true_boxes(chunk) if settings.labels_given else chunk.predicted
    rows = predicted.pair_form
    true = truth.triplets[chunk.count(rows.image)[truth.triplets.image] > 0]

    # Rows on the right boxes hit with any predicate; under the graph constraint, with their best.
    placed = join(chunk.class_pairs(truth, true), chunk.class_pairs(predicted, rows))
    sides = (truth.clipped_boxes, true), (predicted.boxes, rows)
    placed = placed.where(relation_overlap(placed, *sides, extra=1) >= MIN_IOU)
    hits = placed.where(true.predicates[placed.true] == rows.predicates[placed.predicted])

    triples = [truth.labels[true.subjects], true.predicates, truth.labels[true.objects]]
    is_zero_shot = settings.is_zero_shot or (lambda x: np.zeros(len(x), dtype=bool))
    tally.add(
        "true",
        image=chunk.numbers[true.image],
        predicate=true.predicates,
        zero_shot=is_zero_shot(np.column_stack(triples)),
        rank=first_hits(hits, ranks_in_image(rows.image, rows.scores), len(true)),
        ngrank=_unconstrained_ranks(predicted, true, placed, max(settings.cutoffs)),
        pair_rank=first_hits(hits, _ranks_among_true_pairs(chunk, true, rows), len(true)),
    )
    tally.counts["rows without probabilities"] += len(rows) if predicted.probs is None else 0
    tally.counts["unclipped"] += sum(graph.width is None for graph in truth.graphs)
    tally.counts["skipped"] += int((chunk.count(true.image) == 0).sum())


def _unconstrained_ranks(
    predicted: Graphs, true: Rows, placed: Candidates, limit: int
) -> np.ndarray:
    """Each true relation's first hit among all (pair, predicate) of its image, up to `limit`.

    Nothing is sorted: the rank of a hit is the number of entries that beat it.
    """
    ranks = np.full(len(true), NEVER, dtype=np.int32)
    probs, pair_scores, starts = predicted.probs, predicted.pair_scores, predicted.pair_starts
    if probs is None:
        return ranks
    scores = pair_scores[placed.predicted] * probs[placed.predicted, true.predicates[placed.true]]
    best = first_of_each(placed.true, -scores)
    hits = placed.where(best[np.lexsort((-scores[best], true.image[placed.true[best]]))])
    images = true.image[hits.true]
    entries = (hits.predicted - starts[images]) * probs.shape[1] + true.predicates[hits.true]

    current, block, beaten_by = -1, np.zeros(0), 0
    for item, image, entry in zip(hits.true.tolist(), images.tolist(), entries.tolist()):
        if image != current:
            own = slice(starts[image], starts[image + 1])
            current, block = image, (probs[own] * pair_scores[own, None]).ravel()
        elif beaten_by >= limit:
            continue  # an image's hits come best first, so the rest are out too
        score = block[entry, ...]  # an array of no dimension compares faster than a scalar
        beaten_by = int(np.count_nonzero(block > score))
        if beaten_by < limit:
            ranks[item] = beaten_by + np.count_nonzero(block[:entry] == score)
    return ranks


def _ranks_among_true_pairs(chunk: Chunk, true: Rows, rows: Rows) -> np.ndarray:
    """Ranks among the rows whose two box indices are those of a true relation; NEVER elsewhere."""
    span = max(chunk.truth.box_counts.max(), chunk.predicted.box_counts.max())

    def index_pairs(side: Graphs, x: Rows) -> np.ndarray:
        starts = side.box_starts[x.image]
        return (x.image * span + x.subjects - starts) * span + x.objects - starts

    kept = np.unique(join(index_pairs(chunk.truth, true), index_pairs(chunk.predicted, rows))[1])
    ranks = np.full(len(rows), NEVER)
    ranks[kept] = ranks_in_image(rows.image[kept], rows.scores[kept])
    return ranks


def _metrics(tally: Tally, settings: Settings) -> dict[str, Metric]:
    true, names = tally.table("true"), settings.names.predicates
    unseen = true["zero_shot"]
    overall, zero_shot = Recall(true["image"]), Recall(true["image"][unseen])
    per_predicate = Recall(true["image"], true["predicate"], len(names))
    metrics: dict[str, Metric] = {}
    for prefix in ("", "ng"):
        family: dict[str, Metric] = {}
        for k in settings.cutoffs:
            hit = true[f"{prefix}rank"] < k
            each = per_predicate.mean_of_images(hit)
            family[f"R@{k}"], family[f"mR@{k}"] = mean(overall.mean_of_images(hit)), mean(each)
            family[f"zR@{k}"] = (
                mean(zero_shot.mean_of_images(hit[unseen])) if unseen.any() else undefined
            )
            family.update(by_name(f"mR@{k}", each, names))
        known = not (prefix and tally.counts["rows without probabilities"])
        metrics.update({prefix + key: x if known else undefined for key, x in family.items()})
    if settings.mode != "sgdet":
        metrics.update(
            {f"A@{k}": mean(overall.pooled(true["pair_rank"] < k)) for k in settings.cutoffs}
        )
    return metrics


TANG = Protocol(_count, _metrics, headline=("R@{k}", "mR@{k}"))
