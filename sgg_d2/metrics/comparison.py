"""Score several models alike, and test whether their difference could be due to the test images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..dataset import SceneGraphDataset, unify_vocabulary
from ..graph import SceneGraph
from ..utils.errors import InputError, abbreviate
from .parallel import add_predictions
from .protocols import PROTOCOLS
from .scorer import Scorer
from .statistics import Metric, bootstrap, unit_weights


class MetricSet:
    """A choice of one protocol's metrics on one ground truth, to be computed for several models.

    Args:
        truth: The ground truth.
        protocol: One of docs/protocols.md. By default the ground truth's format picks it.
        k: The recall cut-off.
        keys: The metrics' keys. The default is the protocol's headline metrics at `k`.
    """

    def __init__(
        self,
        truth: SceneGraphDataset,
        protocol: str | None = None,
        k: int = 50,
        keys: Sequence[str] | None = None,
    ) -> None:
        self.truth = truth
        self.protocol = protocol or truth.default_protocol
        self.k = k
        self.keys = list(keys or (key.format(k=k) for key in PROTOCOLS[self.protocol].headline))

    def metrics(self, predictions: Iterable[SceneGraph], mode: str) -> dict[str, Metric]:
        """Score the predictions, and return each chosen metric as a function of image weights."""
        if isinstance(predictions, SceneGraphDataset):
            vocabulary = predictions.vocabulary
        else:
            vocabulary, predictions = unify_vocabulary(predictions, None, self.truth.vocabulary)
        cutoffs = [self.k, *PROTOCOLS[self.protocol].cutoffs]
        scorer = Scorer(self.truth, vocabulary, self.protocol, mode, k=cutoffs)
        add_predictions(scorer, self.truth, predictions, workers=1, progress=True)
        metrics = scorer.metrics()
        if unknown := [key for key in self.keys if key not in metrics]:
            known = abbreviate([key for key in metrics if key.count("/") < 2], 12)
            raise InputError(f"{self.protocol} has no metric {unknown[0]!r}; choose from {known}")
        return {key: metrics[key] for key in self.keys}

    def value(self, predictions: Iterable[SceneGraph], mode: str) -> float | None:
        """Score the predictions, and return the value of the first chosen metric."""
        metric = self.metrics(predictions, mode)[self.keys[0]]
        return metric(unit_weights(len(self.truth.positions)))


class Difference(NamedTuple):
    """A difference between two models, and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


def paired_difference(
    model: Sequence[Metric], baseline: Sequence[Metric], num_images: int, seed: int = 0
) -> Difference:
    """Return the mean metric of the model's runs minus that of the baseline's runs.

    Both sides use the same bootstrap samples, so the difficulty of each image cancels out.
    """

    def difference(weights: np.ndarray) -> float:
        model_mean = np.mean([metric(weights) or 0 for metric in model])
        baseline_mean = np.mean([metric(weights) or 0 for metric in baseline])
        return float(model_mean - baseline_mean)

    low, high = bootstrap({"difference": difference}, num_images, seed)["difference"]
    return Difference(difference(unit_weights(num_images)), low, high)
