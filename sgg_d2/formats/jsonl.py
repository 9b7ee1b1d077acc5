"""Our JSON Lines format: an optional header, then one image a line. See docs/formats.md."""

import os
from base64 import b64encode
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from ..arrays import indices
from ..errors import InputError, brief, check_choice, located
from ..files import StrPath, parse_json, writing
from ..graph import MODES, SceneGraph
from ..images import image_size
from ..vocabulary import KINDS, Vocabulary
from .dataset import SceneGraphDataset
from .lines import LineFile
from .objects import ObjectSpelling, format_objects, parse_objects, set_column
from .records import (
    column,
    decode_base64,
    identifier,
    listing,
    mapping,
    optional_column,
    vector_column,
)
from .stream import in_one_vocabulary

FORMAT = "sgg_d2.scene_graphs"
VERSION = 1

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


class JsonLinesDataset(SceneGraphDataset):
    """A file without a header takes `vocabulary`, or else the names that it uses, sorted."""

    def __init__(self, path: Path, vocabulary: Vocabulary | None, image_root: Path | None) -> None:
        self.path = path
        self._image_root = image_root or path.absolute().parent
        self._lines = LineFile(path)
        self._first = 0
        if len(self._lines) and "format" in (header := self._record(0)):
            with located(self.place(0)):
                vocabulary = self._read_header(header) or vocabulary
            self._first = 1
        self.declares_vocabulary = vocabulary is not None
        self.vocabulary = vocabulary or self._names_in_use()

    def _read_header(self, header: dict) -> Vocabulary | None:
        if header["format"] != FORMAT:
            raise InputError(f"the format is {brief(header['format'])}, not {FORMAT!r}")
        if header.get("version") != VERSION:
            raise InputError(
                f"format version {brief(header.get('version'))} is unknown to this release, "
                f"which reads version {VERSION}; upgrade sgg_d2"
            )
        self.mode = header.get("mode")
        if self.mode is not None:
            check_choice("the mode", self.mode, MODES)
        return Vocabulary.from_dict(header["vocabulary"]) if "vocabulary" in header else None

    def _names_in_use(self) -> Vocabulary:
        used: dict[str, set[str]] = {kind: set() for kind in KINDS}
        for index in range(len(self)):
            record = self._record(index)
            with located(self.place(index)):
                for kind, names in _names_of(record).items():
                    if wrong := [name for name in names if not isinstance(name, str)]:
                        raise InputError(f"the {KINDS[kind]} {brief(wrong[0])} is not a name")
                    used[kind].update(names)
        return Vocabulary(*(sorted(used[kind]) for kind in KINDS))

    def __len__(self) -> int:
        return len(self._lines) - self._first

    def place(self, index: int) -> str:
        return self._lines.place(index + self._first)

    def _record(self, index: int) -> dict:
        line = self._lines[index + self._first]
        with located(self.place(index)):
            return mapping("a line", parse_json(line))

    def _read_id(self, index: int) -> str:
        record = self._record(index)
        with located(self.place(index)):
            return _image_id(record)

    def _read(self, index: int) -> SceneGraph:
        record = self._record(index)
        with located(self.place(index)):
            if "objects" not in record:
                raise InputError('there is no "objects" list')
            # Other keys are the user's own, but ignoring these would lose the relations silently.
            if misnamed := record.keys() & {"relations", "relationships"}:
                raise InputError(f'"{misnamed.pop()}" is called "triplets" in this format')
            return _parse_relations(
                record,
                vocabulary=self.vocabulary,
                **self._parse_image(record, self.place(index)),
                **parse_objects(record["objects"], self.vocabulary, _KEYS),
            )

    def _parse_image(self, record: dict, place: str) -> dict[str, Any]:
        fields: dict[str, Any] = {key: record.get(key) for key in ("width", "height")}
        fields.update(image_id=_image_id(record), normalized=record.get("normalized") is True)
        if (name := record.get("image")) is not None:
            fields["image_path"] = path = str(self._image_root / identifier('"image"', name))
            if fields["width"] is None and fields["height"] is None and not fields["normalized"]:
                fields["width"], fields["height"] = image_size(path) or (None, None)
        if (data := record.get("image_data")) is not None:
            fields["image_loader"] = partial(decode_base64, f'{place}: "image_data"', data)
        if (verified := record.get("verified_labels")) is not None:
            names = listing('"verified_labels"', verified)
            fields["verified_labels"] = self.vocabulary.ids("objects", names)
        return fields


def _image_id(record: dict) -> str:
    if record.get("id", record.get("image")) is None:
        raise InputError('there is no "id"')
    return identifier('"id"', record.get("id", record.get("image")))


def _names_of(record: dict) -> dict[str, list]:
    objects = listing('"objects"', record.get("objects"))
    labels = column("object", objects, "label")
    return {
        "objects": labels + listing('"verified_labels"', record.get("verified_labels")),
        "predicates": column("triplet", listing('"triplets"', record.get("triplets")), "predicate"),
        "attributes": [a for o in objects for a in listing('"attributes"', o.get("attributes"))],
    }


def _ends(noun: str, records: list, count: int) -> np.ndarray:
    ends = list(zip(column(noun, records, "subject"), column(noun, records, "object")))
    return indices(f'"subject" and "object" of the {noun}s', ends, (None, 2), count)


def _parse_relations(record: dict, **fields: Any) -> SceneGraph:
    vocabulary, count = fields["vocabulary"], len(fields["boxes"])
    triplets = listing('"triplets"', record.get("triplets"))
    ends = _ends("triplet", triplets, count)
    predicates = vocabulary.ids("predicates", column("triplet", triplets, "predicate"))
    fields["triplet_scores"] = optional_column("triplet", triplets, "score")
    if record.get("pairs") is None:
        return SceneGraph.from_relations(np.column_stack([ends, predicates]), **fields)

    listed = listing('"pairs"', record["pairs"])
    pairs = _ends("pair", listed, count)
    first_rows = _first_rows(pairs)
    rows = [t.get("pair", first_rows.get((s, o))) for t, (s, o) in zip(triplets, ends.tolist())]
    if None in rows:
        raise InputError(f'the pair of triplet {rows.index(None)} is not among the "pairs"')
    triplet_pairs = indices('"pair" of the triplets', rows, (None,), len(pairs))
    if (pairs[triplet_pairs] != ends).any():
        raise InputError('a triplet\'s "pair" joins other objects than the triplet does')
    return SceneGraph(
        pairs=pairs,
        predicate_probs=vector_column("pair", listed, "probs", len(vocabulary.predicates) + 1),
        pair_features=vector_column("pair", listed, "feature"),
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
        # Relative where the two can move together.
        path, folder = Path(os.path.abspath(graph.image_path)), Path(os.path.abspath(folder))
        record["image"] = str(path.relative_to(folder) if path.is_relative_to(folder) else path)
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
    with writing(path) as file:
        file.write(header_line(vocabulary, **about))
        for graph in graphs:
            file.write(graph_line(graph, path.parent))
