"""A YAML file that describes a dataset by its `source`. See docs/datasets.md."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..dataset import SceneGraphDataset
from ..formats.options import ReadOptions
from ..formats.text.csv import read_ids
from ..graph import SceneGraph
from ..transforms.renaming import ClassMapper, read_aliases, renamed
from ..utils.errors import InputError, check_choice, skippable
from ..utils.files import read_text
from ..vocabulary import KINDS, Vocabulary


class _Keys(msgspec.Struct):
    source: str
    split: str | int | None = None
    images: str | None = None
    names: str | None = None
    ids: str | None = None
    exclude_ids: str | None = None
    with_relations: bool = False
    objects: int | str | None = None
    predicates: int | str | None = None
    attributes: int | str | None = None
    object_aliases: str | None = None
    predicate_aliases: str | None = None
    attribute_aliases: str | None = None


@dataclass
class Description:
    path: Path
    keys: _Keys

    @classmethod
    def parse(cls, path: Path, entries: dict) -> "Description":
        for key in entries:
            check_choice("a key", key, _Keys.__struct_fields__)
        try:
            keys = msgspec.convert(entries, _Keys)
        except msgspec.ValidationError as error:
            raise InputError(str(error).replace("`$.", "`")) from None
        for kind in KINDS:
            if isinstance(count := getattr(keys, kind), int) and count < 0:
                raise InputError(
                    f"{kind} is {count}; give how many names to keep, or a file of them"
                )
        return cls(path, keys)

    def _file(self, name: str) -> Path:
        return self.path.absolute().parent / Path(name).expanduser()

    @property
    def source(self) -> Path:
        return self._file(self.keys.source)

    def _options(self, outer: ReadOptions) -> ReadOptions:
        keys = self.keys
        return replace(
            outer,
            split=outer.split if keys.split is None else outer.split or str(keys.split),
            image_root=outer.image_root or (self._file(keys.images) if keys.images else None),
            names=self._file(keys.names) if keys.names else outer.names,
        )

    def apply(
        self, open_source: Callable[[ReadOptions], SceneGraphDataset], outer: ReadOptions
    ) -> SceneGraphDataset:
        """Names are counted on the whole source, so that the splits of one file agree on them."""
        keys, options = self.keys, self._options(outer)
        source, counts = open_source(options), {}
        if any(isinstance(getattr(keys, kind), int) for kind in KINDS):
            whole = open_source(replace(options, split=None)) if options.split else source
            counts = _count_names(whole)
        rows = np.arange(len(source))
        view = Selection(self.path, source, rows, *self._names(source.vocabulary, counts))
        for file, wanted in ((keys.ids, True), (keys.exclude_ids, False)):
            if file:
                ids = read_ids(self._file(file))
                listed = np.array([source._read_id(row) in ids for row in range(len(source))])
                if not listed.any():
                    such = "".join(f", such as {x.image_id!r}" for x in source[:1])
                    raise InputError(f"{self.path}: {file} has none of the source's ids{such}")
                rows = rows[listed[rows] == wanted]
        if keys.with_relations:
            rows = rows[[_may_have_relations(view, row) for row in rows.tolist()]]
        return Selection(self.path, source, rows, view.vocabulary, view.new_ids)

    def _names(
        self, old: Vocabulary, counts: dict[str, np.ndarray]
    ) -> tuple[Vocabulary, dict[str, np.ndarray] | None]:
        names, ids = {}, {}
        for kind in KINDS:
            merged = self._merged(kind, getattr(old, kind))
            names[kind] = self._kept(kind, merged, counts.get(kind))
            ids[kind] = ClassMapper(Vocabulary(names[kind])).ids(merged)
        new = Vocabulary(**names, codes=old.codes)
        return (old, None) if new == old else (new, ids)

    def _merged(self, kind: str, names: Sequence[str]) -> list[str]:
        """Each name, or the first on its line of the alias file."""
        file = getattr(self.keys, f"{kind[:-1]}_aliases")
        first: dict[str, str] = {}
        for group in read_aliases(self._file(file)) if file else ():
            # A line whose first name an earlier line has already merged follows that one.
            target = first.get(group[0], group[0])
            first.update({name: target for name in group if name not in first})
        return [first.get(name, name) for name in names]

    def _kept(self, kind: str, merged: list[str], counts: Any) -> list[str]:
        choice, totals = getattr(self.keys, kind), dict.fromkeys(merged, 0)
        if isinstance(choice, str):
            lines = (line.strip() for line in read_text(self._file(choice)).splitlines())
            return list(dict.fromkeys(filter(None, lines)))
        if choice is None:
            return list(totals)
        for name, count in zip(merged, counts):
            totals[name] += count
        return sorted(sorted(totals, key=lambda name: (-totals[name], name))[:choice])


def _may_have_relations(dataset: SceneGraphDataset, row: int) -> bool:
    try:
        return len(dataset[row].predicates) > 0
    except InputError:  # it is reported when the row is read
        return True


def _count_names(dataset: SceneGraphDataset) -> dict[str, np.ndarray]:
    counts = {kind: np.zeros(len(getattr(dataset.vocabulary, kind)), np.int64) for kind in KINDS}
    for row in dataset.positions.values():
        with skippable():
            for kind, ids in dataset[row].ids_by_kind().items():
                np.add.at(counts[kind], ids, 1)
    return counts


class Selection(SceneGraphDataset):
    """Some rows of a dataset, renamed by `new_ids` if there are any."""

    def __init__(
        self,
        path: Path,
        source: SceneGraphDataset,
        rows: np.ndarray,
        vocabulary: Vocabulary,
        new_ids: dict[str, np.ndarray] | None,
    ) -> None:
        self._take_traits(source)
        self.path, self.vocabulary, self.new_ids = path, vocabulary, new_ids
        self._source, self._rows = source, rows

    def source_files(self) -> list[Path]:
        return [*super().source_files(), *self._source.source_files()]

    @cached_property
    def detections(self) -> SceneGraphDataset | None:
        return self._source.detections

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self, index: int) -> SceneGraph:
        graph = self._source[int(self._rows[index])]
        return graph if self.new_ids is None else renamed(graph, self.vocabulary, self.new_ids)

    def _read_id(self, index: int) -> str:
        return self._source._read_id(int(self._rows[index]))

    def place(self, index: int) -> str:
        return self._source.place(int(self._rows[index]))
