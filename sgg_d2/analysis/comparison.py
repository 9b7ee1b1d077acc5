"""The tables of `sgg-d2 compare`."""

from collections.abc import Sequence
from itertools import combinations, product

import numpy as np

from ..datasets.runs import Run, gaps, one_mode
from ..metrics.comparison import MetricSet, paired_lead
from ..metrics.statistics import bootstrap
from ..utils.errors import InputError
from .misses import judge_all
from .tables import Table

_INTERVAL = ["95% from", "to"]


def compare(metric_set: MetricSet, models: list[list[Run]], seed: int = 0) -> list[Table]:
    """Each model's figures; with several, their differences; on forced pairs, their agreement."""
    if not any(len(graph.predicates) for graph in metric_set.truth):
        raise InputError(f"{metric_set.truth.path} has no relation to recall")
    runs = one_mode(models)
    images, scores, leads = len(metric_set.truth.positions), [], []
    figures = [metric_set.figures(run.predictions, run.mode) for run in runs]
    for run, own in zip(runs, figures):
        intervals = bootstrap(own, images, seed)
        for key, figure in own.items():
            value = figure(np.ones(images + 1))
            scores.append([run.name, run.mode, key, value, *intervals.get(key, (None, None))])
    for key, (a, b) in product(metric_set.keys, combinations(range(len(runs)), 2)):
        lead = paired_lead([figures[b][key]], [figures[a][key]], images, seed)
        clear = "yes" if lead.low > 0 or lead.high < 0 else "no"
        leads.append([runs[b].name, runs[a].name, key, *lead, clear])

    title = f"Scores under {metric_set.protocol}, on {images:,} images"
    tables = [Table("scores", title, ["Model", "Mode", "Figure", "Value", *_INTERVAL], scores)]
    notes = ["the interval covers the choice of test images, and not that of training seeds"]
    if len({run.mode for run in runs}) > 1:
        notes.append("the files are of different modes, so the models were not given the same")
    if leads:
        columns = ["Model", "Against", "Figure", "Lead", *_INTERVAL, "Clear of 0"]
        tables.append(
            Table("differences", "Differences, by paired bootstrap", columns, leads, notes)
        )
    missing = gaps(metric_set.truth, runs)
    for table in tables:
        table.notes += missing
    forced = [run for own in models for run in own if run.mode == "forced"]
    if len(forced) == len(models):
        tables += _agreement(metric_set, forced)
    return tables


def _agreement(metric_set: MetricSet, runs: Sequence[Run]) -> list[Table]:
    judged = [judge_all(metric_set.truth, run, metric_set.k) for run in runs]
    names, right = [run.name for run in runs], [x.said == x.predicates for x in judged]
    ensembles = [[name, *(float((a | b).mean()) for b in right)] for name, a in zip(names, right)]
    triplets = [
        {(pair, said) for pair, said in zip(x.pairs.tolist(), x.said.tolist()) if said >= 0}
        for x in judged
    ]
    shared = [
        [name, *(len(a & b) / len(a | b) if a | b else None for b in triplets)]
        for name, a in zip(names, triplets)
    ]
    either = "the diagonal has each model alone; elsewhere a triplet is right if either model is"
    notes = [either, *gaps(metric_set.truth, runs)]
    return [
        Table("ensembles", "Predicate accuracy on true pairs", ["", *names], ensembles, notes),
        Table("similarity", "Shared triplets, of all distinct ones", ["", *names], shared),
    ]
