"""sgg-d2 analyze."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..analysis.error_sources import analyze
from ..datasets.open import open_dataset
from ..datasets.runs import open_runs, short_names
from ..graph import MODES
from ..utils.errors import InputError
from .reporting import add_output_flags, add_scoring_flags, metric_set_from_flags, write_tables


def main(argv: Sequence[str], prog: str) -> None:
    parser = argparse.ArgumentParser(prog, description="Show where a model loses its score.")
    add = parser.add_argument
    add("truth", metavar="GT", help="the ground truth, in any supported format")
    add(
        "predictions",
        metavar="PREDICTIONS",
        nargs="*",
        type=Path,
        help="one model's: a run's folder, or a file for each mode",
    )
    for mode in MODES:
        add(f"--{mode}", metavar="FILE", type=Path, help=f"a {mode} file that does not say so")
    add("--train", action="append", metavar="FILE", help="gives Freq+Overlap, and the groups")
    add_scoring_flags(parser)
    add_output_flags(parser)
    args = parser.parse_intermixed_args(argv)
    given = [(file, args.mode) for file in args.predictions]
    given += [(file, mode) for mode in MODES if (file := getattr(args, mode))]
    if not given:
        parser.error("name the predictions")
    if args.figure and args.figure[1:]:
        parser.error("the error sources are of one --figure")

    truth = open_dataset(args.truth)
    runs = [run for file, mode in given for run in open_runs(truth, [file], mode)[0]]
    runs.sort(key=lambda run: MODES.index(run.mode))
    names = truth.vocabulary
    for run, later in zip(runs, [*runs[1:], None]):
        names = names.union(run.names)
        if later and later.mode == run.mode:
            raise InputError(
                f"{run.predictions.path} and {later.predictions.path} are both {run.mode} "
                "predictions; for two models use sgg-d2 compare, and for files that state no mode "
                "--sgdet, --predcls and --forced"
            )
    runs = [replace(run, name=short_names([given[0][0]])[0], names=names) for run in runs]
    train = [open_dataset(file) for file in args.train or ()]
    write_tables(analyze(metric_set_from_flags(truth, args), runs, train), args)
