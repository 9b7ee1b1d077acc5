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


def _whole_number(text: str, least: int) -> int:
    if not (text.isdecimal() and int(text) >= least):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
    return int(text)


def seed(text: str) -> int:
    return _whole_number(text, 0)


def positive(text: str) -> int:
    return _whole_number(text, 1)
