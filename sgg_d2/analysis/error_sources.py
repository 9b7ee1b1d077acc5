"""The tables of `sgg-d2 analyze`, and the Freq+Overlap baseline that they compare with."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ..graph.adjustment import count_predicates
from ..graph.dataset import SceneGraphDataset
from ..graph.scene_graph import SceneGraph, at_size, triplet_scores
from ..graph.vocabulary import Vocabulary
from ..io.runs import Run, iterate_with_progress
from ..metrics.comparison import MetricSet
from ..metrics.matching import NEVER, pairwise_iou
from ..metrics.statistics import ratio
from ..utils.errors import InputError
from .misses import CAUSES, RunDiagnosis, diagnose_run
from .prior import SparsePrior, count_sparse_prior
from .tables import ResultTable

_TRIPLETS_PER_IMAGE = 100  # As many as a test keeps by default.


def freq_overlap(
    prior: SparsePrior,
    names: Vocabulary,
    truth: SceneGraphDataset,
    mode: str,
    detections: SceneGraphDataset | None = None,
) -> Iterator[SceneGraph]:
    """Yield the baseline's predictions: the most frequent predicate for each overlapping pair.

    Args:
        prior, names: The frequency prior, and the vocabulary of its ids.
        truth: The ground truth. It gives the objects in predcls, and also the pairs in forced mode.
        mode: What the baseline is given.
        detections: Gives the objects in sgdet.
    """
    best_predicates = prior.best_predicates()
    for gt in iterate_with_progress(truth):
        given = gt if detections is None else detections.get(gt.image_id)
        if given is not None:
            given = at_size(given, gt.width, gt.height).in_units_of(gt).with_vocabulary(names)
            pairs = gt.pairs[gt.triplet_pairs] if mode == "forced" else None
            yield freq_overlap_graph(best_predicates, given, pairs)


def freq_overlap_graph(
    best_predicates: tuple[np.ndarray, np.ndarray],
    given: SceneGraph,
    given_pairs: np.ndarray | None = None,
) -> SceneGraph:
    """Return the baseline's prediction for the labelled boxes of one image.

    Args:
        best_predicates: What `SparsePrior.best_predicates` returns.
        given_pairs: (n, 2) pairs that all get a triplet, in place of the overlapping ones.
    """
    predicates, probs = best_predicates
    box_scores = np.ones(len(given.boxes)) if given.scores is None else given.scores
    pairs = given_pairs
    if pairs is None:
        touching = pairwise_iou(given.boxes, given.boxes, extra=int(not given.normalized)) > 0
        np.fill_diagonal(touching, False)
        pairs = np.argwhere(touching)
    classes = tuple(given.labels[pairs].T)
    scores = triplet_scores(box_scores, pairs, probs[classes])
    order = np.argsort(-scores, kind="stable")
    if given_pairs is None:
        order = order[scores[order] > 0][:_TRIPLETS_PER_IMAGE]
    return SceneGraph.from_relations(
        np.column_stack([pairs, predicates[classes]])[order],
        image_id=given.image_id,
        normalized=given.normalized,
        vocabulary=given.vocabulary,
        boxes=given.boxes,
        labels=given.labels,
        scores=box_scores,
        attributes=given.attributes,
        attribute_scores=given.attribute_scores,
        triplet_scores=scores[order],
    )


# Each of these modes gives the model more of the ground truth than the one before.
_MODE_HEADINGS = {
    "sgdet": "Predicted objects",
    "predcls": "True objects",
    "forced": "True objects and pairs",
}
_LOSS_HEADINGS = ("Lost to detection", "Lost to pairs", "Lost to predicates")
_GROUP_NAMES = ("head", "body", "tail")
_GROUP_ENDS = (0.5, 0.9)  # The shares of all triplets at which the head and the body end.
_RARE_CAUSES = ("pair not in the file", "prediction already used")  # listed only if they occur
_MAX_CONFUSIONS = 10
_MAX_MATRIX_PREDICATES = 30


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
    diagnoses = [diagnose_run(metric_set, run) for run in runs]
    frequencies = count_predicates(train or [truth.distinct()], diagnoses[0].names)
    if not frequencies[: len(truth.vocabulary.predicates)].any():
        raise InputError(f"{train[0].path} has none of the predicates of {truth.path}")
    where = "above the threshold" if metric_set.cutoff == NEVER else f"in the top {metric_set.k}"
    tables = [_sources(metric_set, runs, train), _causes(diagnoses, where)]
    with_predicted_objects = [x for x in diagnoses if x.run.mode in ("sgdet", "sgcls")]
    if with_predicted_objects and metric_set.protocol != "names":
        tables.append(_box_pairs(with_predicted_objects))
    tables += _by_predicate(diagnoses, frequencies, where, "training" if train else "test")
    setting = metric_set.setting(run.mode for run in runs)
    return [replace(table, setting=setting) for table in [*tables, _confusions(diagnoses[0])]]


def _sources(
    metric_set: MetricSet, runs: Sequence[Run], train: Sequence[SceneGraphDataset]
) -> ResultTable:
    """Return the paper's Table 4: the score in each mode, and the steps between the scores."""
    key = metric_set.keys[0]
    is_ap = metric_set.protocol == "ap"
    model_scores = {}
    warnings = []
    for run in runs:
        _, values, run_warnings = metric_set.score(run.predictions, run.stated_mode)
        model_scores[run.mode] = values[key]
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
        steps = [by_mode.get(mode) for mode in _MODE_HEADINGS]
        losses = [None if a is None or b is None else b - a for a, b in pairwise([*steps, 1.0])]
        rows.append([name, *steps, *losses])
    title = f"Error sources: {key} under {metric_set.description}"
    columns = ["Model", *_MODE_HEADINGS.values(), *_LOSS_HEADINGS]
    return ResultTable("sources", title, columns, rows, notes)


