"""The tables of `sgg-d2 analyze`."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..dataset import SceneGraphDataset
from ..datasets.runs import Run, missing_prediction_notes
from ..metrics.comparison import MetricSet
from ..metrics.statistics import unit_weights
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
    RunDiagnosis,
    diagnose_run,
)
from .prior import count_sparse_prior
from .tables import ResultTable

# Each of these modes gives the model more of the ground truth than the one before.
_MODE_HEADINGS = {
    "sgdet": "Predicted objects",
    "predcls": "True objects",
    "forced": "True objects and pairs",
}
_LOSS_HEADINGS = ("Lost to detection", "Lost to pairs", "Lost to predicates")
_GROUP_NAMES = ("head", "body", "tail")
_GROUP_ENDS = (0.5, 0.9)  # The shares of all triplets at which the head and the body end.
_MAX_CONFUSIONS = 10


def analyze(
    metric_set: MetricSet, runs: Sequence[Run], train: Sequence[SceneGraphDataset] = ()
) -> list[ResultTable]:
    """Return tables that show where one model loses its score.

    Args:
        metric_set: The ground truth and the cut-off. Its first metric is the score.
        runs: The model's prediction files, in the order of MODES. The confusions are the first's.
        train: The training sets, which give the Freq+Overlap baseline and the predicates'
            frequencies. Without them, the frequencies are those of the ground truth.
    """
    truth = metric_set.truth
    diagnoses = [diagnose_run(truth, run, metric_set.k) for run in runs]
    frequencies = count_predicates(train or [truth.distinct()], runs[0].names)
    if not frequencies[: len(truth.vocabulary.predicates)].any():
        raise InputError(f"{train[0].path} has none of the predicates of {truth.path}")
    tables = [_sources(metric_set, runs, train), _causes(diagnoses, metric_set.k)]
    for table in tables:
        table.notes += missing_prediction_notes(truth, runs)
    if with_predicted_objects := [x for x in diagnoses if x.run.mode in ("sgdet", "sgcls")]:
        tables.append(_box_pairs(with_predicted_objects))
    tables += _by_predicate(diagnoses, frequencies, metric_set.k, "training" if train else "test")
    return [*tables, _confusions(diagnoses[0])]


def _sources(
    metric_set: MetricSet, runs: Sequence[Run], train: Sequence[SceneGraphDataset]
) -> ResultTable:
    """Return the paper's Table 4: the score in each mode, and the steps between the scores."""
    key = metric_set.keys[0]
    is_ap = metric_set.protocol == "ap"
    model_scores = {}
    warnings = []
    for run in runs:
        metrics, run_warnings = metric_set.score(run.predictions, run.mode)
        model_scores[run.mode] = metrics[key](unit_weights(len(metric_set.truth.positions)))
        warnings += [f"{run.mode}: {warning}" for warning in run_warnings]
    scores = {runs[0].name: model_scores}
    notes = [f"there are no {x} predictions" for x in _MODE_HEADINGS if x not in model_scores]
    notes += warnings
    if is_ap and key.startswith("attributes/"):
        notes.append("Freq+Overlap predicts no attributes, so it has no row")
    elif train:
        scores["Freq+Overlap"] = _baseline_scores(metric_set, runs[0], train)
        if is_ap:
            notes.append("Freq+Overlap predicts only one predicate per pair, which limits its AP")
    else:
        notes.append("add --train for a row with the Freq+Overlap baseline")
    rows: list[list[Any]] = []
    for name, by_mode in scores.items():
        values = [by_mode.get(mode) for mode in _MODE_HEADINGS]
        losses = [None if a is None or b is None else b - a for a, b in pairwise([*values, 1.0])]
        rows.append([name, *values, *losses])
    title = f"Error sources: {key} under {metric_set.description}"
    columns = ["Model", *_MODE_HEADINGS.values(), *_LOSS_HEADINGS]
    return ResultTable("sources", title, columns, rows, notes)


def _baseline_scores(
    metric_set: MetricSet, run: Run, train: Sequence[SceneGraphDataset]
) -> dict[str, float | None]:
    """Score Freq+Overlap in each mode. It has an sgdet score only if `run` has detected boxes."""
    vocabulary = run.names
    for dataset in train:
        vocabulary = vocabulary.union(dataset.vocabulary)
    prior = count_sparse_prior(chain(*(x.with_vocabulary(vocabulary) for x in train)), vocabulary)
    run = Run(run.name, run.mode, run.predictions, vocabulary)
    return {
        mode: metric_set.value(freq_overlap(prior, metric_set.truth, run, mode), mode)
        for mode in _MODE_HEADINGS
        if mode != "sgdet" or run.mode == "sgdet"
    }


