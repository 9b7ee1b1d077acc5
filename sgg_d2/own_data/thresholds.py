"""Choose the thresholds of `predict` on the validation photos, by their F1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..dataset import SceneGraphDataset
from ..graph import SceneGraph
from ..metrics import evaluate

_CANDIDATES = np.arange(1, 39) / 40
_SMOOTHING = np.array([1, 2, 3, 2, 1]) / 9  # on few photos, a lone peak of F1 is chance


@dataclass
class Choice:
    """A threshold, with the figures of the protocol "ap" that it gives."""

    threshold: float
    figures: dict[str, float | None]
    smoothed_f1: float


def choose_threshold(
    truth: SceneGraphDataset, predictions: Sequence[SceneGraph], mode: str, kind: str = "triplet"
) -> Choice:
    """Return the threshold that gives "triplet" or "attributes" the best F1.

    Only stored triplets count, since only those are shown. Attributes count only on boxes that
    have a true one, because the others may not have been described.
    """
    shown = [replace(graph, predicate_probs=None) for graph in predictions]

    def figures_at(threshold: float) -> dict[str, float | None]:
        options: dict = {"per_predicate": True, "labelled_subjects": kind == "attributes"}
        result = evaluate(truth, shown, protocol="ap", mode=mode, threshold=threshold, **options)
        return result["metrics"]

    figures = [figures_at(float(threshold)) for threshold in _CANDIDATES]
    f1 = [x.get(f"{kind}/F1") or 0.0 for x in figures]
    smoothed = np.convolve(np.pad(f1, len(_SMOOTHING) // 2, "edge"), _SMOOTHING, "valid")
    # Where many do equally well, the middle one leaves the most room for error.
    best_rows = np.flatnonzero(np.isclose(smoothed, smoothed.max()))
    best = best_rows[len(best_rows) // 2]
    return Choice(float(_CANDIDATES[best]), figures[best], float(smoothed[best]))
