"""Read and write sgg_d2's JSON Lines format: an optional header, then one image per line.

docs/formats.md describes the format.
"""

import os
import re
from base64 import b64encode
from codecs import BOM_UTF8
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson

from ...graph.dataset import SceneGraphDataset, unify_vocabulary
from ...graph.scene_graph import MODES, SceneGraph
from ...graph.vocabulary import KINDS, Vocabulary
from ...utils.arrays import MAX_ROW_BYTES, indices
from ...utils.errors import (
    InputError,
    abbreviate,
    brief,
    check_choice,
    check_version,
    located,
    skippable,
)
from ...utils.files import (
    StrPath,
    nearby_path,
    open_binary,
    parse_json,
    plain_suffix,
    portable_path,
    read_start,
)
from ...utils.images import image_size
from ...utils.outputs import atomic_write
from .base import ReadOptions, unread_labels
from .columns import Columns, ObjectSchema, Vector, decode_scored, set_column
from .image_paths import SAMPLED_IMAGES, ImageFinder
from .keys import (
    BOX_FORMAT_KEYS,
    GRAPH_KEYS,
    IMAGE_FILE_KEYS,
    RELATION_KEYS,
    WithImageFile,
    image_file_in,
)
from .records import Decoder, Index, as_id, decode_base64
from .text import LineFile

FORMAT = "sgg_d2.scene_graphs"
VERSION = 1
UNREADABLE_PREFIX = b'{"unreadable":'  # starts the line of an image that a job could not read

SUFFIXES = (".jsonl", ".ndjson")
_LABEL_KEYS = {"triplets", "predicate", "predicates", "attributes"}
_SAMPLED_LINES = 20  # to tell the format
EXAMPLE_LINE = (
    '{"image": "a.jpg", "objects": [{"box": [5, 2, 25, 30], "label": "person"}, '
    '{"box": [0, 15, 63, 47], "label": "horse"}], '
    '"triplets": [{"subject": 0, "predicate": "on", "object": 1, "score": 0.9}]}'
)

_SCHEMA = ObjectSchema()


class _Triplet(msgspec.Struct, gc=False):
    subject: Index
    object: Index
    predicate: str
    score: float | None = None
    pair: Index | None = None  # its row in "pairs"; by default the first with the same objects


class _Pair(msgspec.Struct, gc=False):
    subject: Index
    object: Index
    probs: Vector = None
    feature: Vector = None


class _Identity(WithImageFile):
    """The keys of a line that identify its image."""

    id: Any = None
    image: str | None = None

    def id_and_file(self) -> tuple[str, str | None]:
        file = image_file_in(self) if self.image is None else self.image
        if self.id is None and file is None:
            raise InputError('there is no "id"')
        return as_id('"id"', file if self.id is None else self.id), file


class _Line(_Identity, kw_only=True):  # type: ignore[call-arg]
    objects: list[_SCHEMA.record_type] | None  # type: ignore[name-defined]
    triplets: list[_Triplet] | None = None
    pairs: list[_Pair] | None = None
    width: Any = None
    height: Any = None
    normalized: bool | None = None
    video: Any = None
    time: Any = None
    image_data: str | None = None
    verified_labels: list[str] | None = None
    # Unknown keys are ignored. These two are refused, or their relations would be lost silently.
    relations: Any = None
    relationships: Any = None


_decode_identity = Decoder(_Identity)
_decode_line = partial(decode_scored, Decoder(_Line), key="score", lists=("objects", "triplets"))


def sniff(path: Path) -> bool:
    """Return whether a file is JSON Lines in this format, and not plain JSON with other keys."""
    if plain_suffix(path) not in SUFFIXES:
        return False
    start = read_start(path).removeprefix(BOM_UTF8).lstrip()
    with located(path):
        if start.startswith(b"["):
            raise InputError("it is a JSON array, and not one image on each line; name it .json")
        if start.startswith((b"//", b"#")):
            raise InputError("it starts with a comment, which JSON Lines cannot have")
        if re.search(rb"\}\r\{", start):
            raise InputError("its lines end with a carriage return alone; save it with LF or CRLF")
    records = []
    with open_binary(path) as file:
        for _ in range(_SAMPLED_LINES):
            with suppress(InputError):  # the reader reports it
                records.append(parse_json(file.readline(MAX_ROW_BYTES)))
    records = [record for record in records if isinstance(record, dict)]
    if records and records[0].get("format") == FORMAT:
        return True
    if records and not any(
        record.keys() & {"objects", "format", "id", *GRAPH_KEYS} for record in records
    ):
        keys = abbreviate(list(map(brief, records[0])), 10)
        raise InputError(
            f'{path}: unknown format. Its lines have the keys {keys}, and no "objects". '
            f"A line of ours looks like this: {EXAMPLE_LINE}"
        )
    return not any(map(_has_other_keys, records))


