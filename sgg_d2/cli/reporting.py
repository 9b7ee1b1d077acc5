"""The arguments and the table output that the scoring commands share."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from ..analysis.tables import SUFFIXES, ResultTable, format_tables
from ..graph.dataset import SceneGraphDataset
from ..graph.scene_graph import MODES
from ..io.answers import COORDINATES_HELP, AnswerOptions, open_box_free_truth
from ..io.open import open_dataset
from ..io.runs import Run, open_runs
from ..metrics.comparison import MetricSet
from ..metrics.open_vocabulary import NOVEL_SPLITS
from ..metrics.protocols import PROTOCOLS
from ..utils.errors import InputError, abbreviate
from ..utils.outputs import atomic_write, prepare_outputs
from .options import positive


def scoring_parser(
    prog: str, description: str, nargs: int | str, train: str, truth: str = "GT"
) -> argparse.ArgumentParser:
    """Return a parser of the ground truth, the predictions, --mode and --train.

    Args:
        nargs: How many predictions the command takes, as in argparse.
        train: What the command uses the training sets for.
        truth: The name of the first argument in the usage line.
    """
    parser = argparse.ArgumentParser(prog, description=description)
    add = parser.add_argument
    add("truth", metavar=truth, help="the ground truth, in any supported format")
    add(
        "predictions",
        metavar="PREDICTIONS",
        nargs=nargs,
        type=Path,
        help="a file or a run's folder",
    )
    add(
        "--mode",
        choices=MODES,
        help="what the model was given; it selects a file in a run's folder, and sets the mode of "
        "a file that states none",
    )
    add("--train", action="append", default=[], metavar="FILE", help=f"a training set, {train}")
    add = parser.add_argument_group("a language model's answers").add_argument
    add(
        "--answers",
        action="store_true",
        help="read plain JSON as answers, whose faults count as misses; raw text always is",
    )
    add(
        "--coordinates",
        action="append",
        default=[],
        metavar="UNIT[,ORDER]",
        help=f"{COORDINATES_HELP}; give it once, or once for each of the PREDICTIONS",
    )
    add("--aliases", type=Path, metavar="FILE", help="a group of synonyms on each line")
    return parser


def truth_from_flags(args: argparse.Namespace) -> SceneGraphDataset:
    """Open the ground truth. For the protocol names, it needs no boxes."""
    path = Path(args.truth)
    if args.protocol == "names":
        return open_box_free_truth(path) or open_dataset(path)
    try:
        return open_dataset(path)
    except InputError:
        box_free = None
        with suppress(InputError):
            box_free = open_box_free_truth(path)
        if box_free is None:
            raise
    raise InputError(f"{path}: it has no boxes; score it with --protocol names")


def runs_from_flags(
    truth: SceneGraphDataset, args: argparse.Namespace, names: Sequence[str] | None = None
) -> list[list[Run]]:
    """Return `open_runs` of the arguments of `scoring_parser`."""
    count = len(args.predictions)
    stated = args.coordinates if len(args.coordinates) > 1 else (args.coordinates or [None]) * count
    if len(stated) != count:
        raise InputError(f"--coordinates is given {len(stated)} times for {count} predictions")
    is_given = args.answers or args.coordinates or args.aliases
    answers = [AnswerOptions(x, args.aliases) for x in stated if is_given]
    return open_runs(truth, args.predictions, args.mode, names, answers)


def one_run_from_flags(truth: SceneGraphDataset, args: argparse.Namespace) -> Run:
    """Open the predictions of a command that takes one model in one mode."""
    (runs,) = runs_from_flags(truth, args)
    if len(runs) > 1:
        modes = abbreviate([run.mode for run in runs])
        raise InputError(f"{args.predictions[0]} has the modes {modes}; choose one with --mode")
    return runs[0]


def _cutoffs(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def add_protocol_flags(parser: argparse.ArgumentParser, several_k: bool) -> None:
    """Add --protocol, its options and --k."""
    add = parser.add_argument
    add(
        "--protocol",
        choices=PROTOCOLS,
        help="how to score; default: sg-benchmark-oi on Open Images, and otherwise sg-benchmark-vg",
    )
    add(
        "--threshold",
        type=float,
        metavar="SCORE",
        help="the lowest score that counts for precision, recall and F1; "
        "default: 0.5 in ap, 0 in names",
    )
    add(
        "--labelled-subjects",
        action="store_true",
        help="for ap: count only the predictions whose subject has a ground-truth triplet, and "
        "only the attributes of boxes that have a ground-truth attribute",
    )
    add(
        "--novel",
        metavar="FILE",
        help=f"report base and novel names apart: a list of the novel ones, or "
        f"{', '.join(NOVEL_SPLITS)}",
    )
    if several_k:
        add("--k", type=_cutoffs, nargs="+", default=[], help="the Ks of recall at K, as in 20 50")
    else:
        add("--k", type=lambda x: [positive(x)], nargs=1, default=[], help="the K; default: 50")


def protocol_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of `add_protocol_flags`, as keywords of `evaluate` and of MetricSet."""
    names = ("protocol", "threshold", "labelled_subjects", "novel")
    return {name: getattr(args, name) for name in names} | {"k": list(chain(*args.k))}


def add_metric_flags(parser: argparse.ArgumentParser, several_k: bool = False) -> None:
    """Add the flags that `metric_set_from_flags` reads."""
    add_protocol_flags(parser, several_k)
    parser.add_argument(
        "--metric",
        action="append",
        metavar="KEY",
        help="a metric to report, such as mR@50, or ap:triplet/mAP of another protocol; "
        "default: the protocol's headline metrics",
    )


def metric_set_from_flags(
    truth: SceneGraphDataset, args: argparse.Namespace, train: Sequence[SceneGraphDataset] = ()
) -> MetricSet:
    """Return the metrics that the flags of `add_metric_flags` select."""
    # The name goes into stored tables, which must not show where the user keeps the files.
    name = Path(args.truth).name if Path(args.truth).is_absolute() else args.truth
    return MetricSet(truth, keys=args.metric, name=name, train=train, **protocol_options(args))


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `write_tables` reads."""
    add = parser.add_argument
    add("--format", choices=SUFFIXES, default="text", help="how to print; default: %(default)s")
    add("--json", dest="format", action="store_const", const="json", help="short for --format json")
    add("--out", metavar="DIR", type=Path, help="also save each table in every format, with plots")
    add("--overwrite", action="store_true", help="replace earlier tables in --out")


def write_tables(tables: Sequence[ResultTable], args: argparse.Namespace) -> None:
    """Print the tables. With --out, also save them in every format, and save their plots."""
    print(format_tables(tables, args.format))
    if not args.out:
        return
    from ..viewer.plots import PLOTS, plot_table  # Matplotlib is slow to import.

    files = {}
    for table in tables:
        # The prefix keeps these apart from a dataset's files, such as VRD's predicates.json.
        stem = f"table-{table.key}"
        for form, suffix in SUFFIXES.items():
            files[args.out / f"{stem}.{suffix}"] = f"{format_tables([table], form)}\n".encode()
        if table.key in PLOTS:
            files[args.out / f"{stem}.png"] = plot_table(table)
    prepare_outputs(files, overwrite=args.overwrite)
    for path, content in files.items():
        with atomic_write(path) as file:
            file.write(content)
