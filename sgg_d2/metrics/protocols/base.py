"""What a protocol declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...vocabulary import Vocabulary
from ..batch import Chunk
from ..statistics import Metric
from ..tally import Tally

MIN_IOU = 0.5


@dataclass(frozen=True)
class Settings:
    """
    Attributes:
        names: the ground truth's. Ids beyond them are names that only the predictions have.
        is_zero_shot: (n, 3) subject class, predicate and object class to (n,) bool, if known.
    """

    mode: str
    cutoffs: Sequence[int]
    names: Vocabulary
    per_predicate: bool = False
    is_zero_shot: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def labels_given(self) -> bool:
        return self.mode in ("predcls", "forced")


@dataclass(frozen=True)
class Protocol:
    """
    Attributes:
        count: adds a chunk's matches to a tally, and its number of "skipped" images.
        metrics: every figure, from the tally of all chunks.
        headline: the figures that get an interval; {k} stands for each cut-off.
        needs_pixels: sides of x2 - x1 + 1 make no sense in normalised boxes.
        counts_strays: predictions for images that the truth lacks take part.
        attributes_as_relations: attributes take part, as triplets with the predicate "is".
    """

    count: Callable[[Chunk, Settings, Tally], None]
    metrics: Callable[[Tally, Settings], dict[str, Metric]]
    headline: tuple[str, ...]
    cutoffs: tuple[int, ...] = (20, 50, 100)
    needs_pixels: bool = True
    counts_strays: bool = False
    attributes_as_relations: bool = False
    refuses_inverted_boxes: bool = False
