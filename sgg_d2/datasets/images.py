"""The images that a command is given: files, folders, datasets and TSVs of images."""

import glob
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import quote

from ..dataset import SceneGraphDataset
from ..formats.options import ReadOptions
from ..formats.text.json import decode_base64
from ..formats.tsv.table import Table
from ..utils.errors import InputError, abbreviate
from ..utils.files import plain_suffix, separate_split
from ..utils.images import IMAGE_SUFFIXES, read_file
from .builtin import BUILTIN_DATASETS
from .joining import ImageName
from .open import SUFFIXES, open_as_stored

logger = logging.getLogger(__name__)


@dataclass
class Photo:
    """
    Attributes:
        place: names it in a message.
        read: gives the image file's bytes.
        size: the width and height that a dataset states.
        loose: it is a file on its own, so no labels refer to its pixels as stored.
    """

    place: str
    read: Callable[[], bytes]
    size: tuple[int, int] | None = None
    standalone: bool = False
    path: str | None = None


@dataclass(slots=True)
class _Entry:
    image_id: str
    source: str | Table | SceneGraphDataset
    row: int = 0


class Photos:
    """Each image once, in the order given; a folder's are sorted by path.

    A file's id is its name without the extension; in a folder, with the subfolders before it.
    """

    def __init__(self, sources: Sequence[Path], skipped: Sequence[Path] = ()) -> None:
        """The `skipped` folders are not entered on the way down from a source."""
        left_out = frozenset(path.resolve() for path in skipped)
        self._entries = list(_distinct([x for path in sources for x in _entries(path, left_out)]))
        self.ids = [entry.image_id for entry in self._entries]
        if repeated := [repr(key) for key, count in Counter(self.ids).items() if count > 1]:
            raise InputError(
                f"{abbreviate(sources)}: several images have the id {abbreviate(repeated)}; run each on its own"
            )

    @cached_property
    def names(self) -> list[ImageName]:
        return [ImageName(key, self[index].path) for index, key in enumerate(self.ids)]

    def source_files(self) -> list[Path]:
        sources = {id(x.source): x.source for x in self._entries if not isinstance(x.source, str)}
        return [
            p
            for x in sources.values()
            for p in ([x.path] if isinstance(x, Table) else x.source_files())
        ]

    def sizes(self) -> list[int]:
        """Of the files that hold the images, in bytes; -1 for one that is missing."""
        tables = {str(x.source.path): None for x in self._entries if isinstance(x.source, Table)}
        files = [*tables, *(name.path for name in self.names if name.path)]
        return [os.path.getsize(file) if os.path.exists(file) else -1 for file in files]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Photo:
        source, row = self._entries[index].source, self._entries[index].row
        if isinstance(source, str):
            return Photo(source, partial(read_file, source), standalone=True, path=_as_text(source))
        if isinstance(source, Table):
            return Photo(source.place(row), partial(_embedded, source, row))
        graph = source[row]
        size = (graph.width, graph.height) if graph.width and graph.height else None
        return Photo(
            graph.image_path or source.place(row), graph.image_bytes, size, path=graph.image_path
        )


def _embedded(table: Table, row: int) -> bytes:
    return decode_base64(f"{table.place(row)}: the image", table.columns(row)[-1])


def _as_text(path: str) -> str | None:
    """None for a name that is not UTF-8, which no file of ours can hold."""
    return None if re.search("[\ud800-\udfff]", path) else path


def _as_id(name: str) -> str:
    """What a TSV's key cannot hold becomes %20 and so on."""
    return re.sub("^\\s|\\s$|[\t\r\n\ud800-\udfff]", lambda x: quote(os.fsencode(x[0])), name)


def _entries(path: Path, skipped: frozenset[Path]) -> list[_Entry]:
    file, named = separate_split(path)[0], str(path) in BUILTIN_DATASETS and not path.exists()
    if not (named or file.exists()):
        # A pattern that the shell has left alone.
        matches = map(Path, sorted(glob.glob(os.path.expanduser(path), recursive=True)))
        if images := [x for x in matches if x.suffix.lower() in IMAGE_SUFFIXES and x.is_file()]:
            return [entry for image in images for entry in _entries(image, skipped)]
        lack = (
            "no image matches"
            if re.search("[*?]", str(path))
            else "there is no such file or folder"
        )
        raise InputError(f"{path}: {lack}")
    if path.is_dir():
        found = [
            _Entry(_as_id(x.relative_to(path).with_suffix("").as_posix()), str(x))
            for x in _walk(path, skipped)
        ]
    elif plain_suffix(path) == ".tsv":
        table = Table(path)
        found = [_Entry(table.key(row), table, row) for row in range(len(table))]
        if found and table.starts_with_json():
            raise InputError(f"{path}: its last column is JSON, and not an image in base64")
    elif named or plain_suffix(file) in SUFFIXES:
        dataset = open_as_stored(path, ReadOptions(any_names=True))
        found = [_Entry(key, dataset, row) for key, row in dataset.positions.items()]
        if found and not any(x.image_path or x.image_loader for x in dataset):
            raise InputError(f"{path}: it has labels but no pictures")
    else:
        found = [_Entry(_as_id(path.stem), str(path))]
    if not found:
        raise InputError(f"{path}: there is no image in it")
    return found


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Hidden files are left out, such as the ._ files of macOS. Links are followed, but once."""
    above |= {folder.resolve()}
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith("."):
            continue
        if path.is_dir():
            yield from _walk(path, above) if path.resolve() not in above else ()
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def _distinct(entries: list[_Entry]) -> Iterator[_Entry]:
    """A file that is named twice counts once. Different files with one id go by their paths."""
    by_file: dict[object, _Entry] = {}
    for index, entry in enumerate(entries):
        is_file = isinstance(entry.source, str)
        by_file.setdefault(os.path.abspath(str(entry.source)) if is_file else index, entry)
    counts = Counter(entry.image_id for entry in by_file.values())
    renamed = []
    for entry in by_file.values():
        if counts[entry.image_id] > 1 and isinstance(entry.source, str):
            entry.image_id = _as_id(entry.source)
            renamed.append(entry.source)
        yield entry
    if renamed:
        logger.warning(
            f"These files have the name of another, so their ids are paths: {abbreviate(renamed)}"
        )