def _has_other_keys(record: dict) -> bool:
    """Return whether a line has something under a key that only plain JSON has."""
    objects = record.get("objects")
    first = objects[0] if isinstance(objects, list) and objects else None
    if isinstance(first, dict) and not first.keys() >= {"box", "label"}:
        return bool(
            first.keys() & {"bbox", "bounding_box", "name", "class", "class_name", "category"}
        )
    has_other_id = "image_id" in record and not record.keys() & {"id", *IMAGE_FILE_KEYS}
    parts = [part for part in (record, first) if isinstance(part, dict)]
    keys = {key for part in parts for key, value in part.items() if value not in (None, "xyxy")}
    other_keys = set(BOX_FORMAT_KEYS) if "normalized" not in keys else set()
    if "triplets" not in keys:
        other_keys |= {*RELATION_KEYS, *GRAPH_KEYS}
    return has_other_id or not keys.isdisjoint(other_keys)


class JsonLinesDataset(SceneGraphDataset):
    """The graphs of a JSON Lines file, each parsed when it is asked for.

    The vocabulary is the header's, or else that of `options`, or else the names in use, sorted.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        vocabulary = options.given_vocabulary()
        self._image_root = options.image_root
        self._folder = options.image_root or path.parent.resolve()  # for paths with ".."
        self._lines = LineFile(path)
        self._header_rows = 0
        self._identities: dict[int, tuple[str, str | None]] = {}
        if len(self._lines):
            first = None
            with skippable(self.place(0)):
                first = parse_json(self._lines[0])
            if isinstance(first, dict) and "format" in first and "objects" not in first:
                with located(self.place(0)):
                    vocabulary = self._read_header(first) or vocabulary
                self._header_rows = 1
        self.declares_vocabulary = vocabulary is not None
        self.vocabulary = vocabulary or self._collect_vocabulary()
        self.dropped = unread_labels([path], _LABEL_KEYS, options)

    def _read_header(self, header: dict) -> Vocabulary | None:
        """Store the header's settings, and return its vocabulary if it has one."""
        if header["format"] != FORMAT:
            raise InputError(f"the format is {brief(header['format'])}, not {FORMAT!r}")
        check_version("format", header.get("version"), VERSION)
        self.mode = header.get("mode")
        self.is_predicted = "job" in header
        settings = ("ranking", "triplets_per_image", "logit_adjustment")
        self.made_with = {key: header.get(key) for key in settings}
        starts = (self._lines.head(row, len(UNREADABLE_PREFIX)) for row in range(len(self._lines)))
        if self.is_predicted and UNREADABLE_PREFIX in starts:
            self.unread = ("why some images were unreadable",)
        if self.mode is not None:
            check_choice("the mode", self.mode, MODES)
        return Vocabulary.from_dict(header["vocabulary"]) if "vocabulary" in header else None

    def _collect_vocabulary(self) -> Vocabulary:
        used: dict[str, set[str]] = {kind: set() for kind in KINDS}
        for index in range(len(self)):
            with skippable(self.place(index)):
                line = _decode_line(self._lines[index + self._header_rows])
                objects = line.objects or ()
                of_line = {
                    "objects": {*(obj.label for obj in objects), *(line.verified_labels or ())},
                    "attributes": {name for obj in objects for name in obj.attributes or ()},
                    "predicates": {triplet.predicate for triplet in line.triplets or ()},
                }
                for kind, names in of_line.items():
                    used[kind] |= names
                    if not all(map(str.strip, names)):
                        raise InputError(f"the name of one {KINDS[kind]} is empty")
        return Vocabulary.of_used(**used)

    def __len__(self) -> int:
        return len(self._lines) - self._header_rows

    def place(self, index: int) -> str:
        return self._lines.place(index + self._header_rows)

    def _identity(self, index: int) -> tuple[str, str | None]:
        """Return a line's image id and file. Joining asks for both, so they are kept."""
        if index not in self._identities:
            text = self._lines[index + self._header_rows]
            with located(self.place(index)):
                self._identities[index] = _decode_identity(text).id_and_file()
        return self._identities[index]

    def image_id_at(self, index: int) -> str:
        return self._identity(index)[0]

    def image_path_at(self, index: int) -> str | None:
        file = self._identity(index)[1]
        return file and self._image_path(file)

    def _image_path(self, file: str) -> str:
        path = os.path.join(self._folder, file)
        if file.startswith(os.pardir) and not self._image_root:
            path = os.path.normpath(path)
        may_be_foreign = "\\" in file or ":" in file or self._image_root
        return self._find_image(file) if may_be_foreign and not os.path.exists(path) else path

    @cached_property
    def _find_image(self) -> ImageFinder:
        files: list[str] = []
        for index in range(min(len(self), SAMPLED_IMAGES)):
            with suppress(InputError):  # A bad row is reported when it is read.
                files += filter(None, self._identity(index)[1:])
        return ImageFinder(self.path, files, self._image_root, ["."])

    def _read(self, index: int) -> SceneGraph:
        text = self._lines[index + self._header_rows]
        place = self.place(index)
        with located(place):
            line = _decode_line(text)
            for key in ("relations", "relationships"):
                if getattr(line, key) is not None:
                    raise InputError(f'"{key}" is called "triplets" in this format')
            return _graph(line, self.vocabulary, self._parse_image(line, place), self.path)

    def _parse_image(self, line: _Line, place: str) -> dict[str, Any]:
        """Return the SceneGraph fields that describe the image. A missing size is read from it."""
        image_id, file = line.id_and_file()
        fields: dict[str, Any] = {"image_id": image_id, "normalized": bool(line.normalized)}
        if type(line.time) in (int, float):  # a user's own "time" of another type is ignored
            fields["time"] = float(line.time)
            if isinstance(line.video, str):
                fields["video_path"] = self._image_path(line.video)
        if file is not None:
            fields["image_path"] = self._image_path(file)
        data = line.image_data
        if data is not None:
            fields["image_loader"] = partial(decode_base64, f'{place}: "image_data"', data)
        if line.width is None and line.height is None and not line.normalized:
            source = decode_base64('"image_data"', data) if data else fields.get("image_path")
            fields["width"], fields["height"] = (source and image_size(source)) or (None, None)
        if line.verified_labels is not None:
            fields["verified_labels"] = self.vocabulary.ids("objects", line.verified_labels)
        return fields


