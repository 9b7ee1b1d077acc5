"""The object and attribute mAP of sg-benchmark-vg."""

import numpy as np

from ..batch import ScoringBatch
from ..matching import iou, join, match_greedily
from ..statistics import AveragePrecision, Metric, by_name, mean
from ..tally import Tally
from .base import MIN_IOU, Settings


def count(batch: ScoringBatch, settings: Settings, tally: Tally) -> None:
    """Match a batch's objects, unless their labels were given, and its attributes."""
    if not settings.labels_given:
        gt_objects = (np.arange(len(batch.gt.labels)), batch.gt.labels)
        pred_objects = (np.arange(len(batch.pred.labels)), batch.pred.labels, batch.pred.scores)
        _count_kind("objects", batch, tally, gt_objects, pred_objects)
    if settings.vocabulary.attributes:
        # An attribute that is listed twice on one box counts once.
        gt_attributes = np.unique(np.column_stack(batch.gt.attributes[:2]), axis=0)
        boxes, ids, scores = batch.pred.attributes
        kept = scores != 0
        pred_attributes = (boxes[kept], ids[kept], scores[kept])
        _count_kind("attributes", batch, tally, tuple(gt_attributes.T), pred_attributes)
        tally.counts["pred attributes"] += int(kept.sum())


def _count_kind(
    kind: str, batch: ScoringBatch, tally: Tally, gt_items: tuple, pred_items: tuple
) -> None:
    """Match items given as arrays of box indices, class ids and, for predictions, scores."""
    gt_boxes, gt_ids = gt_items
    pred_boxes, pred_ids, scores = pred_items
    # An image without a predicted box is left out, together with its ground truth.
    kept = batch.pred.box_counts[batch.gt.box_image[gt_boxes]] > 0
    gt_boxes = gt_boxes[kept]
    gt_ids = gt_ids[kept]
    gt_image = batch.gt.box_image[gt_boxes]
    pred_image = batch.pred.box_image[pred_boxes]

    num_classes = len(getattr(batch.vocabulary, kind))
    candidates = join(gt_image * num_classes + gt_ids, pred_image * num_classes + pred_ids)
    overlaps = iou(
        batch.gt.clipped_boxes[gt_boxes[candidates.gt]],
        batch.pred.boxes[pred_boxes[candidates.pred]],
        extra=1,
    )
    passing = overlaps > MIN_IOU  # This test is strict, unlike that of every other metric.
    hits = match_greedily(candidates.select(passing), overlaps[passing], scores)
    positive = hits.pred_mask(len(scores))
    tally.add(f"gt {kind}", image=batch.image_numbers[gt_image], group=gt_ids)
    tally.add_detections(
        kind, pred_ids, image=batch.image_numbers[pred_image], score=scores, positive=positive
    )


def metrics(tally: Tally, settings: Settings) -> dict[str, Metric]:
    """Return mAP, wmAP and each class's AP, for the objects and attributes that were predicted."""
    kinds = [] if settings.labels_given else ["objects"]
    if tally.counts["pred attributes"]:
        kinds.append("attributes")
    result: dict[str, Metric] = {}
    for kind in kinds:
        names = getattr(settings.vocabulary, kind)
        gt = tally.table(f"gt {kind}")
        ap = AveragePrecision(tally, kind, "positive", gt, len(names))
        result |= {f"{kind}/mAP": mean(ap.values), f"{kind}/wmAP": ap.weighted_mean}
        result |= by_name(f"{kind}/AP", ap.values, names, gt["group"])
    return result