def _baseline_scores(
    metric_set: MetricSet, run: Run, train: Sequence[SceneGraphDataset]
) -> dict[str, float | None]:
    """Score Freq+Overlap in each mode. It has an sgdet score only if `run` has detected boxes."""
    truth = metric_set.truth
    names = reduce(Vocabulary.union, [x.vocabulary for x in (truth, run.predictions, *train)])
    prior = count_sparse_prior(chain(*(x.with_vocabulary(names) for x in train)), names)
    scores = {}
    for mode in _MODE_HEADINGS:
        if mode != "sgdet" or run.mode == "sgdet":
            detections = run.predictions if mode == "sgdet" else None
            graphs = freq_overlap(prior, names, truth, mode, detections)
            scores[mode] = metric_set.score(graphs, mode).values[metric_set.keys[0]]
    return scores


def _causes(diagnoses: Sequence[RunDiagnosis], where: str) -> ResultTable:
    counts = {cause: [int((x.causes == cause).sum()) for x in diagnoses] for cause in CAUSES}
    hits, left_out = counts.pop("hit"), counts.pop("not counted")
    shown = {cause: n for cause, n in counts.items() if any(n) or cause not in _RARE_CAUSES}
    totals = {"all misses": list(map(sum, zip(*shown.values()))), "hits": hits}
    rows = [[heading, *row] for heading, row in (shown | totals).items()]
    notes = []
    for index, diagnosis in enumerate(diagnoses):
        run = diagnosis.run
        if num_unexplained := counts["pair not in the file"][index]:
            cut = "may keep only its best triplets"
            if run.limit:
                cut = f"keeps {run.limit} triplets per image"
            notes.append(
                f"the {run.mode} file {cut}, so for {num_unexplained} misses it cannot tell a pair "
                "that was not proposed from a wrong predicate or a low rank; test with "
                "TEST.TRIPLETS_PER_IMAGE 0, or predict with --top-k 0 --threshold 0"
            )
        also_true = diagnosis.predicts_a_true_predicate[diagnosis.causes == "wrong predicate"]
        if also_true.any():
            notes.append(
                f"in {run.mode}, {also_true.sum()} of the wrong predicates are another true "
                "predicate of the same pair"
            )
        if num_left_out := left_out[index]:
            notes.append(f"in {run.mode}, the protocol leaves out {num_left_out:,} true triplets")
    notes += [f"{x}: {CAUSES[x]}" for x in shown if any(shown[x]) and x != "pair not in the file"]
    title = f"Why true triplets are not {where}"
    return ResultTable("causes", title, ["Cause", *(x.run.mode for x in diagnoses)], rows, notes)


