"""The paper's object and attribute mAP."""

import numpy as np

from ..batch import Chunk
from ..matching import iou, join, match_greedily
from ..statistics import AveragePrecision, Metric, by_name, mean
from ..tally import Tally
from .base import MIN_IOU, Settings


def count(chunk: Chunk, settings: Settings, tally: Tally) -> None:
    truth, predicted = chunk.truth, chunk.predicted
    if not settings.labels_given:
        true = np.arange(len(truth.labels)), truth.labels
        found = np.arange(len(predicted.labels)), predicted.labels, predicted.scores
        _count("objects", chunk, tally, true, found)
    if settings.names.attributes:
        once_per_box = np.unique(np.column_stack(truth.attributes[:2]), axis=0)
        boxes, ids, scores = (
            column[predicted.attributes[2] != 0] for column in predicted.attributes
        )
        _count("attributes", chunk, tally, tuple(once_per_box.T), (boxes, ids, scores))
        tally.counts["predicted attributes"] += len(ids)


def _count(kind: str, chunk: Chunk, tally: Tally, true: tuple, found: tuple) -> None:
    """`true` holds each item's box and class, and `found` each detection's, with its score."""
    truth, predicted = chunk.truth, chunk.predicted
    # An image without a predicted box is left out together with its truth.
    true_boxes, true_ids = (x[predicted.box_counts[truth.box_image[true[0]]] > 0] for x in true)
    boxes, ids, scores = found
    true_image, image = truth.box_image[true_boxes], predicted.box_image[boxes]
    classes = len(getattr(chunk.names, kind))
    candidates = join(true_image * classes + true_ids, image * classes + ids)
    overlaps = iou(
        truth.clipped_boxes[true_boxes[candidates.true]],
        predicted.boxes[boxes[candidates.predicted]],
        extra=1,
    )
    passing = overlaps > MIN_IOU  # strictly, unlike everywhere else
    positive = match_greedily(candidates.where(passing), overlaps[passing], scores)
    tally.add(f"true {kind}", image=chunk.numbers[true_image], group=true_ids)
    tally.add_detections(kind, ids, image=chunk.numbers[image], score=scores, positive=positive)


def metrics(tally: Tally, settings: Settings) -> dict[str, Metric]:
    kinds = [] if settings.labels_given else ["objects"]
    kinds += ["attributes"] if tally.counts["predicted attributes"] else []
    result: dict[str, Metric] = {}
    for kind in kinds:
        names = getattr(settings.names, kind)
        ap = AveragePrecision(tally, kind, "positive", tally.table(f"true {kind}"), len(names))
        result.update({f"{kind}/mAP": mean(ap.values), f"{kind}/wmAP": ap.weighted_mean})
        result.update(by_name(f"{kind}/AP", ap.values, names))
    return result
