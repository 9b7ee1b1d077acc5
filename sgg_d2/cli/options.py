"""Flags that several commands share."""

import argparse


def add_overrides(parser: argparse.ArgumentParser, purpose: str) -> None:
    """`--set KEY VALUE`, any number of times, as one flat list in `overrides`."""
    parser.add_argument(
        "--set",
        dest="overrides",
        action="extend",
        nargs=2,
        default=[],
        metavar=("KEY", "VALUE"),
        help=f"{purpose}; may be repeated",
    )
