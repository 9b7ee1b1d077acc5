"""Read and write the paper's TSV datasets and prediction files. See docs/formats.md.

A row has tab-separated columns, and starts with an image's key. In a file of labels, detections or
predictions, the second column is JSON.
"""

import logging
import re
from base64 import b64encode
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property, lru_cache, partial
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
import yaml

from ...graph.dataset import DatasetView, SceneGraphDataset, unify_vocabulary
from ...graph.scene_graph import SceneGraph, graph_from_parsed
from ...graph.vocabulary import KINDS, Vocabulary
from ...utils.arrays import pack_numbers, pixel_count
from ...utils.errors import InputError, brief, located
from ...utils.files import (
    StrPath,
    decode_text,
    digest,
    is_yaml,
    parse_json,
    plain_suffix,
    read_yaml,
)
from ...utils.images import image_size
from ...utils.outputs import atomic_write_many
from .base import ReadOptions, unread_labels
from .columns import Columns, ObjectSchema, Vector, decode_scored, set_column
from .label_map import format_label_map, read_label_map
from .records import Decoder, Index, decode_base64, yaml_keys
from .text import LineFile

logger = logging.getLogger(__name__)


class TsvFile:
    """Random access to the rows of a TSV file, counted from 0."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = LineFile(path)
        self._cached_key = (-1, "")  # Reading one image asks for its key several times.

    def __len__(self) -> int:
        return len(self._lines)

    def place(self, row: int) -> str:
        """Return the file and line number of a row, for messages."""
        return self._lines.place(row)

    def key(self, row: int) -> str:
        """Return the first column of a row, which identifies its image."""
        cached_row, cached_key = self._cached_key
        if cached_row == row:
            return cached_key
        text = self._lines.head(row, 256)  # An image's row is long, but its key is short.
        if b"\t" not in text:
            text = self._lines[row]
        return self._cache_key(row, text.partition(b"\t")[0])

    def _cache_key(self, row: int, key: bytes) -> str:
        try:
            text = key.decode().strip()
        except UnicodeDecodeError:
            raise InputError(f"{self.place(row)}: save the file as UTF-8") from None
        self._cached_key = (row, text)
        return text

    def columns(self, row: int) -> list[bytes]:
        """Return the columns after a row's key. There is at least one."""
        key, tab, rest = self._lines[row].partition(b"\t")
        self._cache_key(row, key)
        if not tab:
            raise InputError(f"{self.place(row)}: expected a key, a tab and a value")
        # On a long row, `in` is much faster than split(), which walks it byte by byte.
        columns = rest.split(b"\t") if b"\t" in rest else [rest]
        return [column.strip() for column in columns]

    def image_bytes(self, row: int) -> bytes:
        """Return the image file that a row's last column holds in base64."""
        return decode_base64(f"{self.place(row)}: the image", self.columns(row)[-1])

    def starts_with_json(self) -> bool:
        """Return whether the last column of the first row looks like JSON."""
        return self._lines[0].rpartition(b"\t")[2].lstrip().startswith((b"[", b"{"))

    @cached_property
    def row_by_key(self) -> dict[str, int]:
        """The first row of each key."""
        return {self.key(row): row for row in reversed(range(len(self)))}

    def row_matching(self, other: "TsvFile", row: int) -> int:
        """Return this file's row for the image in `row` of `other`, a file of the same dataset.

        The format aligns files by row number, but a file that was sorted or filtered separately
        would then pair labels with the wrong image. So rows are matched by key, unless the two
        files are equally long and have no key in common.
        """
        if other is self:
            return row
        key = other.key(row)
        if row < len(self) and self.key(row) == key:
            return row
        if key in self.row_by_key:
            return self.row_by_key[key]
        if len(self) == len(other) and _share_no_key(self, other):
            return row
        raise InputError(f"{self.path} has no row for the key {key!r} of {other.place(row)}")


@lru_cache(maxsize=4)
def _share_no_key(a: TsvFile, b: TsvFile) -> bool:
    return a.row_by_key.keys().isdisjoint(b.row_by_key)


