"""Tables that grow a row at a time, so that a killed job can resume.

Each further process of a job writes a shard: a folder named after its first image. So any number
of processes can resume what any other number has left.
"""

import glob
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from ..graph import SceneGraph
from ..utils.errors import InputError
from ..utils.files import atomic_write, digest, try_lock


def partial_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def lock_journal(stack: ExitStack, path: Path) -> IO[bytes]:
    """Open a journal for this process alone, until `stack` closes."""
    journal = stack.enter_context(open(path, "a+b"))  # noqa: SIM115
    if not try_lock(journal):
        raise InputError(f"{path.parent}: another process is writing these files")

    @stack.callback
    def drop_if_unused() -> None:
        if path.exists() and not path.stat().st_size:
            path.unlink()

    return journal


def differences(out: Path, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str | None:
    """Why one job cannot go on with the files of another; None if it can."""
    if differing := [key for key, value in ours.items() if value != theirs.get(key)]:
        return (
            f"{out} holds a job that differs in its {' and '.join(differing)}; choose another "
            "--out, or add --overwrite"
        )
    return None


class JournaledTables:
    """Rows go to X.partial, and then every table's new length goes to the journal.

    So the journal's last whole record is a state that all tables reached. Opening cuts them back
    to it, and `done` is the number of records.
    """

    def __init__(self, stack: ExitStack, journal: IO[bytes], paths: Sequence[Path]) -> None:
        self._journal, self._paths = journal, paths
        for path in paths:  # from a `finish` that was cut short
            if path.exists() and not partial_path(path).exists():
                path.rename(partial_path(path))
        self._files = [stack.enter_context(open(partial_path(x), "ab")) for x in paths]  # noqa: SIM115
        # After a power cut a table can be shorter than the journal says.
        ends = self._ends()
        reached = (ends <= [file.tell() for file in self._files]).all(axis=1) & ends.any(axis=1)
        self.rewind(len(ends) if reached.all() else int(reached.argmin()))

    def rewind(self, done: int) -> None:
        """Keep only the first `done` records."""
        self.done = done
        self._lengths = self._ends()[done - 1] if done else np.zeros(len(self._paths), "<i8")
        self._journal.truncate(done * self._lengths.nbytes)
        for file, length in zip(self._files, self._lengths):
            file.truncate(length)

    def row_sizes(self) -> np.ndarray:
        """(done, tables): the bytes that each record added."""
        return np.diff(self._ends(), axis=0, prepend=0)

    def records(self) -> Iterator[list[bytes]]:
        """The rows of each record, read back."""
        with ExitStack() as stack:
            files = [stack.enter_context(open(partial_path(x), "rb")) for x in self._paths]
            for sizes in self.row_sizes():
                yield [file.read(size) for file, size in zip(files, sizes.tolist())]

    def _ends(self) -> np.ndarray:
        """(records, tables)."""
        self._journal.seek(0)
        data, width = self._journal.read(), len(self._paths)
        return np.frombuffer(data, "<i8", len(data) // (8 * width) * width).reshape(-1, width)

    def append(self, rows: Sequence[bytes]) -> None:
        """One record: a line, or nothing, for each table."""
        for file, row in zip(self._files, rows):
            file.write(row)
            file.flush()
        self._lengths = self._lengths + [len(row) for row in rows]
        self._journal.write(self._lengths.astype("<i8").tobytes())
        self._journal.flush()
        self.done += 1

    def finish(self, indexed: Collection[Path]) -> None:
        """Give each table its name. The `indexed` get a .lineidx, made from the journal alone."""
        for path, file, ends in zip(self._paths, self._files, self._ends().T):
            os.fsync(file.fileno())
            if path in indexed:
                with atomic_write(path.with_suffix(".lineidx")) as index:
                    np.savetxt(index, np.append(0, ends[:-1]), "%d")
            partial_path(path).rename(path)


class JobWriter(ABC):
    """Makes files of one graph, or one problem, for each image of a job.

    Any process may make `rows`. Only one calls `open` and `finish`.
    """

    paths: list[Path]  # its tables
    job: dict[str, Any]  # all that decides their content

    @abstractmethod
    def open(self, stack: ExitStack) -> JournaledTables | None:
        """The tables as an equal job left them, or empty ones. None if that job is finished."""

    @abstractmethod
    def rows(self, index: int, result: SceneGraph | str) -> list[bytes]:
        """An image's record. Any file that is the image's own is written first."""

    def intact(self, tables: JournaledTables, start: int) -> int:
        """How many of these records, of the images from `start` on, still have their own files."""
        return tables.done

    @abstractmethod
    def finish(self, tables: JournaledTables | None) -> int:
        """Returns how many images could not be read, in this run and those before it."""


def share_of(runs: Sequence[range], rank: int, size: int) -> Iterator[range]:
    """Of the images in `runs`, those of one of `size` processes. The first has the earliest."""
    total = sum(map(len, runs))
    start, stop = (-(-total * edge // size) for edge in (rank, rank + 1))
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            yield part
        start, stop = start - len(run), stop - len(run)


class Shards:
    def __init__(self, writer: JobWriter) -> None:
        self._writer, first = writer, writer.paths[0]
        self.name = digest([orjson.dumps(writer.job)])
        self._pattern = f".{glob.escape(first.name)}.{'?' * len(self.name)}.shards"
        self._folder = first.with_name(f".{first.name}.{self.name}.shards")

    def open(self, stack: ExitStack, start: int) -> JournaledTables:
        """The shard whose first image is number `start`."""
        (folder := self._folder / str(start)).mkdir(parents=True, exist_ok=True)
        paths = [folder / path.name for path in self._writer.paths]
        return JournaledTables(stack, lock_journal(stack, folder / "journal"), paths)

    def _each(self) -> Iterator[tuple[int, JournaledTables]]:
        """In order. One that the caller empties is removed."""
        for start in sorted(int(x.name) for x in self._folder.glob("[0-9]*")):
            with ExitStack() as stack:
                yield start, (shard := self.open(stack, start))
            if not shard.done:
                shutil.rmtree(self._folder / str(start))

    def missing(self, tables: JournaledTables, count: int) -> list[range]:
        """The runs of images that neither `tables` nor a shard holds."""
        for other in self._folder.parent.glob(self._pattern):
            if other != self._folder:  # of a job that this one has replaced
                shutil.rmtree(other)
        tables.rewind(self._writer.intact(tables, 0))
        runs, reached = [], tables.done
        for start, shard in self._each():
            shard.rewind(self._writer.intact(shard, start))
            if shard.done:
                runs.append(range(reached, start))
                reached = max(reached, start + shard.done)
        return [run for run in (*runs, range(reached, count)) if run]

    def merge_into(self, tables: JournaledTables, count: int) -> None:
        """Each shard goes once it is copied, so the disk holds at most one of them twice."""
        for start, shard in self._each():
            if start <= tables.done:
                for rows in islice(shard.records(), tables.done - start, None):
                    tables.append(rows)
                shard.rewind(0)
        if tables.done != count:
            raise InputError(f"{self._folder}: results have gone missing; run the command again")
        shutil.rmtree(self._folder, ignore_errors=True)