def parse_line(text: bytes, vocabulary: Vocabulary) -> SceneGraph:
    """Return the graph of a prediction's `graph_line`, without its image."""
    line = _decode_line(text)
    return _graph(line, vocabulary, {"image_id": line.id, "time": line.time}, file=line.id)


def _graph(line: _Line, vocabulary: Vocabulary, image_fields: dict, file: object) -> SceneGraph:
    """Return a graph with the size, objects, triplets and pairs of `line`."""
    objects = line.objects or []
    fields = _SCHEMA.parse(objects, vocabulary, file, with_attributes=True)
    fields |= {"vocabulary": vocabulary, "width": line.width, "height": line.height, **image_fields}
    triplets = Columns("triplet", line.triplets or [], _Triplet)
    triplet_objects = triplets.pairs("subject", "object", len(objects))
    predicates = vocabulary.ids("predicates", triplets["predicate"])
    fields["triplet_scores"] = triplets.optional("score")
    if line.pairs is None:
        return SceneGraph.from_relations(np.column_stack([triplet_objects, predicates]), **fields)

    pair_columns = Columns("pair", line.pairs, _Pair)
    pairs = pair_columns.pairs("subject", "object", len(objects))
    first_rows = _first_row_by_pair(pairs)
    rows = [
        first_rows.get((s, o)) if row is None else row
        for s, o, row in zip(triplets["subject"], triplets["object"], triplets["pair"])
    ]
    if None in rows:
        raise InputError(f'the pair of triplet {rows.index(None)} is not among the "pairs"')
    triplet_pairs = indices('"pair" of the triplets', np.array(rows), (None,), len(pairs))
    if (pairs[triplet_pairs] != triplet_objects).any():
        raise InputError('a triplet and its "pair" differ in their subject or object')
    return SceneGraph(
        pairs=pairs,
        predicate_probs=pair_columns.vectors("probs", len(vocabulary.predicates) + 1),
        pair_features=pair_columns.vectors("feature"),
        triplet_pairs=triplet_pairs,
        predicates=predicates,
        **fields,
    )


