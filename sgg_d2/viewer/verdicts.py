"""What a page says about each true triplet of an image: the evaluator's verdict, and its cause."""

from typing import NamedTuple

import numpy as np

from ..analysis.misses import (
    CAUSES,
    HIT,
    NOT_COUNTED,
    NOT_FOUND,
    TOO_LOW,
    WRONG_CLASS,
    WRONG_PREDICATE,
    Diagnosis,
)
from ..metrics.matching import NEVER


class Mark(NamedTuple):
    """A sign beside a triplet. `kind` is "hit", "miss" or "skipped", and `model` may be empty."""

    kind: str
    model: str
    remark: str


def verdicts(diagnosis: Diagnosis, causes: np.ndarray, model: str) -> list[Mark]:
    """Return a mark for each true triplet of the one image in `diagnosis`."""
    marks = []
    for row, cause in enumerate(causes.tolist()):
        kind = {HIT: "hit", NOT_COUNTED: "skipped"}.get(cause, "miss")
        detail = _detail(diagnosis, row, cause)
        parts = [detail] if cause == HIT else [CAUSES[cause], detail]
        marks.append(Mark(kind, model, ": ".join(filter(None, parts))))
    return marks


def _detail(diagnosis: Diagnosis, row: int, cause: int) -> str:
    rank = diagnosis.ranks[row]
    if cause in (HIT, TOO_LOW) and rank != NEVER:
        return f"rank {rank + 1}"
    if cause == WRONG_PREDICATE:
        return (
            f"predicted “{diagnosis.batch.vocabulary.predicates[diagnosis.pred_predicates[row]]}”"
        )
    if cause in (NOT_FOUND, WRONG_CLASS):
        return _box_faults(diagnosis, row, cause)
    return ""


def _box_faults(diagnosis: Diagnosis, row: int, cause: int) -> str:
    """Name the boxes of a true triplet that were not found, or the classes that they were given."""
    truth = diagnosis.batch.gt
    classes = diagnosis.batch.vocabulary.objects
    faults = []
    for box in dict.fromkeys([truth.triplets.subjects[row], truth.triplets.objects[row]]):
        name = f"{classes[truth.labels[box]]} {box + 1}"
        found = diagnosis.found_classes[box]
        if found < 0:
            faults.append(name)
        elif found != truth.labels[box] and cause == WRONG_CLASS:
            faults.append(f"{name} was predicted as “{classes[found]}”")
    return ", ".join(faults) or "one predicted box stands for both"