class CompositeTsvFile(TsvFile):
    """Rows picked from several TSV files. A row's key is prefixed with the name of its file.

    Args:
        files: A text file with the name of one TSV file on each line.
        sequence: A TSV with a file number and a row number on each line, both counted from 0.
        root: The folder that the names in `files` are relative to.
    """

    def __init__(self, files: Path, sequence: Path, root: Path) -> None:
        self.path = sequence
        names = LineFile(files).parse_rows(lambda line: decode_text(line).strip())
        self._sources = {name: TsvFile(root / name) for name in names}

        def parse_pick(line: bytes) -> tuple[str, int]:
            name = names[parse_index(line, len(names), "files")]
            return name, parse_index(line.partition(b"\t")[2], len(self._sources[name]), "rows")

        self._picks = LineFile(sequence).parse_rows(parse_pick)

    def __len__(self) -> int:
        return len(self._picks)

    def place(self, row: int) -> str:
        name, source_row = self._picks[row]
        return self._sources[name].place(source_row)

    def key(self, row: int) -> str:
        name, source_row = self._picks[row]
        return f"{name}_{self._sources[name].key(source_row)}"

    def columns(self, row: int) -> list[bytes]:
        name, source_row = self._picks[row]
        return self._sources[name].columns(source_row)


def check_same_length(a: TsvFile, b: TsvFile) -> None:
    """Raise an InputError if two files differ in their number of rows."""
    if len(a) != len(b):
        raise InputError(
            f"{a.path} has {len(a)} rows, but {b.path} has {len(b)}; one was cut short"
        )


def parse_index(text: bytes, count: int, items: str) -> int:
    """Return the first column of a linelist's or a sequence file's line, from 0 to `count` - 1.

    `items` says what is counted ("rows" or "files"), for the error message.
    """
    text = text.partition(b"\t")[0].strip()
    if not (text.isdigit() and len(text) < 19 and int(text) < count):
        raise InputError(
            f"{brief(text.decode(errors='replace'))} is not a number from 0 to {count - 1} "
            f"(there are {count} {items})"
        )
    return int(text)


_SCHEMA = ObjectSchema(
    box="rect",
    label="class",
    score="conf",
    class_probs="scores_all",
    class_boxes="boxes_all",
    attribute_scores="attr_scores",
    background_first=True,
    zero_is_padding=True,
)
_ATTRIBUTE_SLOTS = 16  # Scored attributes are padded to this many for each object.


class _Relation(msgspec.Struct, rename={"predicate": "class", "score": "conf"}, gc=False):
    subj_id: Index
    obj_id: Index
    predicate: str | None = None
    score: float | None = None
    scores_all: Vector = None
    relation_feature: Vector = None


class _Boxes(msgspec.Struct):
    objects: list[_SCHEMA.detection_type] | None  # type: ignore[name-defined]


class _Label(msgspec.Struct):
    objects: list[_SCHEMA.record_type] | None  # type: ignore[name-defined]
    relations: list[_Relation] | None = None


_DECODERS = {True: Decoder(_Boxes), False: Decoder(_Label)}


def _decode_label(text: bytes, boxes_only: bool) -> tuple[list, list[_Relation] | None]:
    """Return the object records and the relation records of a row."""
    if text.startswith(b"["):  # a bare list of objects
        text = b'{"objects":%s}' % text
    label = decode_scored(_DECODERS[boxes_only], text, "conf", ("objects", "relations"))
    return label.objects or [], getattr(label, "relations", None)


def parse_size(text: bytes) -> dict[str, Any]:
    """Return the "width" and "height" in a row of an hw TSV.

    The row holds `[{"height": H, "width": W}]`, that object without the list, or `H W`.
    """
    size: Any = None
    if text.startswith((b"[", b"{")):
        size = parse_json(text)
        if isinstance(size, list) and len(size) == 1:
            size = size[0]
    else:
        words = text.decode(errors="replace").split()
        if len(words) == 2:
            size = {"height": words[0], "width": words[1]}
    if not isinstance(size, dict) or None in (size.get("height"), size.get("width")):
        raise InputError(f"expected a height and a width, not {brief(text.decode('latin-1'))}")
    return {side: pixel_count(side, size[side]) for side in ("width", "height")}


def parse_label(text: bytes, vocabulary: Vocabulary, file: Path, boxes_only: bool = False) -> dict:
    """Return the SceneGraph fields in a row's JSON.

    Args:
        text: The row's label column.
        vocabulary: Gives the ids of names. If it has no attributes, the row's are ignored.
        file: The file that has the row, for warnings.
        boxes_only: Read only boxes, classes and scores.
    """
    objects, relations = _decode_label(text, boxes_only)
    fields = _SCHEMA.parse(objects, vocabulary, file, bool(vocabulary.attributes))
    if relations:
        fields.update(_parse_relations(relations, len(objects), vocabulary))
    return fields