def _box_pairs(diagnoses: Sequence[RunDiagnosis]) -> ResultTable:
    rows = []
    for x in diagnoses:
        masks = ~np.isin(x.causes, ("subject or object not found", "wrong class")), x.has_phrase
        shares = [ratio(mask[x.is_counted].sum(), x.is_counted.sum()) for mask in masks]
        rows.append([x.run.mode, *shares])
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
    diagnoses: Sequence[RunDiagnosis], frequencies: np.ndarray, where: str, split: str
) -> list[ResultTable]:
    """Return recall by frequency group and by predicate. `split` is where `frequencies` is from."""
    names = diagnoses[0].names.predicates
    groups = frequency_groups(frequencies)
    # A protocol may leave out other triplets in each mode.
    count = partial(np.bincount, minlength=len(names))
    counted = np.column_stack([count(x.gt_predicates[x.is_counted]) for x in diagnoses])
    totals = counted.max(axis=1)
    hits = np.column_stack([count(x.gt_predicates[x.causes == "hit"]) for x in diagnoses])
    predicate_rows = [
        [names[i], _GROUP_NAMES[groups[i]], int(totals[i]), *map(ratio, hits[i], counted[i])]
        for i in np.argsort(-frequencies, kind="stable")
        if totals[i]
    ]
    group_rows = []
    for group, name in enumerate(_GROUP_NAMES):
        members = (groups == group) & (totals > 0)
        if total := int(totals[members].sum()):
            shares = map(ratio, hits[members].sum(axis=0), counted[members].sum(axis=0))
            group_rows.append([name, int(members.sum()), total, *shares])

    title = f"Share of true triplets {where}, by"
    columns = ["True triplets", *(x.run.mode for x in diagnoses)]
    note = (
        f"the head is the most frequent predicates, which make up half of the {split} triplets; "
        "the tail is the rarest, which make up a tenth"
    )
    by_group, by_predicate = ["Group", "Predicates", *columns], ["Predicate", "Group", *columns]
    return [
        ResultTable("groups", f"{title} group", by_group, group_rows, [note]),
        ResultTable("predicates", f"{title} predicate", by_predicate, predicate_rows),
    ]


def _confusions(diagnosis: RunDiagnosis) -> ResultTable:
    names = diagnosis.names.predicates
    gt = diagnosis.gt_predicates[diagnosis.is_counted]
    pred = diagnosis.pred_predicates[diagnosis.is_counted]
    wrong = (pred >= 0) & ~diagnosis.predicts_a_true_predicate[diagnosis.is_counted]
    counts = Counter(zip(gt[wrong].tolist(), pred[wrong].tolist()))
    rows = [
        [names[gt_id], names[pred_id], count, float(count / (gt == gt_id).sum())]
        for (gt_id, pred_id), count in counts.most_common(_MAX_CONFUSIONS)
    ]
    title = f"Most frequent confusions, in {diagnosis.run.mode}"
    columns = ["True predicate", "Predicted", "Triplets", "Share of the true predicate"]
    note = "a pair is left out if the model predicts another of its true predicates"
    matrix = _confusion_matrix(names, gt, pred, diagnosis.run.mode)
    return ResultTable("confusions", title, columns, rows, [note], plot_data=matrix)


def _confusion_matrix(
    names: Sequence[str], gt: np.ndarray, pred: np.ndarray, mode: str
) -> ResultTable:
    """Return the share of each frequent true predicate for which each predicate is predicted."""
    frequent = [index for index, _ in Counter(gt.tolist()).most_common(_MAX_MATRIX_PREDICATES)]
    rows = []
    for index in frequent:
        predicted = pred[gt == index]
        shares = [float((predicted == other).mean()) for other in frequent]
        without_pair = float((predicted < 0).mean())
        rest = max(1 - sum(shares) - without_pair, 0.0)
        rows.append([f"{names[index]} ({len(predicted):,})", *shares, rest, without_pair])
    columns = ["", *(names[index] for index in frequent), "(another)", "(no such pair)"]
    return ResultTable("confusion_matrix", f"Confusion of predicates, in {mode}", columns, rows)
