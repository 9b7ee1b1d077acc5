"""Read text, JSON and YAML files, gzipped or not, and write files atomically."""

import errno
import gzip
import os
import secrets
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import orjson
import yaml

from .errors import InputError, located

StrPath = str | os.PathLike[str]


def is_gzipped(path: Path) -> bool:
    """Return whether the file name ends in ".gz", in any case."""
    return path.suffix.lower() == ".gz"


def plain_suffix(path: Path) -> str:
    """Return the lower-case extension without any ".gz": ".json" for a.json and A.JSON.gz."""
    return (path.with_suffix("") if is_gzipped(path) else path).suffix.lower()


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
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file for reading. A failure raises an InputError that names it."""
    opener: Any = gzip.open if is_gzipped(path) else open
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def decode_text(data: bytes) -> str:
    """Decode UTF-8 with or without a byte order mark, or raise an InputError."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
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


def yaml_problem(error: yaml.YAMLError) -> str:
    """Describe a YAML error in one line."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return "invalid YAML: " + " ".join(str(error).split())
    if isinstance(error, yaml.constructor.ConstructorError) and "python/" in error.problem:
        return f"line {mark.line + 1}: Python tags are refused, because they can run code"
    return f"line {mark.line + 1}: invalid YAML: {error.problem}"


def read_yaml(path: Path) -> Any:
    """Read a YAML file, refusing Python tags. A failure raises an InputError that names it."""
    try:
        return yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path}: {yaml_problem(error)}") from None


@contextmanager
def name_file_if_disk_full(path: Path) -> Iterator[None]:
    """Attach `path` to a "disk full" error, because the system does not name the file."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def draft_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new hidden file beside `path`, and delete it afterwards unless it was renamed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with name_file_if_disk_full(path), open(draft, "wb") as file:
            # The lock tells `remove_partial_files` that this draft is still being written.
            try_lock(file)
            yield file
    except OSError as error:
        if str(error.filename) == str(draft):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` only once it is complete. A .gz file is gzipped."""
    with draft_file(path) as file:
        if is_gzipped(path):
            zipped: Any = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
            with zipped:
                yield zipped
        else:
            yield file
        file.flush()
        os.fsync(file.fileno())
        file.close()
        os.replace(file.name, path)


def try_lock(file: IO[bytes]) -> bool:
    """Lock an open file without waiting, and return False if it is already locked.

    Where there are no locks (Windows and some network file systems), return True.
    """
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (OSError, ImportError):
        pass
    return True


def remove_partial_files(folder: Path, patterns: Iterable[str]) -> None:
    """Delete the draft files that a killed process left in `folder`.

    Args:
        folder: Where to look. Drafts that are still being written are kept.
        patterns: Glob patterns for the final names of the files.
    """
    for pattern in patterns:
        for path in folder.glob(f".{pattern}.????????.partial"):
            with suppress(FileNotFoundError), open(path, "r+b") as file:
                if try_lock(file):
                    path.unlink()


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


def check_output(
    outputs: Iterable[Path], *, inputs: Iterable[Path] = (), overwrite: bool = True
) -> None:
    """Raise an InputError unless the files `outputs` may be written.

    Args:
        outputs: The files that are about to be written.
        inputs: The files that are being read. These are never replaced.
        overwrite: Whether other existing files may be replaced.
    """
    outputs = list(outputs)
    resolved_inputs = {path.resolve() for path in inputs}
    # Inputs come first, so that --overwrite is never suggested where it would not help.
    for path in outputs:
        if path.resolve() in resolved_inputs:
            raise InputError(f"{path} is part of the input; choose another name for the output")
    for path in outputs:
        if not overwrite and path.exists():
            raise InputError(f"{path} exists; choose another name, or add --overwrite")


def write_json(path: Path, value: Any) -> None:
    """Write `value` as indented JSON, atomically."""
    with atomic_write(path) as file:
        file.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
