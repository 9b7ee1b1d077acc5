"""Flags that several commands share."""

import argparse


def add_overrides(parser: argparse.ArgumentParser, purpose: str) -> None:
    """Add `--set KEY VALUE`, whose values are collected in the flat list `overrides`."""
    parser.add_argument(
        "--set",
        dest="overrides",
        action="extend",
        nargs=2,
        default=[],
        metavar=("KEY", "VALUE"),
        help=f"{purpose}; may be repeated",
    )


def add_plugins(parser: argparse.ArgumentParser) -> None:
    """Add `--plugin`, whose values are collected in `plugins`, for `load_plugins`."""
    parser.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="your own Python code, which registers parts of the model; may be repeated",
    )


def _whole_number(text: str, least: int) -> int:
    if not (text.isdecimal() and int(text) >= least):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
    return int(text)


def seed(text: str) -> int:
    """Parse a random seed: a whole number from 0."""
    return _whole_number(text, 0)


def positive(text: str) -> int:
    """Parse a whole number from 1."""
    return _whole_number(text, 1)
