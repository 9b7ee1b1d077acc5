"""Write files so that each appears whole or not at all, and never in place of an input.

A file is first written as a hidden draft beside its place, and then renamed.
"""

import errno
import gzip
import os
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import orjson

from .errors import InputError
from .files import files_read, is_gzipped
from .system import uninterrupted

_DRAFT_NAME = re.compile(r"\.(?P<final_name>.+)\.[0-9a-f]{8}\.partial", re.DOTALL)
# The parts of the draft folder of several files.
_LOCK = "lock"
_UNFINISHED = "unfinished"
_FINISHED = "finished"


def claim_outputs(
    outputs: Iterable[Path], *, inputs: Iterable[Path] = (), overwrite: bool = True
) -> None:
    """Raise an InputError unless `outputs` may be written, and clear their abandoned drafts.

    Args:
        outputs: The files that are about to be written.
        inputs: The files that will be read later. These are never replaced, and neither are
            those that the command has read already.
        overwrite: Whether other existing files may be replaced.
    """
    outputs = list(outputs)
    clear_abandoned_drafts(outputs)
    existing = [path for path in outputs if path.exists()]
    if not existing:
        return
    resolved_inputs = {path.resolve() for path in (*inputs, *files_read())}
    # Inputs come first, so that --overwrite is never suggested where it would not help.
    for path in existing:
        if path.resolve() in resolved_inputs:
            raise InputError(f"{path} is part of the input; choose another name for the output")
    if not overwrite:
        raise InputError(f"{existing[0]} exists; choose another name, or add --overwrite")


def _draft_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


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
    draft = _draft_path(path)
    try:
        with name_file_if_disk_full(path), open(draft, "wb") as file:
            # The lock tells `clear_abandoned_drafts` that this draft is still being written.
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


def write_json(path: Path, value: Any) -> None:
    """Write `value` as indented JSON, atomically."""
    with atomic_write(path) as file:
        file.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


@contextmanager
def atomic_write_many(path: Path) -> Iterator[Path]:
    """Yield a stand-in for `path`. It and all that is written beside it appear together.

    `path` is the file that names the others, or a folder. It is absent while they are moved into
    place, so a reader never finds a mix of old and new files. If the process is killed in that
    moment, `clear_abandoned_drafts` finishes the move.
    """
    draft = _draft_path(path)
    unfinished = draft / _UNFINISHED
    try:
        unfinished.mkdir(parents=True)
        with name_file_if_disk_full(path), open(draft / _LOCK, "wb") as lock:
            try_lock(lock)
            yield unfinished / path.name
            for file in _files_under(unfinished):
                _prepare_move(file, path.parent / file.relative_to(unfinished))
            with uninterrupted():
                unfinished.rename(draft / _FINISHED)
                _move_into_place(draft, path)
    except OSError as error:
        if Path(str(error.filename)).is_relative_to(draft):
            error.filename = str(path)
        raise
    finally:
        if not (draft / _FINISHED).exists():
            shutil.rmtree(draft, ignore_errors=True)


def _files_under(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _prepare_move(file: Path, target: Path) -> None:
    """Do whatever can fail before any old file is touched."""
    if target.is_dir():
        raise InputError(f"{target} is a folder; choose another name for the output")
    with open(file, "rb") as opened:
        os.fsync(opened.fileno())


def _move_into_place(draft: Path, path: Path) -> None:
    """Move a draft folder's finished files beside `path`. This can be repeated after a kill."""
    finished = draft / _FINISHED
    main = finished / path.name
    if main.exists():
        if os.path.lexists(path):
            path.rename(draft / "replaced")
        for file in _files_under(finished):
            if not file.is_relative_to(main):
                target = path.parent / file.relative_to(finished)
                target.parent.mkdir(exist_ok=True)
                shutil.move(file, target)
        main.rename(path)
    shutil.rmtree(draft, ignore_errors=True)


def clear_abandoned_drafts(paths: Iterable[Path]) -> None:
    """Delete the drafts of `paths` that a killed process left. Those still in use are kept."""
    names_by_folder = defaultdict(set)
    for path in paths:
        names_by_folder[path.parent].add(path.name)
    for folder, names in names_by_folder.items():
        for draft, path in drafts_in(folder):
            if path.name in names:
                with suppress(FileNotFoundError):  # its writer has just finished
                    _clear_if_abandoned(draft, path)


def drafts_in(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each draft in `folder`, with the path that it is a draft of."""
    for draft in folder.glob(".*.partial"):
        if match := _DRAFT_NAME.fullmatch(draft.name):
            yield draft, folder / match["final_name"]


def _clear_if_abandoned(draft: Path, path: Path) -> None:
    is_folder = draft.is_dir()
    with open(draft / _LOCK, "ab") if is_folder else open(draft, "r+b") as lock:
        if not try_lock(lock):
            return
        if is_folder:
            _move_into_place(draft, path)
        else:
            draft.unlink()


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
