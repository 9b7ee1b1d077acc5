"""Whether one model's lead over another is more than the luck of the test images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..dataset import SceneGraphDataset, in_one_vocabulary
from ..graph import SceneGraph
from ..utils.errors import InputError, abbreviate
from .parallel import feed
from .protocols import PROTOCOLS
from .scorer import Scorer
from .statistics import Metric, bootstrap


class MetricSet:
    """Some figures of one protocol on one ground truth: by default, its headline ones at `k`."""

    def __init__(
        self,
        truth: SceneGraphDataset,
        protocol: str | None = None,
        k: int = 50,
        keys: Sequence[str] | None = None,
    ) -> None:
        self.truth, self.protocol, self.k = truth, protocol or truth.default_protocol, k
        own = PROTOCOLS[self.protocol]
        self._cutoffs = [k, *own.cutoffs]
        self.keys = list(keys or (key.format(k=k) for key in own.headline))

    def figures(self, predictions: Iterable[SceneGraph], mode: str) -> dict[str, Metric]:
        """Each as a function of the images' weights."""
        if isinstance(predictions, SceneGraphDataset):
            names = predictions.vocabulary
        else:
            names, predictions = in_one_vocabulary(predictions, None, self.truth.vocabulary)
        scorer = Scorer(self.truth, names, self.protocol, mode, k=self._cutoffs)
        feed(scorer, self.truth, predictions, workers=1, progress=True)
        found = scorer.figures()
        if unknown := [key for key in self.keys if key not in found]:
            known = abbreviate([key for key in found if key.count("/") < 2], 12)
            raise InputError(f"{self.protocol} has no figure {unknown[0]!r}; it has {known}")
        return {key: found[key] for key in self.keys}

    def value(self, predictions: Iterable[SceneGraph], mode: str) -> float | None:
        """The first figure."""
        return self.figures(predictions, mode)[self.keys[0]](np.ones(len(self.truth.positions) + 1))


class Lead(NamedTuple):
    value: float
    low: float
    high: float


def paired_lead(
    ours: Sequence[Metric], theirs: Sequence[Metric], images: int, seed: int = 0
) -> Lead:
    """The mean of our runs less that of theirs, and its 95% interval.

    Each bootstrap sample of the images serves both sides, so what makes an image hard cancels.
    """

    def lead(weights: np.ndarray) -> float:
        first, second = (np.mean([run(weights) or 0 for run in side]) for side in (ours, theirs))
        return float(first - second)

    return Lead(lead(np.ones(images + 1)), *bootstrap({"": lead}, images, seed)[""])
