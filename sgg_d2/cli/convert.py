"""`sgg-d2 convert`: write a dataset in another format."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..io.convert import convert, how_to_open, prepare_target, without_unreadable
from ..io.formats import FORMATS
from ..io.formats.base import ReadOptions
from ..io.open import open_as_stored
from ..utils.errors import printable_lines


def main(argv: Sequence[str], prog: str) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(
        prog, description="Write a dataset in another format, and warn about anything left out."
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", type=Path, help="a dataset, detections or predictions")
    add(
        "target",
        metavar="TARGET",
        type=Path,
        help="the file to write: X.jsonl, X.csv, X.json (COCO), X.label-studio.json, X.yaml (a TSV "
        "dataset) or X.tsv (one TSV)",
    )
    add("--format", choices=FORMATS, metavar="NAME", help="the source's format: %(choices)s")
    add("--labelmap", metavar="FILE", type=Path, help="the label map, for a source without one")
    add("--no-images", action="store_true", help="do not copy images into the target")
    add("--overwrite", action="store_true", help="replace the target's files if they exist")
    args = parser.parse_args(argv)
    source = open_as_stored(
        args.source, ReadOptions(args.format, names=args.labelmap, exhaustive=True)
    )
    source = without_unreadable(source, args.target)
    prepare_target(source, args.target, not args.no_images, args.overwrite)
    for omission in convert(source, args.target, images=not args.no_images):
        print(f"{prog}: warning: {args.target} does not hold {omission}", file=sys.stderr)
    print(f"Wrote {len(source.positions):,} images to {args.target}.")
    if steps := how_to_open(source, args.target):
        print(printable_lines(steps))
