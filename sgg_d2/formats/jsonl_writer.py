"""A JSON Lines file that grows an image at a time, and that a killed process can go on with."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import orjson

from ..errors import InputError
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .journal import JobWriter, JournaledTables, differences, lock_journal, partial_path
from .jsonl import UNREADABLE, graph_line, header_line


class JsonLinesWriter(JobWriter):
    def __init__(
        self,
        path: Path,
        image_ids: Sequence[str],
        vocabulary: Vocabulary,
        job: dict[str, Any],
        overwrite: bool = False,
    ) -> None:
        """`job`, which goes in the header, is all else that decides the output."""
        self.paths, self._path, self._ids = [path], path, image_ids
        self.job, self._overwrite = job, overwrite
        self._header = header_line(vocabulary, job=job)
        self._journal = path.with_name(f"{path.name}.journal")

    def open(self, stack: ExitStack) -> JournaledTables | None:
        path, job, overwrite = self._path, self.job, self._overwrite
        path.parent.mkdir(parents=True, exist_ok=True)
        journal = lock_journal(stack, self._journal)
        partial = partial_path(path)
        if not overwrite and path.exists() and not partial.exists():
            self._check_job(path, job)
            return None
        if partial.exists() and _first_line(partial) != self._header:
            if not overwrite and journal.tell():
                self._check_job(partial, job)
            journal.truncate(0)
        elif not partial.exists():
            journal.truncate(0)
        partial.touch()  # so that an earlier result stays until this one is whole
        return JournaledTables(stack, journal, [path])

    def _check_job(self, path: Path, job: dict[str, Any]) -> None:
        if (theirs := _job_in(path)) is None:
            raise InputError(f"{path} exists; choose another --out, or add --overwrite")
        if message := differences(path, job, theirs):
            raise InputError(message)

    def rows(self, index: int, result: SceneGraph | str) -> list[bytes]:
        """An image that could not be read gets a line with no objects, and the reason."""
        if isinstance(result, str):
            reason = result.encode(errors="replace").decode()
            record = {"unreadable": reason, "id": self._ids[index], "objects": []}
            line = orjson.dumps(record) + b"\n"
        else:
            line = graph_line(result, self._path.parent)
        return [line if index else self._header + line]

    def finish(self, tables: JournaledTables | None) -> int:
        if tables is not None:
            tables.finish(indexed=())
        self._journal.unlink(missing_ok=True)
        with open(self._path, "rb") as file:
            return sum(line.startswith(UNREADABLE) for line in file)


def holds_another_job(path: Path, job: dict[str, Any]) -> bool:
    """Whether the file, or the part of it that is written, is anything but this job's."""
    files = [x for x in (path, partial_path(path)) if x.exists() and x.stat().st_size]
    return any(_job_in(file) != job for file in files)


def _job_in(path: Path) -> dict[str, Any] | None:
    try:
        return dict(orjson.loads(_first_line(path))["job"])
    except (ValueError, KeyError, TypeError):
        return None


def _first_line(path: Path) -> bytes:
    with open(path, "rb") as file:
        return file.readline(1 << 26)