def _causes(diagnoses: Sequence[RunDiagnosis], k: int) -> ResultTable:
    # The counts have a row for each cause, and a column for each run.
    counts = np.array([np.bincount(x.causes, minlength=len(CAUSES)) for x in diagnoses]).T
    end = len(CAUSES) if counts[NOT_IN_FILE].any() else NOT_IN_FILE
    rows = [[cause, *row] for cause, row in zip(CAUSES[1:end], counts[1:].tolist())]
    rows += [["all misses", *counts[1:].sum(axis=0).tolist()], ["hits", *counts[HIT].tolist()]]
    notes = []
    for diagnosis, num_unexplained in zip(diagnoses, counts[NOT_IN_FILE]):
        run = diagnosis.run
        if num_unexplained:
            cut = "may keep only its best triplets"
            if run.limit:
                cut = f"keeps {run.limit} triplets per image"
            notes.append(
                f"the {run.mode} file {cut}, so for {num_unexplained} misses it cannot tell a pair "
                "that was not proposed from a wrong predicate or a low rank; test with "
                "TEST.TRIPLETS_PER_IMAGE 0"
            )
        also_true = diagnosis.predicts_a_true_predicate & (diagnosis.causes == WRONG_PREDICATE)
        if also_true.any():
            notes.append(
                f"in {run.mode}, {also_true.sum()} of the wrong predicates are another true "
                "predicate of the same pair"
            )
    title = f"Why true triplets are missing from the top {k}"
    return ResultTable("causes", title, ["Cause", *(x.run.mode for x in diagnoses)], rows, notes)


def _box_pairs(diagnoses: Sequence[RunDiagnosis]) -> ResultTable:
    rows = [
        [x.run.mode, 1 - np.isin(x.causes, (NOT_FOUND, WRONG_CLASS)).mean(), x.has_phrase.mean()]
        for x in diagnoses
    ]
    title = "Box-pair recall: the share of true triplets whose boxes were detected"
    return ResultTable("box_pairs", title, ["Mode", "Triplets", "Phrases"], rows)


def frequency_groups(counts: np.ndarray) -> np.ndarray:
    """Return (K,) 0, 1 or 2 for each predicate in the head, the body or the tail.

    Predicates are lined up by descending `counts`, and each belongs to the group in which its
    first triplet falls.
    """
    order = np.argsort(-counts, kind="stable")
    share_before = (counts[order].cumsum() - counts[order]) / max(counts.sum(), 1)
    return np.searchsorted(_GROUP_ENDS, share_before, "right")[order.argsort()]


def _by_predicate(
    diagnoses: Sequence[RunDiagnosis], frequencies: np.ndarray, k: int, split: str
) -> list[ResultTable]:
    """Return recall by frequency group and by predicate. `split` is where `frequencies` is from."""
    names = diagnoses[0].run.names.predicates
    groups = frequency_groups(frequencies)
    totals = np.bincount(diagnoses[0].gt_predicates, minlength=len(names))
    hits = np.array(
        [np.bincount(x.gt_predicates, x.causes == HIT, len(names)) for x in diagnoses]
    ).T
    predicate_rows = [
        [names[i], _GROUP_NAMES[groups[i]], int(totals[i]), *(hits[i] / totals[i]).tolist()]
        for i in np.argsort(-frequencies, kind="stable")
        if totals[i]
    ]
    group_rows = []
    for group, name in enumerate(_GROUP_NAMES):
        members = (groups == group) & (totals > 0)
        if total := int(totals[members].sum()):
            group_rows.append([name, int(members.sum()), total, *hits[members].sum(axis=0) / total])

    title = f"Share of true triplets in the top {k}, by"
    columns = ["True triplets", *(x.run.mode for x in diagnoses)]
    note = (
        f"the head is the most frequent predicates, which make up half of the {split} triplets; "
        "the tail is the rarest, which make up a tenth"
    )
    return [
        ResultTable(
            "groups", f"{title} group", ["Group", "Predicates", *columns], group_rows, [note]
        ),
        ResultTable(
            "predicates", f"{title} predicate", ["Predicate", "Group", *columns], predicate_rows
        ),
    ]


def _confusions(diagnosis: RunDiagnosis) -> ResultTable:
    names = diagnosis.run.names.predicates
    gt = diagnosis.gt_predicates
    pred = diagnosis.pred_predicates
    wrong = (pred >= 0) & ~diagnosis.predicts_a_true_predicate
    counts = Counter(zip(gt[wrong].tolist(), pred[wrong].tolist()))
    rows = [
        [names[gt_id], names[pred_id], count, float(count / (gt == gt_id).sum())]
        for (gt_id, pred_id), count in counts.most_common(_MAX_CONFUSIONS)
    ]
    title = f"Most frequent confusions, in {diagnosis.run.mode}"
    columns = ["True predicate", "Predicted", "Triplets", "Share of the true predicate"]
    note = "a pair is left out if the model predicts another of its true predicates"
    return ResultTable("confusions", title, columns, rows, [note])