def vocabulary_in_use(tsv: TsvFile, boxes_only: bool = False) -> Vocabulary:
    """Return the sorted names that a TSV uses, for lack of a label map.

    With `boxes_only`, those are only its classes.
    """
    used: dict[str, set[str]] = {kind: set() for kind in KINDS}
    for row in range(len(tsv)):
        text = tsv.columns(row)[0]
        with located(tsv.place(row)):
            objects, relations = _decode_label(text, boxes_only)
        used["objects"].update(obj.label for obj in objects)
        used["predicates"].update(x.predicate for x in relations or () if x.predicate)
        for obj in () if boxes_only else objects:
            scores = obj.attribute_scores or repeat(1)  # 0 marks padding
            used["attributes"].update(compress(obj.attributes or (), scores))
    return Vocabulary.of_used(**used)


def _parse_relations(relations: list, object_count: int, vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the SceneGraph fields for pairs and triplets. The file has a record per triplet."""
    columns = Columns("relation", relations, _Relation)
    pairs = columns.pairs("subj_id", "obj_id", object_count)
    probs = columns.vectors("scores_all", len(vocabulary.predicates) + 1)
    features = columns.vectors("relation_feature")

    triplet_pairs = np.arange(len(pairs))
    if len(set(zip(columns["subj_id"], columns["obj_id"]))) < len(pairs):
        # Records share a pair only if their vectors agree too, so nothing in the file is lost.
        vector_bytes = [map(np.ndarray.tobytes, x) for x in (probs, features) if x is not None]
        keys = zip(columns["subj_id"], columns["obj_id"], *vector_bytes)
        pair_rows: dict[tuple, int] = {}
        triplet_pairs = pack_numbers("q", [pair_rows.setdefault(x, len(pair_rows)) for x in keys])
        # Pairs are numbered as they appear, so a pair's first record raises the running maximum.
        first = np.maximum.accumulate(triplet_pairs).searchsorted(np.arange(len(pair_rows)))
        pairs = pairs[first]
        probs = None if probs is None else probs[first]
        features = None if features is None else features[first]
    fields = {
        "pairs": pairs,
        "predicate_probs": _SCHEMA.to_graph_order(probs),
        "pair_features": features,
    }
    if names := columns.optional("class"):
        fields.update(triplet_pairs=triplet_pairs, predicates=vocabulary.ids("predicates", names))
        if scores := columns.optional("conf"):
            fields["triplet_scores"] = pack_numbers("d", scores)
    elif probs is None:  # Pairs with their probabilities are enough to compute the recalls.
        raise InputError('relation 0 has no "class"')
    return fields


def format_size(width: int | None, height: int | None) -> list[dict]:
    """Return the JSON content of an image's row in an hw TSV."""
    return [{"height": height, "width": width}]


def format_label(graph: SceneGraph) -> dict[str, Any]:
    """Return the JSON content of a graph's row. Scored attributes and relations go best first."""
    objects = _SCHEMA.format(graph)
    for index, record in enumerate(objects):
        if graph.scores is not None:
            record["bbox_id"] = index
        if _SCHEMA.attribute_scores in record:
            scored = zip(record["attributes"], record[_SCHEMA.attribute_scores])
            slots = sorted(scored, key=lambda slot: -slot[1])
            slots += [("__no_attribute__", 0.0)] * (_ATTRIBUTE_SLOTS - len(slots))
            record["attributes"], record[_SCHEMA.attribute_scores] = zip(*slots)
    return {"objects": objects, "relations": _format_relations(graph)}


def _format_relations(graph: SceneGraph) -> list[dict]:
    pair_rows = graph.triplet_pairs
    predicates = graph.predicates
    scores = graph.triplet_scores
    probs = graph.predicate_probs
    unused_pairs = np.setdiff1d(np.arange(len(graph.pairs)), pair_rows)
    if probs is not None and len(unused_pairs):
        # The format has no pair without a triplet, so such a pair gets its best predicate.
        pair_rows = np.concatenate([pair_rows, unused_pairs])
        predicates = np.concatenate([predicates, probs[unused_pairs, :-1].argmax(axis=1)])
        implied = graph.implied_scores(pair_rows, predicates)
        scores = implied if scores is None else np.concatenate([scores, implied[len(scores) :]])

    relations = [
        {"subj_id": s, "obj_id": o, "class": graph.names.predicates[predicate]}
        for (s, o), predicate in zip(graph.pairs[pair_rows].tolist(), predicates)
    ]
    set_column(relations, "conf", scores)
    if probs is not None:
        set_column(relations, "scores_all", _SCHEMA.to_file_order(probs[pair_rows]))
    if graph.pair_features is not None:
        set_column(relations, "relation_feature", graph.pair_features[pair_rows])
    return relations if scores is None else sorted(relations, key=lambda record: -record["conf"])


def sniff(path: Path) -> bool:
    """Return whether a file is named as a TSV, or is the YAML file of a dataset."""
    return plain_suffix(path) == ".tsv" or not yaml_keys(path).isdisjoint({"img", "label"})


def read(path: Path, options: ReadOptions) -> SceneGraphDataset:
    """Open a dataset by its YAML file, or a single TSV."""
    names = options.given_vocabulary()
    dataset: TsvRows
    if is_yaml(path):
        dataset = TsvDataset(path, names)
    elif names is not None:
        dataset = TsvRows(TsvFile(path), names)
    elif options.any_names:
        table = TsvFile(path)
        dataset = TsvRows(table, vocabulary_in_use(table, boxes_only=True), boxes_only=True)
    else:
        raise InputError(
            f"{path}: a .tsv file has no label map; open its dataset's .yaml file, or a "
            'description with "names", or pass vocabulary= in Python'
        )
    known = {"relations", "attributes"}
    if not (dataset.vocabulary.attributes or options.truth is not None or options.any_names):
        known.remove("attributes")  # The label map has none, so they are not read.
    if dataset.labels is not None:
        dataset.dropped = unread_labels([dataset.labels.path], known, options)
    return dataset.in_linelist_order() if isinstance(dataset, TsvDataset) else dataset


class TsvRows(SceneGraphDataset):
    """The graphs in a single TSV of predictions, features or labels.

    With `boxes_only`, only boxes, classes and scores are read, as for detections. A subclass
    joins the rows of further TSVs to those of `tsv`, which gives the images' ids and order.
    """

    def __init__(self, tsv: TsvFile, vocabulary: Vocabulary, boxes_only: bool = False) -> None:
        self.path = tsv.path
        self.vocabulary = vocabulary
        self.tsv = tsv
        self.labels: TsvFile | None = tsv
        self._boxes_only = boxes_only

    def __len__(self) -> int:
        return len(self.tsv)

    def place(self, index: int) -> str:
        return self.tsv.place(index)

    def image_id_at(self, index: int) -> str:
        return self.tsv.key(index)

    def _read(self, index: int) -> SceneGraph:
        text = self.tsv.columns(index)[0]
        fields = {"image_id": self.tsv.key(index), "vocabulary": self.vocabulary}
        with located(self.place(index)):
            fields.update(parse_label(text, self.vocabulary, self.tsv.path, self._boxes_only))
            return graph_from_parsed(fields)


class TsvDataset(TsvRows):
    """A dataset whose YAML file names its TSVs. The image TSV is opened only when needed.

    The first that exists of the "hw", "label" and "img" TSVs gives the image ids, and the linelist
    counts its rows.

    Args:
        path: The YAML file.
        vocabulary: Used if the YAML file names no label map. None takes the names in use.
    """

    def __init__(self, path: Path, vocabulary: Vocabulary | None) -> None:
        self.path = path
        self._entries = entries = read_yaml(path)
        if not isinstance(entries, dict) or not (entries.get("img") or entries.get("label")):
            raise InputError(f'{path}: a TSV dataset needs an "img" or a "label" key')
        if label_map := entries.get("labelmap") or entries.get("jsondict"):
            vocabulary = read_label_map(self._resolve(label_map))
        self._sizes = self._open_tsv("hw")
        self.labels = self._open_tsv("label")
        if vocabulary is None and self.labels is not None:
            vocabulary = vocabulary_in_use(self.labels)
            self.declares_vocabulary = False
        self.vocabulary = vocabulary or Vocabulary()
        primary = self.labels if self._sizes is None else self._sizes
        self.tsv = self._images if primary is None else primary
        images = entries.get("img")
        is_composite = isinstance(images, dict)
        self._has_images = is_composite or bool(images and self._resolve(images).exists())

    def _resolve(self, name: Any) -> Path:
        """Return a path as written, if it exists, or else relative to the YAML file."""
        if not isinstance(name, str):
            raise InputError(f"{self.path}: {brief(name)} is not a path")
        written = Path(name).absolute()
        beside = (self.path.parent / name).absolute()
        if written.is_file() and beside.is_file() and not written.samefile(beside):
            logger.warning(
                f"{self.path}: reading {written} and not {beside}, because this format looks in "
                "the current folder first."
            )
        return written if written.exists() else beside

    def _open_tsv(self, key: str) -> TsvFile | None:
        """Open the TSV that the YAML file names under `key`, if it names one."""
        entry = self._entries.get(key)
        if not isinstance(entry, dict):
            return TsvFile(self._resolve(entry)) if entry else None
        if not {"files", "sequence"} <= entry.keys():
            raise InputError(f'{self.path}: a composite "{key}" needs "files" and "sequence"')
        files = self._resolve(entry["files"])
        root = self._resolve(entry["root"]) if "root" in entry else files.parent
        return CompositeTsvFile(files, self._resolve(entry["sequence"]), root)

    def in_linelist_order(self) -> SceneGraphDataset:
        """Return the rows that the linelist names. Without a linelist, that is every row."""
        if not self._entries.get("linelist"):
            if self.labels is not None and len(self.labels) > len(self):
                check_same_length(self.tsv, self.labels)
            return self
        lines = LineFile(self._resolve(self._entries["linelist"]))
        rows = lines.parse_rows(lambda line: parse_index(line, len(self), "rows"))
        return DatasetView(self, rows=rows)

    @cached_property
    def _images(self) -> TsvFile:
        tsv = self._open_tsv("img")
        assert tsv is not None
        return tsv

    @cached_property
    def detections(self) -> SceneGraphDataset | None:
        """The boxes of the "predictedbbox" TSV, or None if the YAML file names none."""
        tsv = self._open_tsv("predictedbbox")
        if tsv is None:
            return None
        vocabulary = self.vocabulary.union(vocabulary_in_use(tsv, boxes_only=True))
        return TsvRows(tsv, vocabulary, boxes_only=True)

    def source_files(self) -> list[Path]:
        names = [entry for entry in self._entries.values() if isinstance(entry, str) and entry]
        for key, entry in self._entries.items():
            if isinstance(entry, dict) and "sequence" in entry:
                with suppress(InputError):  # images that are absent cannot be replaced
                    self._open_tsv(key)  # this adds its parts to `files_read`
        return [self.path, *map(self._resolve, names)]

    def place(self, index: int) -> str:
        tsv = self.tsv if self.labels is None else self.labels
        return tsv.place(tsv.row_matching(self.tsv, index))

    def _image_bytes(self, index: int) -> bytes:
        return self._images.image_bytes(self._images.row_matching(self.tsv, index))

    def _read(self, row: int) -> SceneGraph:
        fields: dict[str, Any] = {"image_id": self.tsv.key(row), "vocabulary": self.vocabulary}
        if self._has_images:
            fields["image_loader"] = partial(self._image_bytes, row)
        if self._sizes is not None:
            text = b" ".join(self._sizes.columns(row))
            with located(self._sizes.place(row)):
                fields.update(parse_size(text))
        elif self._has_images:
            fields["width"], fields["height"] = image_size(self._image_bytes(row)) or (None, None)

        tsv = self.tsv if self.labels is None else self.labels
        label_row = tsv.row_matching(self.tsv, row)
        text = b"[]" if self.labels is None else tsv.columns(label_row)[0]
        with located(tsv.place(label_row)):
            return graph_from_parsed(fields | parse_label(text, self.vocabulary, tsv.path))


def check_tsv_key(image_id: str) -> None:
    """Raise an InputError if an image id could not be read back from a TSV's first column."""
    if not image_id or image_id != image_id.strip() or re.search("[\t\r\n\ud800-\udfff]", image_id):
        raise InputError(
            f"the image id {image_id!r} cannot be a TSV key; a key must not be empty, hold a tab "
            "or a line break, or start or end with a space"
        )


def tsv_row(image_id: str, value: bytes) -> bytes:
    """Return a TSV line that holds `image_id` and `value`."""
    check_tsv_key(image_id)
    return b"%s\t%s\n" % (image_id.encode(), value)


def side_file(path: Path, key: str) -> Path:
    """Return the file that `write_tsv` names under `key` in the YAML file `path`."""
    return path.with_suffix(".labelmap.json" if key == "labelmap" else f".{key}.tsv")


class _TsvWriter:
    """Writes a TSV and its .lineidx. Both are closed with `stack`."""

    def __init__(self, stack: ExitStack, path: Path) -> None:
        self._index = stack.enter_context(path.with_suffix(".lineidx").open("wb"))
        self._file = stack.enter_context(path.open("wb"))
        self._offset = 0

    def add(self, image_id: str, value: bytes) -> None:
        self._index.write(b"%d\n" % self._offset)
        self._offset += self._file.write(tsv_row(image_id, value))


def write_tsv(
    path: StrPath,
    graphs: Iterable[SceneGraph],
    *,
    vocabulary: Vocabulary | None = None,
    images: bool = True,
) -> None:
    """Write graphs in the paper's TSV format.

    Args:
        path: X.tsv gets one row per graph, as for predictions and features. X.yaml gets a whole
            dataset, with X.label.tsv, X.hw.tsv, X.img.tsv and so on beside it.
        graphs: A dataset, or any iterable of graphs. Boxes must be in pixels.
        vocabulary: The names to use. Defaults to the vocabulary of the graphs.
        images: If False, a dataset is written without X.img.tsv.
    """
    path = Path(path)
    if path.suffix.lower() not in (".tsv", ".yaml", ".yml"):
        raise InputError(f"{path}: name a .tsv file for predictions or a .yaml file for a dataset")
    detections = getattr(graphs, "detections", None)
    whole_dataset = path.suffix.lower() != ".tsv"
    vocabulary, graphs = unify_vocabulary(graphs, vocabulary, repeats=whole_dataset)
    with atomic_write_many(path) as temporary, ExitStack() as stack:
        if not whole_dataset:
            _write_rows(stack, temporary, graphs)
            return
        label_map = orjson.dumps(format_label_map(vocabulary), option=orjson.OPT_INDENT_2)
        side_file(temporary, "labelmap").write_bytes(label_map)
        keys = ["labelmap", "linelist", *_write_tables(stack, temporary, graphs, images)]
        if detections is not None:
            keys.append("predictedbbox")
            _write_rows(stack, side_file(temporary, "predictedbbox"), detections)
        names = {key: side_file(path, key).name for key in keys}
        temporary.write_text(yaml.safe_dump(names, allow_unicode=True), "utf-8")


def _label_column(graph: SceneGraph) -> bytes:
    if graph.normalized:
        raise InputError(f"image {graph.image_id!r}: a TSV holds pixels, not normalised boxes")
    return orjson.dumps(format_label(graph))


def _write_rows(stack: ExitStack, path: Path, graphs: Iterable[SceneGraph]) -> None:
    writer = _TsvWriter(stack, path)
    for graph in graphs:
        writer.add(graph.image_id, _label_column(graph))


def _write_tables(
    stack: ExitStack, path: Path, graphs: Iterable[SceneGraph], images: bool
) -> list[str]:
    """Write the linelist and the TSVs beside the YAML file `path`. Return the TSVs' keys in it."""
    linelist = stack.enter_context(side_file(path, "linelist").open("wb"))
    writers = {"label": _TsvWriter(stack, side_file(path, "label"))}
    written: dict[str, tuple[int, str]] = {}  # each image's row, and the digest of its label
    for graph in graphs:
        label = _label_column(graph)
        label_digest = digest([label])
        is_repeat = graph.image_id in written
        row, first_digest = written.setdefault(graph.image_id, (len(written), label_digest))
        if label_digest != first_digest:
            raise InputError(f"two different graphs have the image id {graph.image_id!r}")
        linelist.write(b"%d\n" % row)
        if is_repeat:
            continue  # Only the linelist records a repeat.
        values = {"label": label, **_image_columns(graph, images)}
        if row == 0:  # The first image decides whether there is an "img" and an "hw" TSV.
            for key in values.keys() - writers.keys():
                writers[key] = _TsvWriter(stack, side_file(path, key))
        if differing := values.keys() ^ writers.keys():
            lacking = "file" if "img" in differing else "size"
            raise InputError(
                f"image {graph.image_id!r}: either all images must have a {lacking}, or none"
            )
        for key, value in values.items():
            writers[key].add(graph.image_id, value)
    return list(writers)


def _image_columns(graph: SceneGraph, images: bool) -> dict[str, bytes]:
    """Return a graph's values for the "img" and "hw" TSVs, as far as it has them."""
    columns = {}
    size = graph.size
    if images and (graph.image_path or graph.image_loader):
        try:
            data = graph.image_bytes()
        except InputError as error:
            raise InputError(f"{error}; pass images=False to write the labels alone") from None
        columns["img"] = b64encode(data)
        size = size or image_size(data)
    if size is not None:
        columns["hw"] = orjson.dumps(format_size(*size))
    return columns
