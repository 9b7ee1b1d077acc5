"""The records that further processes make for a job, until the first one joins them in order.

A shard is a folder named after its first image. So any number of processes can go on with what
any other number has left.
"""

import glob
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice

import orjson

from ..errors import InputError
from ..files import digest
from .journal import JobWriter, JournaledTables, lock_journal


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
