"""Oscar's input: a TSV of region features, and one of labels. See docs/features.md."""

from base64 import b64encode
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import orjson

from ...graph import SceneGraph
from ...utils.errors import InputError, brief, located
from ...vocabulary import Vocabulary
from ..text.json import Decoder, Index, decode_base64
from ..tsv.labels import format_label, names_in_use
from ..tsv.reader import TsvRows
from ..tsv.table import Table, check_same_length


class _Features(msgspec.Struct):
    num_boxes: Index
    features: bytes


_decode_features = Decoder(_Features)


def feature_value(graph: SceneGraph) -> bytes:
    """Each box's vector, then its corners and its sides as shares of the image's."""
    values = np.zeros(0)
    if len(graph.boxes):
        assert graph.features is not None
        corners = graph.boxes / np.array([graph.width, graph.height] * 2)
        values = np.column_stack([graph.features, corners, corners[:, 2:] - corners[:, :2]])
    text = b64encode(values.astype("<f4").tobytes()).decode("ascii")
    return orjson.dumps({"num_boxes": len(graph.boxes), "features": text})


def label_value(graph: SceneGraph) -> bytes:
    bare = replace(graph, features=None, class_probs=None, pair_features=None)
    return orjson.dumps(format_label(bare)["objects"])


def is_oscar(table: Table) -> bool:
    columns = table.columns(0) if len(table) else [b""]
    if columns[0].startswith(b"{"):
        return b'"num_boxes"' in columns[0] and b'"objects"' not in columns[0]
    return len(columns) == 2 and columns[0].isdigit()


def _label_file(features: Path) -> Path:
    """label.tsv beside feature.tsv, or predictions.tsv beside VinVL's features.tsv."""
    names = [
        features.name.replace(ours, theirs)
        for ours in ("features", "feature")
        for theirs in ("label", "labels", "predictions")
        if ours in features.name
    ]
    for name in names:
        if features.with_name(name).is_file():
            return features.with_name(name)
    expected = names[0] if names else "label.tsv, and be called feature.tsv"
    raise InputError(
        f"{features}: Oscar's features must have their boxes beside them in {expected}"
    )


class OscarRows(TsvRows):
    """The label file's objects, whose `features` are as stored: with the six box values."""

    def __init__(self, features: Table, vocabulary: Vocabulary | None) -> None:
        labels = Table(_label_file(features.path))
        check_same_length(labels, features)
        super().__init__(labels, vocabulary or names_in_use(labels))
        self.path, self._features = features.path, features
        self.declares_vocabulary = vocabulary is not None

    def _read(self, index: int) -> SceneGraph:
        graph, row = super()._read(index), self._features.row_matching(self.table, index)
        with located(self._features.place(row)):
            count, data = _parse_features(self._features.columns(row))
            if count != len(graph.boxes):
                raise InputError(
                    f"it has {count} boxes, and {self.place(index)} {len(graph.boxes)}"
                )
            if not count:
                return graph
            if len(data) % (4 * count) or not data:
                raise InputError(f"{len(data)} bytes are not {count} rows of float32 values")
            return replace(graph, features=np.frombuffer(bytearray(data), "<f4").reshape(count, -1))


def _parse_features(columns: list[bytes]) -> tuple[int, bytes]:
    if columns[0].startswith(b"{"):
        record = _decode_features(columns[0])
        return record.num_boxes, record.features
    if not (columns[0].isdigit() and len(columns[0]) < 10):
        raise InputError(f"{brief(columns[0].decode('latin-1'))} is not a count of boxes")
    return int(columns[0]), decode_base64("the last column", b"".join(columns[1:]))
