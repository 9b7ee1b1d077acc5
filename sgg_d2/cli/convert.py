"""sgg-d2 convert."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..datasets.convert import convert, existing_files
from ..datasets.open import open_as_stored
from ..formats.options import ReadOptions
from ..utils.files import refuse_existing, refuse_replacing


def main(argv: Sequence[str], prog: str) -> None:
    parser = argparse.ArgumentParser(
        prog, description="Write a dataset in another format, and say what that cannot hold."
    )
    add = parser.add_argument
    add("source", metavar="SOURCE", type=Path, help="a dataset, detections or predictions")
    add("target", metavar="TARGET", type=Path, help="X.jsonl, X.json (COCO), X.yaml or X.tsv (TSV)")
    add("--labelmap", metavar="FILE", type=Path, help="the names of a source that has none")
    add("--no-images", action="store_true", help="copy no pictures into the target")
    add("--overwrite", action="store_true", help="replace the target's files")
    args = parser.parse_args(argv)
    source = open_as_stored(args.source, ReadOptions(names=args.labelmap))
    refuse_replacing(found := existing_files(args.target), source.source_files())
    refuse_existing(found, args.overwrite)
    for what in convert(source, args.target, images=not args.no_images):
        print(f"{prog}: warning: {args.target} does not hold {what}", file=sys.stderr)
    print(f"Wrote {len(source.positions):,} images to {args.target}.")
