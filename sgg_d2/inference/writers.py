"""A JSON Lines file that grows an image at a time, and that a killed process can go on with."""

import glob
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import orjson

from ..formats.features import oscar
from ..formats.features.files import FORMAT, NO_SIZE, VERSION, FeatureFiles
from ..formats.features.npz import npz_name, write_npz
from ..formats.jsonl import UNREADABLE, graph_line, header_line
from ..formats.text.json import mapping
from ..formats.tsv.labels import format_label
from ..formats.tsv.table import Table
from ..formats.tsv.writer import table_row
from ..graph import SceneGraph
from ..utils.errors import InputError
from ..utils.files import remove_partial_files, write_json
from ..vocabulary import Vocabulary
from .journal import JobWriter, JournaledTables, differences, lock_journal, partial_path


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


class FeatureWriter(JobWriter):
    def __init__(
        self,
        files: FeatureFiles,
        formats: Sequence[str],
        image_ids: Sequence[str],
        vocabulary: Vocabulary,
        job: dict[str, Any],
        overwrite: bool = False,
    ) -> None:
        """`job` is all else that decides the output. An earlier run goes on only if it is equal."""
        self._files, self._formats, self._ids, self._names = files, formats, image_ids, vocabulary
        self._paths = files.tables(formats)
        self.paths, self._overwrite = list(self._paths.values()), overwrite
        self._journal = files.path("extract.journal")
        self.job = {"formats": list(formats), **job}
        for image_id in image_ids:
            table_row(image_id, b"")
        self._npz = list(map(npz_name, image_ids)) if "npz" in formats else []

    def open(self, stack: ExitStack) -> JournaledTables | None:
        self._files.folder.mkdir(parents=True, exist_ok=True)
        journal = lock_journal(stack, self._journal)
        earlier = self._files.read_manifest()
        if earlier is not None and not self._keeps(earlier):
            self._replace(earlier)
            earlier = None
        if earlier is None:
            self._check_free()
            journal.truncate(0)
            self._write_manifest(complete=False)
        if earlier is None or not earlier.get("complete"):
            self._remove_partial_files()
            self._refuse_foreign(path for path in self.paths if partial_path(path).exists())
            return JournaledTables(stack, journal, self.paths)
        if gone := next((path for path in self._results() if not path.exists()), None):
            raise InputError(f"{gone} is gone; add --overwrite to extract everything again")
        return None

    def intact(self, tables: JournaledTables, start: int) -> int:
        unreadable = tables.row_sizes()[:, list(self._paths).index("unreadable")]
        for index, name in enumerate(self._npz[start : start + tables.done]):
            if not (unreadable[index] or (self._files.folder / name).exists()):
                return index
        return tables.done

    def _keeps(self, earlier: dict[str, Any]) -> bool:
        """An equal job that is unfinished always goes on, so that a command can be run again."""
        theirs = mapping(f'{self._files.manifest}: "job"', earlier.get("job"))
        differing = differences(self._files.out, self.job, theirs)
        if differing and not self._overwrite:
            raise InputError(differing)
        return not (differing or (self._overwrite and earlier.get("complete")))

    def _write_manifest(self, complete: bool) -> None:
        about = {"format": FORMAT, "version": VERSION, "complete": complete}
        content = {"formats": self._formats, "job": self.job, "vocabulary": self._names.to_dict()}
        write_json(self._files.manifest, about | content)

    def _results(self) -> Iterator[Path]:
        yield from self._paths.values()
        unreadable = Table(self._paths["unreadable"])
        skipped = {unreadable.key(row) for row in range(len(unreadable))}
        yield from (
            self._files.folder / x for i, x in zip(self._ids, self._npz) if i not in skipped
        )

    def _check_free(self, replaced: Collection[Path] = ()) -> None:
        tables = [x for path in self._paths.values() for x in (path, partial_path(path))]
        ours = (*tables, *(self._files.folder / name for name in self._npz))
        self._refuse_foreign(path for path in ours if path not in replaced)

    def _refuse_foreign(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.exists():
                raise InputError(f"{path} exists, and is not from extract; choose another --out")

    def _replace(self, earlier: dict[str, Any]) -> None:
        """Removes only what that job wrote. Its hw.tsv lists its .npz files, so those go first."""
        tables = self._files.tables(earlier["formats"])
        theirs: list[Path] = []
        if "npz" in earlier["formats"]:
            for listed in map(
                Table, filter(Path.exists, (tables["hw"], partial_path(tables["hw"])))
            ):
                theirs += [self._files.folder / npz_name(listed.key(i)) for i in range(len(listed))]
        for path in tables.values():
            theirs += [path, partial_path(path), path.with_suffix(".lineidx")]
        self._check_free(set(theirs))
        write_json(self._files.manifest, {**earlier, "complete": False, "job": {}})
        for path in theirs:
            path.unlink(missing_ok=True)

    def _remove_partial_files(self) -> None:
        indexes = [path.with_suffix(".lineidx").name for path in self._paths.values()]
        names = [glob.escape(name) for name in (self._files.manifest.name, *indexes)]
        remove_partial_files(self._files.folder, [*names, "*.npz"] if self._npz else names)

    def rows(self, index: int, result: SceneGraph | str) -> list[bytes]:
        """An image that could not be read gets empty rows, so that the others keep their places."""
        values: dict[str, bytes] = {}
        if isinstance(result, str):
            graph = SceneGraph.empty(vocabulary=self._names)
            values.update(hw=NO_SIZE, unreadable=" ".join(result.split()).encode(errors="replace"))
        else:
            graph = result
            values["hw"] = orjson.dumps([{"height": graph.height, "width": graph.width}])
        if "tsv" in self._formats:
            label = format_label(graph)
            label["relations"] = label["relations"] if self._names.predicates else None
            values["predictions"] = orjson.dumps(label)
        if "oscar" in self._formats:
            values.update(feature=oscar.feature_value(graph), label=oscar.label_value(graph))
        rows = {name: table_row(self._ids[index], value) for name, value in values.items()}
        if self._npz and graph is result:
            write_npz(self._files.folder / self._npz[index], graph)
        return [rows.get(name, b"") for name in self._paths]

    def finish(self, tables: JournaledTables | None) -> int:
        if tables is not None:
            tables.finish([x for name, x in self._paths.items() if name != "unreadable"])
            self._write_manifest(complete=True)
        self._journal.unlink(missing_ok=True)
        return len(Table(self._paths["unreadable"]))