def _first_row_by_pair(pairs: np.ndarray) -> dict[tuple[int, int], int]:
    return {(s, o): row for row, (s, o) in reversed(list(enumerate(pairs.tolist())))}


def _format_relations(graph: SceneGraph) -> dict[str, list]:
    """Return a line's "triplets", and its "pairs" unless they follow from the triplets."""
    first_rows = _first_row_by_pair(graph.pairs)
    triplets: list[dict] = []
    for (s, o, predicate), row in zip(graph.relations.tolist(), graph.triplet_pairs.tolist()):
        triplets.append({"subject": s, "predicate": graph.names.predicates[predicate], "object": o})
        if first_rows[s, o] != row:
            triplets[-1]["pair"] = row
    set_column(triplets, "score", graph.triplet_scores)

    implied_pairs = list(dict.fromkeys((t["subject"], t["object"]) for t in triplets))
    has_vectors = graph.predicate_probs is not None or graph.pair_features is not None
    if not has_vectors and implied_pairs == list(map(tuple, graph.pairs.tolist())):
        return {"triplets": triplets}
    pairs = [{"subject": s, "object": o} for s, o in graph.pairs.tolist()]
    set_column(pairs, "probs", graph.predicate_probs)
    set_column(pairs, "feature", graph.pair_features)
    return {"triplets": triplets, "pairs": pairs}


def header_line(vocabulary: Vocabulary, **settings: Any) -> bytes:
    """Return a file's header line, with each of `settings` that is not None."""
    settings = {key: value for key, value in settings.items() if value is not None}
    header = {"format": FORMAT, "version": VERSION, **settings, "vocabulary": vocabulary.to_dict()}
    return orjson.dumps(header) + b"\n"


def graph_line(graph: SceneGraph, folder: Path, relative: bool = False) -> bytes:
    """Return the line of one image, for a file in `folder`.

    The image's path is written relative to `folder` if the image is inside it. With `relative`,
    it is enough that the two share any folder but the root.
    """
    record: dict[str, Any] = {"id": graph.image_id}
    for key, path in (("image", graph.image_path), ("video", graph.video_path)):
        if path is not None:
            record[key] = (nearby_path if relative else portable_path)(folder, path)
    if graph.time is not None:
        record["time"] = graph.time
    if graph.width is not None:
        record.update(width=graph.width, height=graph.height)
    if graph.normalized:
        record["normalized"] = True
    if graph.verified_labels is not None:
        record["verified_labels"] = [graph.names.objects[i] for i in graph.verified_labels]
    record.update(objects=_SCHEMA.format(graph), **_format_relations(graph))
    set_column(record["objects"], "track_id", graph.track_ids)
    if graph.image_loader is not None:
        record["image_data"] = b64encode(graph.image_loader()).decode("ascii")
    return orjson.dumps(record) + b"\n"


def write_jsonl(
    path: StrPath,
    graphs: Iterable[SceneGraph],
    *,
    vocabulary: Vocabulary | None = None,
    mode: str | None = None,
    ranking: str | None = None,
    triplets_per_image: int | None = None,
    logit_adjustment: float | None = None,
) -> None:
    """Write graphs as JSON Lines.

    The last four arguments are only recorded in the header, to say how predictions were made.

    Args:
        path: The file to write. It is gzipped if its name ends in .gz.
        graphs: A dataset, or any iterable of graphs. It is read once.
        vocabulary: The names to declare. Defaults to the vocabulary of the graphs.
        mode: "sgdet", "sgcls", "predcls" or "forced". Defaults to the mode of the dataset.
        ranking: How triplets were ranked, as in MODEL.ROI_RELATION_HEAD.RANKING.
        triplets_per_image: The most triplets that were kept for an image.
        logit_adjustment: The value of TEST.LOGIT_ADJUSTMENT that was applied.
    """
    path = Path(path)
    mode = mode or getattr(graphs, "mode", None)
    if mode is not None:
        check_choice("the mode", mode, MODES)
    vocabulary, graphs = unify_vocabulary(graphs, vocabulary)
    header = header_line(
        vocabulary,
        mode=mode,
        ranking=ranking,
        triplets_per_image=triplets_per_image,
        logit_adjustment=logit_adjustment,
    )
    with atomic_write(path) as file:
        file.write(header)
        for graph in graphs:
            file.write(graph_line(graph, path.parent))
