"""Rows of a CSV file, whichever of comma, semicolon and tab separates them."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from ...utils.errors import InputError, brief, skippable
from ...utils.files import open_binary

_DELIMITERS = ",;\t"
_UTF_16 = ("\udcff\udcfe", "\udcfe\udcff")


def delimiter_of(line: str) -> str:
    return min(_DELIMITERS, key=lambda mark: (mark not in line, line.find(mark)))


def check_encoding(cells: Iterable[str]) -> None:
    """Bytes that are not UTF-8 could be in any of Windows' code pages."""
    if not (text := "".join(cells)).isascii() and re.search("[\udc80-\udcff]", text):
        raise InputError('save the file as UTF-8; in Excel that is "CSV UTF-8"')


def read_rows(path: Path, checked: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The line number and the stripped cells of each row that is not empty.

    Unless they are `checked`, the caller must `check_encoding` of the cells that it uses.
    """
    with (
        open_binary(path) as raw,
        io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape", "") as file,
    ):
        try:
            # A title above the table may hold a mark too, but fewer of them.
            start = islice((line for line in file if any(x in line for x in _DELIMITERS)), 3)
            first = max(start, key=lambda line: line.count(delimiter_of(line)), default="")
            file.seek(0)
            reader = csv.reader(file, delimiter=delimiter_of(first), skipinitialspace=True)
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    # UTF-16 has its mark at the start, and would be no table at all.
                    check_encoding(cells if checked or cells[0].startswith(_UTF_16) else ())
                    yield reader.line_num, cells
        except (csv.Error, InputError) as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def read_columns(
    path: Path, names: Sequence[str], spellings: Mapping[str, str] | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Like `read_rows`, for the named columns of a file with a header, in the order named.

    `spellings` gives the name that another heading stands for, both in lower case.
    """
    rows = read_rows(path)
    wanted = [name.lower() for name in names]
    line, header = next(((n, row) for n, row in rows if wanted[0] in map(str.lower, row)), (1, []))
    header = [(spellings or {}).get(cell.lower(), cell.lower()) for cell in header]
    if missing := [name for name in names if name.lower() not in header]:
        raise InputError(f"{path}, line {line}: the header has no column {missing[0]}")
    columns = [header.index(name) for name in wanted]
    last = max(columns)
    for line, row in rows:
        if len(row) <= last or any(row[len(header) :]):
            cause = f"{len(row)} cells under {len(header)} headings"
        elif "" in (cells := [row[column] for column in columns]):
            cause = f"{names[cells.index('')]} is empty"
        else:
            if cells[0].lower() != wanted[0]:  # files that were joined repeat their header
                yield line, cells
            continue
        with skippable(f"{path}, line {line}"):
            raise InputError(cause)


def read_ids(path: Path) -> set[str]:
    """The first cell of each row. A heading is harmless, since no image has it for an id."""
    return {row[0] for _, row in read_rows(path)}


def number(what: str, text: str) -> float:
    """A finite number. A comma is the decimal mark."""
    try:
        if math.isfinite(value := float(text.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"{what} is {brief(text)}, which is not a finite number")
