"""Random access to the rows of a text file. A large one stays on disk."""

import os
import shutil
import tempfile
import weakref
from array import array
from codecs import BOM_UTF8
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.arrays import MAX_ROW_BYTES
from ...utils.errors import InputError, StaleIndexError
from ...utils.files import is_gzipped, open_binary

# A smaller file is scanned in a blink, so its .lineidx is never read and cannot be stale.
_SCAN_BELOW = 64 << 20
_SPOT_CHECKS = 64
_WRITTEN_TOGETHER = 60  # seconds by which an index may be older than its file
# Reading a short row costs less than asking the system for it. Workers share the one copy.
_KEEP_BELOW = 32 << 20


class LineFile:
    """The non-blank lines of a file, by row number. Safe to use from forked workers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open()
        self._size = os.fstat(self._descriptor).st_size
        self._content = (
            os.pread(self._descriptor, self._size, 0) if self._size < _KEEP_BELOW else None
        )
        self._line_numbers: np.ndarray | None = None
        if self._size < _SCAN_BELOW or not self._load_index():
            self._scan()

    def _open(self) -> None:
        with open_binary(self.path) as source:
            if is_gzipped(self.path):  # gzip cannot seek, so rows come from a nameless copy
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(source, copy)
                    self._descriptor = os.dup(copy.fileno())
            else:
                self._descriptor = os.dup(source.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()

    def _scan(self) -> None:
        starts, numbers = array("q"), array("q")
        offset = len(BOM_UTF8) if os.pread(self._descriptor, 3, 0) == BOM_UTF8 else 0
        with open(self._descriptor, "rb", buffering=1 << 20, closefd=False) as file:
            file.seek(offset)
            for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), b""), 1):
                if len(line) > MAX_ROW_BYTES:
                    limit = f"the limit of {MAX_ROW_BYTES >> 20} MB"
                    raise InputError(f"{self.path}, line {number}: the row is longer than {limit}")
                if not line.isspace():
                    starts.append(offset)
                    numbers.append(number)
                offset += len(line)
        self._starts = np.array([*starts, offset], dtype=np.int64)
        self._line_numbers = np.array(numbers, dtype=np.int64)

    def _load_index(self) -> bool:
        """Take the rows from the .lineidx, if there is one and it fits the file."""
        try:
            index = self.path.with_suffix(".lineidx")
            if index.stat().st_mtime < self.path.stat().st_mtime - _WRITTEN_TOGETHER:
                return False
            offsets = index.read_bytes().split()
            self._starts = np.array([*map(int, offsets), self._size], dtype=np.int64)
        except (OSError, ValueError, OverflowError):
            return False
        if not offsets or self._starts[0] != 0 or (np.diff(self._starts) <= 0).any():
            return False
        if (
            os.pread(self._descriptor, 3, 0) == BOM_UTF8
            or np.diff(self._starts).max() > MAX_ROW_BYTES
        ):
            return False
        return all(map(self._whole_line, np.linspace(0, len(self) - 1, _SPOT_CHECKS, dtype=int)))

    def _whole_line(self, row: int) -> bytes | None:
        """The row, or None if its offsets do not frame exactly one line."""
        start, end = self._starts[row : row + 2].tolist()
        before = min(start, 1)
        data = os.pread(self._descriptor, end - start + before, start - before)
        line = data[before:].rstrip()
        if b"\n" in line or (before and not data.startswith(b"\n")):
            return None
        return line if data.endswith(b"\n") or end == self._size else None

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> bytes:
        if self._line_numbers is not None:
            return self.head(row, self._size).rstrip()
        line = self._whole_line(row)
        if line is None:
            raise self._stale(row)
        return line

    def _stale(self, row: int) -> StaleIndexError:
        index = self.path.with_suffix(".lineidx")
        return StaleIndexError(f"{index} does not fit {self.path} at line {row + 1}; delete it")

    def head(self, row: int, size: int) -> bytes:
        """At most the first `size` bytes of a row."""
        start, end = self._starts[row : row + 2].tolist()
        size = min(size, end - start)
        if self._line_numbers is None and start:
            data = os.pread(self._descriptor, size + 1, start - 1)
            if not data.startswith(b"\n"):
                raise self._stale(row)
            return data[1:]
        if self._content is not None:
            return self._content[start : start + size]
        return os.pread(self._descriptor, size, start)

    def place(self, row: int) -> str:
        number = row + 1 if self._line_numbers is None else self._line_numbers[row]
        return f"{self.path}, line {int(number)}"
