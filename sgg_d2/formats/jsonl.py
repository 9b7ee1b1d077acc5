"""Our JSON Lines format: an optional header, then one image a line. See docs/formats.md."""

import os
from base64 import b64encode
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson

from ..dataset import SceneGraphDataset, in_one_vocabulary
from ..graph import MODES, SceneGraph
from ..utils.arrays import check_range, indices
from ..utils.errors import (
    DanglingRelation,
    InputError,
    brief,
    check_choice,
    check_version,
    located,
    skippable,
)
from ..utils.files import StrPath, atomic_write, parse_json, path_from
from ..utils.images import image_size
from ..vocabulary import KINDS, Vocabulary
from .objects import ObjectSpelling, format_objects, parse_objects
from .text.json import (
    Decoder,
    Index,
    Vector,
    all_or_none,
    columns,
    decode_base64,
    identifier,
    set_column,
    vectors,
)
from .text.lines import LineFile

FORMAT = "sgg_d2.scene_graphs"
VERSION = 1
UNREADABLE = b'{"unreadable":'  # how the line of such an image starts

_KEYS = ObjectSpelling(
    box="box",
    label="label",
    score="score",
    class_probs="probs",
    class_boxes="class_boxes",
    attribute_scores="attribute_scores",
    background_first=False,
    zero_is_padding=False,
)


class _Triplet(msgspec.Struct, gc=False):
    subject: Index
    object: Index
    predicate: str
    score: float | None = None
    pair: Index | None = None


class _Pair(msgspec.Struct, gc=False):
    subject: Index
    object: Index
    probs: Vector = None
    feature: Vector = None


class _Identity(msgspec.Struct, kw_only=True):
    id: Any = None
    image: str | None = None


class _Line(_Identity, kw_only=True):
    objects: list[_KEYS.record] | None  # type: ignore[name-defined]
    triplets: list[_Triplet] | None = None
    pairs: list[_Pair] | None = None
    width: Any = None
    height: Any = None
    normalized: bool | None = None
    image_data: str | None = None
    verified_labels: list[str] | None = None
    # Other keys are the user's own, but ignoring these would lose the relations silently.
    relations: Any = None
    relationships: Any = None


_decode_identity, _decode_line = Decoder(_Identity), Decoder(_Line)


class JsonLinesDataset(SceneGraphDataset):
    """A file without a header takes `vocabulary`, or else the names that it uses, sorted."""

    def __init__(self, path: Path, vocabulary: Vocabulary | None, image_root: Path | None) -> None:
        self.path = path
        self._image_root = image_root or path.absolute().parent
        self._lines = LineFile(path)
        self._first = 0
        if len(self._lines):
            first = None
            with skippable(self.place(0)):
                first = parse_json(self._lines[0])
            with located(self.place(0)):
                if isinstance(first, dict) and "format" in first and "objects" not in first:
                    vocabulary, self._first = self._read_header(first) or vocabulary, 1
        self.declares_vocabulary = vocabulary is not None
        self.vocabulary = vocabulary or self._names_in_use()

    def _read_header(self, header: dict) -> Vocabulary | None:
        if header["format"] != FORMAT:
            raise InputError(f"the format is {brief(header['format'])}, not {FORMAT!r}")
        check_version("format", header.get("version"), VERSION)
        self.mode = header.get("mode")
        settings = ("ranking", "triplets_per_image", "logit_adjustment")
        self.made_with = {key: header.get(key) for key in settings}
        rows = range(len(self._lines)) if "job" in header else ()
        if any(self._lines.head(row, len(UNREADABLE)) == UNREADABLE for row in rows):
            self.unread = ("why some images were unreadable",)
        if self.mode is not None:
            check_choice("the mode", self.mode, MODES)
        return Vocabulary.from_dict(header["vocabulary"]) if "vocabulary" in header else None

    def _names_in_use(self) -> Vocabulary:
        used: dict[str, set[str]] = {kind: set() for kind in KINDS}
        for index in range(len(self)):
            with skippable(self.place(index)):
                line = _decode_line(self._lines[index + self._first])
                objects = line.objects or ()
                used["objects"].update([x.label for x in objects], line.verified_labels or ())
                used["attributes"].update(*(x.attributes or () for x in objects))
                used["predicates"].update(x.predicate for x in line.triplets or ())
        return Vocabulary(**{kind: sorted(names) for kind, names in used.items()}, codes={})

    def __len__(self) -> int:
        return len(self._lines) - self._first

    def place(self, index: int) -> str:
        return self._lines.place(index + self._first)

    def _read_id(self, index: int) -> str:
        text = self._lines[index + self._first]
        with located(self.place(index)):
            return _image_id(_decode_identity(text))

    def _read(self, index: int) -> SceneGraph:
        text, place = self._lines[index + self._first], self.place(index)
        with located(place):
            line = _decode_line(text)
            for key in ("relations", "relationships"):
                if getattr(line, key) is not None:
                    raise InputError(f'"{key}" is called "triplets" in this format')
            return _parse_relations(
                line,
                vocabulary=self.vocabulary,
                **self._parse_image(line, place),
                **parse_objects(line.objects or [], self.vocabulary, _KEYS),
            )

    def _parse_image(self, line: _Line, place: str) -> dict[str, Any]:
        fields: dict[str, Any] = {"width": line.width, "height": line.height}
        fields.update(image_id=_image_id(line), normalized=bool(line.normalized))
        if line.image is not None:
            fields["image_path"] = os.path.join(self._image_root, line.image)
        if (data := line.image_data) is not None:
            fields["image_loader"] = partial(decode_base64, f'{place}: "image_data"', data)
        if line.width is None and line.height is None and not line.normalized:
            source = decode_base64('"image_data"', data) if data else fields.get("image_path")
            fields["width"], fields["height"] = (source and image_size(source)) or (None, None)
        if line.verified_labels is not None:
            fields["verified_labels"] = self.vocabulary.ids("objects", line.verified_labels)
        return fields


