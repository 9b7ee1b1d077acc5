"""The one error that bad input raises, and how it learns where the input was."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CONTROL = "[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"


class InputError(ValueError):
    """A file, setting or value from the user cannot be used. The message is the whole report."""

    problem = "unreadable row"  # what `sgg-d2 check` calls it


class UnknownName(InputError):
    problem = "unknown name"


class DanglingRelation(InputError):
    problem = "dangling relation"


class InBothSplits(InputError):
    problem = "in both splits"


class StaleIndexError(InputError):
    """An index does not fit its file, so no row of that file can be trusted."""


class located:
    """Puts `place` (a file, a row, an object) in front of any InputError raised inside."""

    def __init__(self, place: object) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, InputError):
            raise type(error)(f"{self._place}: {error}") from None


_problems: ContextVar[list[InputError] | None] = ContextVar("problems", default=None)


@contextmanager
def collecting_problems() -> Iterator[list[InputError]]:
    """Inside, readers list the records that they refuse, and go on without them."""
    found: list[InputError] = []
    token = _problems.set(found)
    try:
        yield found
    finally:
        _problems.reset(token)


class skippable:
    """`located`, around a record that is skipped while problems are being collected."""

    def __init__(self, place: object = None) -> None:
        self._start = "" if place is None else f"{place}: "

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> bool:
        if not isinstance(error, InputError):
            return False
        placed = type(error)(f"{self._start}{error}")
        if (found := _problems.get()) is None or isinstance(error, StaleIndexError):
            raise placed from None
        found.append(placed)
        return True


def message_of(error: InputError | OSError) -> str:
    """The line that a command prints."""
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    # A data loader's worker puts its traceback in front of the message.
    return str(error).rpartition(f"{__name__}.{type(error).__name__}: ")[2].strip()


def check_version(what: str, found: Any, known: int) -> None:
    if found != known:
        raise InputError(
            f"{what} version {brief(found)} is unknown to this release, which reads version "
            f"{known}; upgrade sgg_d2"
        )


def brief(value: Any, limit: int = 60) -> str:
    """A value as it can be quoted in a one-line message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """A user's text in which control characters are spelled out, for a terminal or a picture."""
    return re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], text)


def abbreviate(names: Collection[Any], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    shown = ", ".join(str(name) for name in list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def check_choice(what: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{what} is {brief(value)}; choose from {', '.join(choices)}")
