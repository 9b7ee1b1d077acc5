"""The files that `sgg-d2 extract` leaves, and reading them back. See docs/features.md."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...dataset import SceneGraphDataset
from ...graph import SceneGraph
from ...utils.errors import InputError, check_version, located
from ...utils.files import read_json
from ...vocabulary import Vocabulary
from ..text.json import listing, mapping
from ..tsv.labels import parse_size
from ..tsv.reader import TsvRows
from ..tsv.table import Table, check_same_length
from .npz import npz_name, read_npz
from .oscar import OscarRows

FORMAT = "sgg_d2.features"
VERSION = 1
FORMATS = ("tsv", "npz", "oscar")  # a folder is read through the first that it has
NO_SIZE = b"null"  # in the row of an image that could not be read


@dataclass(frozen=True)
class FeatureFiles:
    """The files of a folder or, if `out` is X.tsv, that one and X.hw.tsv and so on beside it."""

    out: Path

    @property
    def is_folder(self) -> bool:
        return self.out.suffix.lower() != ".tsv"

    @property
    def folder(self) -> Path:
        return self.out if self.is_folder else self.out.parent

    def path(self, name: str) -> Path:
        if self.is_folder:
            return self.out / name
        return self.out if name == "predictions.tsv" else self.out.with_suffix(f".{name}")

    def tables(self, formats: Any) -> dict[str, Path]:
        names = ["hw", "unreadable"]
        names += ["predictions"] if "tsv" in formats else []
        names += ["feature", "label"] if "oscar" in formats else []
        return {name: self.path(f"{name}.tsv") for name in names}

    @property
    def manifest(self) -> Path:
        return self.path("extract.json")

    def read_manifest(self) -> dict[str, Any] | None:
        if not self.manifest.is_file():
            return None
        content = read_json(self.manifest)
        with located(self.manifest):
            if mapping("the file", content).get("format") != FORMAT:
                raise InputError(f'its "format" is not {FORMAT!r}')
            check_version("format", content.get("version"), VERSION)
            if not any(x in FORMATS for x in listing('"formats"', content.get("formats"))):
                raise InputError(f'its "formats" has none of {", ".join(FORMATS)}')
        return content


def open_extracted(path: Path) -> SceneGraphDataset | None:
    """A folder of ours, or one of its files; None if `path` is neither."""
    in_folder = {"predictions.tsv": "tsv", "feature.tsv": "oscar"}.get(path.name)
    choices: list[tuple[FeatureFiles, str | None]] = [(FeatureFiles(path), None)]
    choices += [(FeatureFiles(path.parent), in_folder)] if in_folder else []
    for files, wanted in choices:
        manifest = files.read_manifest()
        if manifest is None or wanted not in (None, *manifest["formats"]):
            continue
        if not manifest.get("complete"):
            raise InputError(f"{path} is not finished; run its sgg-d2 extract command again")
        kind = wanted or next(x for x in FORMATS if x in manifest["formats"])
        return _Extracted(path, files, kind, _names(files, manifest))
    return None


def names_beside(path: Path) -> Vocabulary | None:
    """The vocabulary of the folder that a file is in."""
    files = FeatureFiles(path.parent)
    return None if (manifest := files.read_manifest()) is None else _names(files, manifest)


def _names(files: FeatureFiles, manifest: dict[str, Any]) -> Vocabulary:
    with located(files.manifest):
        return Vocabulary.from_dict(manifest.get("vocabulary"))


class _Extracted(SceneGraphDataset):
    """A graph for each row of hw.tsv. That of an unreadable image is empty and has no size."""

    def __init__(self, path: Path, files: FeatureFiles, kind: str, vocabulary: Vocabulary) -> None:
        self.path, self.vocabulary, self._folder = path, vocabulary, files.folder
        self._sizes = Table(files.path("hw.tsv"))
        self._rows: TsvRows | None = None
        if kind == "tsv":
            self._rows = TsvRows(Table(files.path("predictions.tsv")), vocabulary)
        elif kind == "oscar":
            self._rows = OscarRows(Table(files.path("feature.tsv")), vocabulary)
        if self._rows is not None:
            check_same_length(self._rows.table, self._sizes)

    def __len__(self) -> int:
        return len(self._sizes if self._rows is None else self._rows)

    def _read_id(self, index: int) -> str:
        return self._sizes.key(index) if self._rows is None else self._rows._read_id(index)

    def place(self, index: int) -> str:
        return (self._sizes if self._rows is None else self._rows).place(index)

    def _read(self, index: int) -> SceneGraph:
        row = index if self._rows is None else self._sizes.row_matching(self._rows.table, index)
        text = self._sizes.columns(row)[0]
        with located(self._sizes.place(row)):
            size = {} if text == NO_SIZE else parse_size(text)
        if self._rows is not None:
            return replace(self._rows[index], **size)
        if not size:
            return SceneGraph.empty(image_id=self._read_id(index), vocabulary=self.vocabulary)
        return read_npz(self._folder / npz_name(self._read_id(index)), self.vocabulary)