def _image_id(line: _Identity) -> str:
    if line.id is None and line.image is None:
        raise InputError('there is no "id"')
    return identifier('"id"', line.image if line.id is None else line.id)


def _ends(noun: str, found: dict[str, tuple], count: int) -> np.ndarray:
    ends = np.array([found["subject"], found["object"]], dtype=np.int64).T
    check_range(f'"subject" and "object" of the {noun}s', ends, count, DanglingRelation)
    return ends


def _parse_relations(line: _Line, **fields: Any) -> SceneGraph:
    vocabulary, count = fields["vocabulary"], len(fields["boxes"])
    triplets = columns(line.triplets or [], _Triplet)
    ends = _ends("triplet", triplets, count)
    predicates = vocabulary.ids("predicates", triplets["predicate"])
    fields["triplet_scores"] = all_or_none("triplet", "score", triplets["score"])
    if line.pairs is None:
        return SceneGraph.from_relations(np.column_stack([ends, predicates]), **fields)

    listed = columns(line.pairs, _Pair)
    pairs = _ends("pair", listed, count)
    usual = map(_first_rows(pairs).get, zip(triplets["subject"], triplets["object"]))
    rows = [row if stated is None else stated for stated, row in zip(triplets["pair"], usual)]
    if None in rows:
        raise InputError(f'the pair of triplet {rows.index(None)} is not among the "pairs"')
    triplet_pairs = indices('"pair" of the triplets', np.array(rows), (None,), len(pairs))
    if (pairs[triplet_pairs] != ends).any():
        raise InputError('a triplet\'s "pair" joins other objects than the triplet does')
    return SceneGraph(
        pairs=pairs,
        predicate_probs=vectors("pair", "probs", listed["probs"], len(vocabulary.predicates) + 1),
        pair_features=vectors("pair", "feature", listed["feature"]),
        triplet_pairs=triplet_pairs,
        predicates=predicates,
        **fields,
    )


def _first_rows(pairs: np.ndarray) -> dict[tuple[int, int], int]:
    return {(s, o): row for row, (s, o) in reversed(list(enumerate(pairs.tolist())))}


def _format_relations(graph: SceneGraph) -> dict[str, list]:
    first_rows = _first_rows(graph.pairs)
    triplets: list[dict] = []
    for (s, o, predicate), row in zip(graph.relations.tolist(), graph.triplet_pairs.tolist()):
        triplets.append({"subject": s, "predicate": graph.names.predicates[predicate], "object": o})
        if first_rows[s, o] != row:
            triplets[-1]["pair"] = row
    set_column(triplets, "score", graph.triplet_scores)

    implied = list(dict.fromkeys((t["subject"], t["object"]) for t in triplets))
    has_vectors = graph.predicate_probs is not None or graph.pair_features is not None
    if not has_vectors and implied == list(map(tuple, graph.pairs.tolist())):
        return {"triplets": triplets}
    pairs = [{"subject": s, "object": o} for s, o in graph.pairs.tolist()]
    set_column(pairs, "probs", graph.predicate_probs)
    set_column(pairs, "feature", graph.pair_features)
    return {"triplets": triplets, "pairs": pairs}


def header_line(vocabulary: Vocabulary, **about: Any) -> bytes:
    header = {"format": FORMAT, "version": VERSION}
    header.update({key: value for key, value in about.items() if value is not None})
    return orjson.dumps({**header, "vocabulary": vocabulary.to_dict()}) + b"\n"


def graph_line(graph: SceneGraph, folder: Path) -> bytes:
    """One image's line, for a file in `folder`."""
    record: dict[str, Any] = {"id": graph.image_id}
    if graph.image_path is not None:
        record["image"] = path_from(folder, graph.image_path)
    if graph.width is not None:
        record.update(width=graph.width, height=graph.height)
    if graph.normalized:
        record["normalized"] = True
    if graph.verified_labels is not None:
        record["verified_labels"] = [graph.names.objects[i] for i in graph.verified_labels]
    record.update(objects=format_objects(graph, _KEYS), **_format_relations(graph))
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
    """Write graphs as JSON Lines, gzipped if `path` ends in .gz.

    `vocabulary` defaults to the graphs' own. The other arguments describe predictions.
    """
    path = Path(path)
    mode = mode or getattr(graphs, "mode", None)
    if mode is not None:
        check_choice("the mode", mode, MODES)
    vocabulary, graphs = in_one_vocabulary(graphs, vocabulary)
    about = {"mode": mode, "ranking": ranking, "triplets_per_image": triplets_per_image}
    with atomic_write(path) as file:
        file.write(header_line(vocabulary, **about, logit_adjustment=logit_adjustment))
        for graph in graphs:
            file.write(graph_line(graph, path.parent))
