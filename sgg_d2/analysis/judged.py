"""The verdicts on all true triplets of a dataset."""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from ..formats import SceneGraphDataset
from .misses import has_phrases, judge
from .runs import Run, true_graphs


@dataclass
class Judged:
    """Each array has an entry for each true triplet. See `Verdicts` and `has_phrases`.

    Attributes:
        pairs: a number that triplets share if they are on the same pair of the same image.
    """

    run: Run
    predicates: np.ndarray
    pairs: np.ndarray
    causes: np.ndarray
    said: np.ndarray
    phrases: np.ndarray

    @property
    def said_a_truth(self) -> np.ndarray:
        """Whether the pair's best predicate is one of its true ones, if not this one."""
        return np.isin(self.pairs, self.pairs[self.said == self.predicates])


def judge_all(truth: SceneGraphDataset, run: Run, k: int) -> Judged:
    columns, start = [], 0
    for true in true_graphs(truth):
        if len(true.predicates):
            found = judge(true, prediction := run.of(true), run.limit)
            pairs, phrases = true.triplet_pairs + start, has_phrases(true, prediction)
            columns.append((true.predicates, pairs, found.causes(k), found.said, phrases))
            start += len(true.pairs)
    if not columns:
        raise InputError(f"{truth.path} has no relation to recall")
    return Judged(run, *map(np.concatenate, zip(*columns)))
