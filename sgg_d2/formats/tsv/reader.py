"""Reading the paper's TSV datasets and prediction files. See docs/formats.md."""

import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset import SceneGraphDataset
from ...graph import SceneGraph
from ...utils.errors import InputError, brief, located
from ...utils.files import read_yaml
from ...utils.images import image_size
from ...vocabulary import Vocabulary
from ..label_map import read_label_map
from ..text.json import decode_base64
from ..text.lines import LineFile
from .labels import names_in_use, parse_label, parse_size
from .table import CompositeTable, Table, row_number

logger = logging.getLogger(__name__)


class TsvRows(SceneGraphDataset):
    """One TSV on its own: predictions, features, labels or, with `boxes_only`, detections."""

    def __init__(self, table: Table, vocabulary: Vocabulary, boxes_only: bool = False) -> None:
        self.path, self.vocabulary = table.path, vocabulary
        self.table, self._boxes_only = table, boxes_only

    def __len__(self) -> int:
        return len(self.table)

    def place(self, index: int) -> str:
        return self.table.place(index)

    def _read_id(self, index: int) -> str:
        return self.table.key(index)

    def _read(self, index: int) -> SceneGraph:
        text = self.table.columns(index)[0]
        about = {"image_id": self.table.key(index), "vocabulary": self.vocabulary}
        with located(self.place(index)):
            fields = parse_label(text, self.vocabulary, self._boxes_only)
            return SceneGraph._from_parsed(fields | about)


class TsvDataset(SceneGraphDataset):
    """A YAML file that names the TSVs of a dataset. The image TSV is opened only when needed."""

    def __init__(self, path: Path, vocabulary: Vocabulary | None) -> None:
        self.path = path
        self._entries = read_yaml(path)
        if not isinstance(self._entries, dict) or not any(map(self._entries.get, ("img", "label"))):
            raise InputError(f'{path}: a TSV dataset needs an "img" or a "label" key')
        label_map = self._entries.get("labelmap") or self._entries.get("jsondict")
        vocabulary = read_label_map(self._find(label_map)) if label_map else vocabulary
        self._sizes, self._labels = self._table("hw"), self._table("label")
        if vocabulary is None and self._labels is not None:
            raise InputError(f'{path}: there is no "labelmap" key')
        self.vocabulary = vocabulary or Vocabulary()
        lead = next((t for t in (self._sizes, self._labels) if t is not None), None)
        self._lead = self._images if lead is None else lead
        self._rows = self._read_linelist()
        images = self._entries.get("img")
        self._has_images = isinstance(images, dict) or bool(images and self._find(images).exists())

    def _find(self, name: Any) -> Path:
        """A path as written, if it exists, or else beside the YAML file."""
        if not isinstance(name, str):
            raise InputError(f"{self.path}: {brief(name)} is not a path")
        written, beside = Path(name).absolute(), (self.path.parent / name).absolute()
        if written.is_file() and beside.is_file() and not written.samefile(beside):
            logger.warning(f"{self.path}: reading {written}, as the format says, and not {beside}")
        return written if written.exists() else beside

    def source_files(self) -> list[Path]:
        named = [self._find(x) for x in self._entries.values() if isinstance(x, str) and x]
        return [self.path, *named]

    def _table(self, key: str) -> Table | None:
        entry = self._entries.get(key)
        if not isinstance(entry, dict):
            return Table(self._find(entry)) if entry else None
        if not {"files", "sequence"} <= entry.keys():
            raise InputError(f'{self.path}: a composite "{key}" needs "files" and "sequence"')
        files = self._find(entry["files"])
        root = self._find(entry["root"]) if "root" in entry else files.parent
        return CompositeTable(files, self._find(entry["sequence"]), root)

    def _read_linelist(self) -> np.ndarray:
        if not self._entries.get("linelist"):
            if self._labels is not None and len(self._labels) > len(self._lead):
                counts = f"{len(self._lead)} rows, and {self._labels.path} {len(self._labels)}"
                raise InputError(f"{self._lead.path} has {counts}")
            return np.arange(len(self._lead))
        lines = LineFile(self._find(self._entries["linelist"]))
        rows = np.zeros(len(lines), dtype=np.int64)
        for index in range(len(lines)):
            with located(lines.place(index)):
                rows[index] = row_number(lines[index], len(self._lead), "rows")
        return rows

    @cached_property
    def _images(self) -> Table:
        table = self._table("img")
        assert table is not None
        return table

    @cached_property
    def detections(self) -> SceneGraphDataset | None:
        table = self._table("predictedbbox")
        if table is None:
            return None
        names = self.vocabulary.union(names_in_use(table, boxes_only=True))
        return TsvRows(table, names, boxes_only=True)

    def __len__(self) -> int:
        return len(self._rows)

    def place(self, index: int) -> str:
        table = self._lead if self._labels is None else self._labels
        return table.place(table.row_matching(self._lead, self._rows[index]))

    def _read_id(self, index: int) -> str:
        return self._lead.key(self._rows[index])

    def _image_bytes(self, lead_row: int) -> bytes:
        row = self._images.row_matching(self._lead, lead_row)
        return decode_base64(f"{self._images.place(row)}: the image", self._images.columns(row)[-1])

    def _read(self, index: int) -> SceneGraph:
        row = int(self._rows[index])
        fields: dict[str, Any] = {"image_id": self._lead.key(row), "vocabulary": self.vocabulary}
        if self._has_images:
            fields["image_loader"] = partial(self._image_bytes, row)
        if self._sizes is not None:
            text = b" ".join(self._sizes.columns(row))
            with located(self._sizes.place(row)):
                fields.update(parse_size(text))
        elif self._has_images:
            fields["width"], fields["height"] = image_size(self._image_bytes(row)) or (None, None)

        table = self._lead if self._labels is None else self._labels
        row = table.row_matching(self._lead, row)
        text = b"[]" if self._labels is None else table.columns(row)[0]
        with located(table.place(row)):
            return SceneGraph._from_parsed(fields | parse_label(text, self.vocabulary))
