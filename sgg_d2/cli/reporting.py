"""What analyze, compare and view share: their flags, and how tables are put out."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..analysis.tables import SUFFIXES, Table, format_tables
from ..dataset import SceneGraphDataset
from ..graph import MODES
from ..metrics.comparison import MetricSet
from ..metrics.protocols import PROTOCOLS
from ..utils.files import atomic_write, refuse_existing
from .options import positive


def add_scoring_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mode", choices=MODES, help="picks a folder's file, or says what a file does not")
    add("--protocol", choices=PROTOCOLS, help="default: sg-benchmark-vg, or -oi on Open Images")
    add("--k", type=positive, default=50, help="the cut-off; default: %(default)s")
    add("--figure", action="append", metavar="KEY", help="default: the protocol's headline ones")


def metric_set_from_flags(truth: SceneGraphDataset, args: argparse.Namespace) -> MetricSet:
    return MetricSet(truth, args.protocol, args.k, args.figure)


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=SUFFIXES, default="text", help="default: %(default)s")
    add("--json", dest="format", action="store_const", const="json", help="--format json")
    add("--out", metavar="DIR", type=Path, help="gets each table in every format, and plots")
    add("--overwrite", action="store_true", help="replace earlier tables in --out")


def write_tables(tables: Sequence[Table], args: argparse.Namespace) -> None:
    print(format_tables(tables, args.format))
    if not args.out:
        return
    from ..viewer.plots import PLOTS, plot_table  # Matplotlib is slow to import

    # The prefix keeps them apart from a dataset's files, such as VRD's predicates.json.
    files = {
        args.out / f"table-{table.key}.{suffix}": f"{format_tables([table], form)}\n".encode()
        for table in tables
        for form, suffix in SUFFIXES.items()
    }
    files.update({args.out / f"table-{x.key}.png": plot_table(x) for x in tables if x.key in PLOTS})
    refuse_existing(files, args.overwrite)
    for path, content in files.items():
        with atomic_write(path) as file:
            file.write(content)
