"""Input that can be scored, but probably not as its author meant."""

import numpy as np

from ..utils.errors import abbreviate
from ..vocabulary import DISCARDED_PREDICATES, KINDS, Vocabulary
from .batch import Chunk, Graphs
from .protocols.base import Settings
from .tally import Tally

_MESSAGES = {
    "small predicted": "the predicted boxes look normalised to 0..1 on {n} images; they are "
    "scored as pixels",
    "small true": "the true boxes look normalised to 0..1 on {n} images; they are scored as pixels",
    "inverted": "{n} images have a box that ends before it starts; boxes are x1, y1, x2, y2",
    "other boxes": "the mode is {mode}, but on {n} images the predicted {what} are not the true "
    "ones in their order",
    "discarded": "the protocol discards "
    + " and ".join(map(repr, DISCARDED_PREDICATES))
    + ": {n} true relations",
    "unclipped": "true boxes were not clipped on {n} images of unknown size",
    "unverified": "{n} images have no verified labels, so only rows between the classes of their "
    "true relations are judged",
    "rows without probabilities": "the predictions have triplets but no probabilities, so the "
    "figures without the graph constraint are undefined",
}


def _looks_normalised(chunk: Chunk, side: Graphs) -> np.ndarray:
    """(images,)."""
    large = chunk.count(side.box_image[np.maximum(side.boxes[:, 2], side.boxes[:, 3]) > 1.5])
    flagged = np.array([graph.normalized for graph in side.graphs])
    return (side.box_counts > 0) & (large == 0) & ~flagged


def inspect(chunk: Chunk, settings: Settings, needs_pixels: bool, tally: Tally) -> None:
    truth, predicted = chunk.truth, chunk.predicted
    small_truth = _looks_normalised(chunk, truth)
    small = _looks_normalised(chunk, predicted) & ~small_truth & (truth.box_counts > 0)
    tally.counts["small predicted"] += int(small.sum())
    tally.counts["small true"] += int(small_truth.sum()) if needs_pixels else 0
    # A detector's box may end a fraction of a pixel before it starts, where sides have a +1.
    inverted = [
        side.box_image[(side.boxes[:, 2:] + 1 < side.boxes[:, :2]).any(axis=1)]
        for side in (truth, predicted)
    ]
    tally.counts["inverted"] += len(np.unique(np.concatenate(inverted)))
    if settings.mode == "sgdet":
        return
    same_count = truth.box_counts == predicted.box_counts
    ours, theirs = same_count[predicted.box_image], same_count[truth.box_image]
    image, boxes = truth.box_image[theirs], predicted.boxes[ours]
    # Other codebases store boxes rounded, clipped or scaled there and back.
    slack = np.array([0.005 if graph.normalized else 2.0 for graph in truth.graphs])[image, None]
    wrong = (np.abs(boxes - truth.boxes[theirs]) > slack) & (
        np.abs(boxes - truth.clipped_boxes[theirs]) > slack
    )
    relabelled = (predicted.labels[ours] != truth.labels[theirs]) & settings.labels_given
    differs = ~same_count | (chunk.count(image[wrong.any(axis=1) | relabelled]) > 0)
    judged = (predicted.box_counts > 0) & (chunk.numbers >= 0)
    tally.counts["other boxes"] += int((differs & judged).sum())


def warnings(tally: Tally, settings: Settings, predicted_names: Vocabulary) -> list[str]:
    what = "boxes and labels" if settings.labels_given else "boxes"
    messages = [
        text.format(n=tally.counts[key], mode=settings.mode, what=what)
        for key, text in _MESSAGES.items()
        if tally.counts[key]
    ]
    # A model that is given the labels predicts no class, whichever it knows.
    for kind in ("predicates",) if settings.labels_given else ("objects", "predicates"):
        known = set(getattr(settings.names, kind))
        if extra := [repr(name) for name in getattr(predicted_names, kind) if name not in known]:
            messages.append(
                f"the ground truth has no {KINDS[kind]} named {abbreviate(extra)}; such predictions "
                "count as wrong"
            )
    return messages
