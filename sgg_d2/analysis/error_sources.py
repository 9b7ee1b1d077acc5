"""The tables of `sgg-d2 analyze`."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, gaps
from ..metrics.comparison import MetricSet
from ..transforms.adjustment import count_predicates
from ..utils.errors import InputError
from .baseline import freq_overlap
from .misses import (
    CAUSES,
    HIT,
    NOT_FOUND,
    NOT_IN_FILE,
    WRONG_CLASS,
    WRONG_PREDICATE,
    Judged,
    judge_all,
)
from .prior import count_prior
from .tables import Table

_GIVEN = {"sgdet": "Predicted objects", "predcls": "True objects", "forced": "True pairs too"}
_GROUPS = {"head": 0.5, "body": 0.9, "tail": 1.0}  # the share of all triplets at which each ends
_CONFUSIONS = 10


def analyze(
    metric_set: MetricSet, runs: Sequence[Run], train: Sequence[SceneGraphDataset] = ()
) -> list[Table]:
    """`runs` are one model's, in the order of MODES. The first gives the tables by predicate."""
    truth, k = metric_set.truth, metric_set.k
    judged = [judge_all(truth, run, k) for run in runs]
    counts = count_predicates(train or [truth.distinct()], runs[0].names)
    if not counts[: len(truth.vocabulary.predicates)].any():
        raise InputError(f"{train[0].path} has none of the predicates of {truth.path}")
    tables = [_sources(metric_set, runs, train), _causes(judged, k)]
    missing = gaps(truth, runs)
    for table in tables:
        table.notes += missing
    if detected := [x for x in judged if x.run.mode in ("sgdet", "sgcls")]:
        tables.append(_box_pairs(detected))
    basis = "training" if train else "test"
    return [*tables, *_by_predicate(judged, counts, k, basis), _confusions(judged[0])]


def _sources(
    metric_set: MetricSet, runs: Sequence[Run], train: Sequence[SceneGraphDataset]
) -> Table:
    own, key = {run.mode: run for run in runs}, metric_set.keys[0]
    models = {runs[0].name: {x: metric_set.value(run.predictions, x) for x, run in own.items()}}
    notes = [f"there are no {x} predictions" for x in _GIVEN if x not in own]
    if train:
        names = runs[0].names
        for dataset in train:
            names = names.union(dataset.vocabulary)
        prior = count_prior(chain(*(x.with_vocabulary(names) for x in train)), names)
        boxes = Run("", runs[0].mode, runs[0].predictions, names)
        models["Freq+Overlap"] = {
            mode: metric_set.value(freq_overlap(prior, metric_set.truth, boxes, mode), mode)
            for mode in _GIVEN
            if mode != "sgdet" or mode in own
        }
    else:
        notes.append("the row of Freq+Overlap needs --train")
    rows: list[list[Any]] = []
    for name, by_mode in models.items():
        steps = [*map(by_mode.get, _GIVEN), 1.0]
        lost = [None if a is None or b is None else b - a for a, b in pairwise(steps)]
        rows.append([name, *steps[:-1], *lost])
    columns = ["Model", *_GIVEN.values(), "Lost to detection", "to pairs", "to predicates"]
    return Table(
        "sources", f"Error sources: {key} under {metric_set.protocol}", columns, rows, notes
    )


def _causes(judged: Sequence[Judged], k: int) -> Table:
    counts = np.array([np.bincount(x.causes, minlength=len(CAUSES)) for x in judged]).T
    shown = len(CAUSES) if counts[NOT_IN_FILE].any() else NOT_IN_FILE
    rows = [[cause, *row] for cause, row in zip(CAUSES[1:shown], counts[1:].tolist())]
    rows += [["all misses", *counts[1:].sum(axis=0).tolist()], ["hits", *counts[HIT].tolist()]]
    notes = []
    for one, absent in zip(judged, counts[NOT_IN_FILE]):
        mode, limit = one.run.mode, one.run.limit
        if absent:
            cut = f"keeps {limit} triplets an image" if limit else "may keep only its best triplets"
            notes.append(
                f"the {mode} file {cut}, so for {absent} misses it cannot tell a pair that was not "
                "proposed from a wrong predicate or a low rank; test with TEST.TRIPLETS_PER_IMAGE 0"
            )
        if rivals := int((one.said_a_truth & (one.causes == WRONG_PREDICATE)).sum()):
            notes.append(f"in {mode}, {rivals} wrong predicates are another true one of their pair")
    columns = ["Cause", *(x.run.mode for x in judged)]
    return Table("causes", f"True triplets that the best {k} miss", columns, rows, notes)


def _box_pairs(judged: Sequence[Judged]) -> Table:
    rows = [
        [x.run.mode, 1 - np.isin(x.causes, (NOT_FOUND, WRONG_CLASS)).mean(), x.phrases.mean()]
        for x in judged
    ]
    title = "Box-pair recall: true triplets that the detections allow"
    return Table("box_pairs", title, ["Mode", "Triplets", "Phrases"], rows)


def frequency_groups(counts: np.ndarray) -> np.ndarray:
    """(K,): 0, 1 or 2 for head, body or tail. A predicate is in the group in which it starts."""
    order = np.argsort(-counts, kind="stable")
    before = (counts[order].cumsum() - counts[order]) / max(counts.sum(), 1)
    return np.searchsorted(list(_GROUPS.values())[:-1], before, "right")[order.argsort()]


def _by_predicate(judged: Sequence[Judged], counts: np.ndarray, k: int, basis: str) -> list[Table]:
    names, groups = judged[0].run.names.predicates, frequency_groups(counts)
    true = np.bincount(judged[0].predicates, minlength=len(names))
    hits = np.array([np.bincount(x.predicates, x.causes == HIT, len(names)) for x in judged]).T
    modes, labels = [x.run.mode for x in judged], list(_GROUPS)
    each = [
        [names[i], labels[groups[i]], int(true[i]), *(hits[i] / true[i]).tolist()]
        for i in np.argsort(-counts, kind="stable")
        if true[i]
    ]
    grouped = [
        [label, int(own.sum()), int(true[own].sum()), *(hits[own].sum(axis=0) / true[own].sum())]
        for number, label in enumerate(labels)
        if (own := (groups == number) & (true > 0)).any()
    ]
    note = f"the head's predicates make half of the {basis} triplets, and the tail's the last tenth"
    title = f"Share of triplets in the best {k}, by"
    return [
        Table("groups", f"{title} group", ["Group", "Predicates", "True", *modes], grouped, [note]),
        Table("predicates", f"{title} predicate", ["Predicate", "Group", "True", *modes], each),
    ]


def _confusions(judged: Judged) -> Table:
    names, wrong = judged.run.names.predicates, (judged.said >= 0) & ~judged.said_a_truth
    counts = Counter(zip(judged.predicates[wrong].tolist(), judged.said[wrong].tolist()))
    rows = [
        [names[true], names[said], count, float(count / (judged.predicates == true).sum())]
        for (true, said), count in counts.most_common(_CONFUSIONS)
    ]
    columns = ["True", "Predicted", "Triplets", "Share of the true"]
    note = "pairs for which the model names another of their true predicates are left out"
    return Table("confusions", f"Commonest confusions, in {judged.run.mode}", columns, rows, [note])
