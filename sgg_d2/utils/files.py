"""Read text and JSON files, gzipped or not, and keep track of which files a command reads."""

import gzip
import io
import os
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import orjson

from .errors import InputError, check_path, located

StrPath = str | os.PathLike[str]

# A gzipped file may expand past this size only if it stays below this ratio. Labels reach about 20.
_GZIP_FREE_BYTES = 256 << 20
_GZIP_MAX_RATIO = 100

_files_read: set[str] | None = None  # None while no command is running


def is_gzipped(path: Path) -> bool:
    """Return whether the file name ends in ".gz", in any case."""
    return path.suffix.lower() == ".gz"


def plain_suffix(path: Path) -> str:
    """Return the lower-case extension without any ".gz": ".json" for a.json and A.JSON.gz."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


def plain_stem(path: Path) -> str:
    """Return the name without its extension and any ".gz": "a.v2" for a.v2.json.gz."""
    return (path.with_suffix("") if is_gzipped(path) else path).stem


def separate_split(path: Path) -> tuple[Path, str | None]:
    """Separate a path such as "a.h5#train" into the file and the name of the split.

    The split is None if the path has no "#", or if a file exists under the whole name.
    """
    name, _, split = path.name.rpartition("#")
    return (path.with_name(name), split) if name and not path.exists() else (path, None)


def portable_path(folder: Path, file: StrPath) -> str:
    """Return the path by which a file stored in `folder` should refer to `file`.

    The path is relative if `file` is inside `folder`, so that the folder can be moved as a whole.
    Otherwise it is absolute.
    """
    path = Path(os.path.abspath(file))
    folder = Path(os.path.abspath(folder))
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


@contextmanager
def recording_reads() -> Iterator[None]:
    """Remember the files that are read inside, so that no output replaces one of them."""
    global _files_read
    outer = _files_read
    _files_read = set()
    try:
        yield
    finally:
        _files_read = outer


def record_read(path: StrPath) -> None:
    """Add a file to `files_read`. `open_binary` does this itself."""
    if _files_read is not None:
        _files_read.add(os.path.abspath(path))


def files_read() -> list[Path]:
    """Return the labels, listings and configs that the running command has read so far."""
    return list(map(Path, _files_read or ()))


class _LimitedGzip(io.RawIOBase):
    """Expands a gzipped file, and fails if it expands far more than any real data does."""

    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        self._expanded = gzip.GzipFile(fileobj=compressed)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._expanded.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._expanded.readinto(buffer)
        size = self._expanded.tell()
        if size > _GZIP_FREE_BYTES and size > _GZIP_MAX_RATIO * self._compressed.tell():
            raise OSError(
                f"it expands past the limit of {_GZIP_FREE_BYTES >> 20} MB and {_GZIP_MAX_RATIO} "
                "times its size; if that is right, unpack it first"
            )
        return count


@contextmanager
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file for reading. A failure raises an InputError that names it."""
    check_path(path)
    record_read(path)
    try:
        with open(path, "rb") as file:
            yield io.BufferedReader(_LimitedGzip(file)) if is_gzipped(path) else file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def read_start(path: Path) -> bytes:
    """Return the first 64 KB of a plain or gzipped file."""
    with open_binary(path) as file:
        return file.read(1 << 16)


def check_not_pickled(start: bytes) -> None:
    """Raise an InputError if a file's first bytes are those of a pickle, or of torch's archive."""
    is_torch_archive = start.startswith(b"PK") and b"data.pkl" in start[:1024]
    if is_torch_archive or re.match(rb"\x80[\x02-\x05]", start):
        raise InputError(
            "it is a pickle, and loading one can run code; export it from the codebase that wrote "
            'it, as "From a pickle" in docs/formats.md shows'
        )


def decode_text(data: bytes) -> str:
    """Decode UTF-8 with or without a byte order mark, or raise an InputError."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        check_not_pickled(data)
        raise InputError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    """Read a plain or gzipped UTF-8 file. A failure raises an InputError that names it."""
    with open_binary(path) as file:
        data = file.read()
    with located(path):
        return decode_text(data)


def parse_json(data: bytes) -> Any:
    """Parse JSON, or raise an InputError that gives the position of the fault."""
    try:
        return orjson.loads(data.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        text = decode_text(data)
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        position = f"{line}column {error.colno}"
        if text[error.pos :].startswith(("NaN", "Infinity", "-Infinity")):
            raise InputError(f"the value at {position} is not a finite number") from None
        raise InputError(f"invalid JSON at {position}: {error.msg}") from None


def read_json(path: Path) -> Any:
    """Read a plain or gzipped JSON file. A failure raises an InputError that names it."""
    with open_binary(path) as file:
        data = file.read()
    with located(path):
        return parse_json(data)


def digest(parts: Iterable[bytes]) -> str:
    """Return a 128-bit hash of the concatenated `parts`, in hexadecimal."""
    result = blake2b(digest_size=16)
    for part in parts:
        result.update(part)
    return result.hexdigest()


def file_digest(path: StrPath) -> str:
    """Return the `digest` of a file's content, which is read in chunks."""
    with open(path, "rb") as file:
        return digest(iter(partial(file.read, 1 << 20), b""))
