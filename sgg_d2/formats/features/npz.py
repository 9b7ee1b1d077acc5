"""One .npz file for each image. See docs/features.md."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from ...dataset import SceneGraphDataset
from ...graph import SceneGraph
from ...utils.arrays import floats, indices
from ...utils.errors import InputError, check_version, located
from ...utils.files import atomic_write
from ...vocabulary import Vocabulary

VERSION = 1
_LONGEST_NAME = 220  # file systems allow 255 bytes, and a partial file's name is longer
_OF_OBJECTS = ("scores", "features", "class_probs")


def npz_name(image_id: str) -> str:
    """A slash and other signs become %2F and so on, so that an id is never a path."""
    name = "".join(c if c.isalnum() or c in " ()+," else quote(c, safe="") for c in image_id)
    name = "%2E" + name[1:] if name.startswith(".") else name
    if len(encoded := name.encode()) > _LONGEST_NAME:
        start = encoded[: _LONGEST_NAME - 17].decode(errors="ignore")
        name = f"{start}~{blake2b(encoded, digest_size=8).hexdigest()}"
    return f"{name}.npz"


def write_npz(path: Path, graph: SceneGraph) -> None:
    def text(kind: str, ids: np.ndarray) -> np.ndarray:
        return np.array([(*getattr(graph.names, kind), "")[i] for i in ids.flat], dtype=str)

    numbers = {"boxes": graph.boxes, **{name: getattr(graph, name) for name in _OF_OBJECTS}}
    arrays: dict[str, Any] = {"version": VERSION, "image_id": graph.image_id}
    arrays.update(width=graph.width, height=graph.height, labels=text("objects", graph.labels))
    if graph.attribute_scores is not None:
        rows = graph.attribute_rows()
        slots = np.full((len(rows), max(map(len, rows), default=0)), -1)
        for padded, own in zip(slots, rows):
            padded[: len(own)] = own
        ids = np.append(graph.attributes[:, 1], -1)[slots]
        arrays["attributes"] = text("attributes", ids).reshape(slots.shape)
        numbers["attribute_scores"] = np.append(graph.attribute_scores, 0)[slots]
    if graph.triplet_scores is not None:
        arrays.update(pairs=graph.relations[:, :2], predicates=text("predicates", graph.predicates))
        numbers["triplet_scores"] = graph.triplet_scores
        of_pairs = {
            "predicate_probs": graph.predicate_probs,
            "triplet_features": graph.pair_features,
        }
        numbers.update({k: v[graph.triplet_pairs] for k, v in of_pairs.items() if v is not None})
    arrays.update({key: x.astype(np.float32) for key, x in numbers.items() if x is not None})
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def read_npz(path: Path, vocabulary: Vocabulary) -> SceneGraph:
    with located(path):
        arrays = _load(path)
        if missing := [key for key in ("version", "boxes", "labels") if key not in arrays]:
            raise InputError(f'it has no "{missing[0]}", so sgg-d2 extract did not write it')
        check_version("format", arrays["version"].tolist(), VERSION)
        try:
            return _graph(arrays, vocabulary)
        except KeyError as error:
            raise InputError(f"it has no array {error}") from None


def _load(path: Path) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return {key: np.asarray(arrays[key]) for key in arrays}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None


def _graph(arrays: dict[str, np.ndarray], vocabulary: Vocabulary) -> SceneGraph:
    def ids(kind: str, names: np.ndarray) -> np.ndarray:
        return vocabulary.ids(kind, names.ravel().tolist())

    fields: dict[str, Any] = {key: arrays.get(key) for key in ("boxes", *_OF_OBJECTS)}
    fields.update({key: arrays[key].tolist() for key in ("image_id", "width", "height")})
    fields.update(vocabulary=vocabulary, labels=ids("objects", arrays["labels"]))
    if "attributes" in arrays:
        names = np.atleast_2d(arrays["attributes"])
        filled = names != ""
        fields["attributes"] = np.column_stack(
            [filled.nonzero()[0], ids("attributes", names[filled])]
        )
        fields["attribute_scores"] = floats(
            "attribute_scores", arrays["attribute_scores"], names.shape
        )[filled]
    if "pairs" not in arrays:
        return SceneGraph(**fields)
    predicates = ids("predicates", arrays["predicates"])
    rows = np.column_stack([indices("pairs", arrays["pairs"], (len(predicates), 2)), predicates])
    graph = SceneGraph.from_relations(rows, triplet_scores=arrays["triplet_scores"], **fields)
    first = np.unique(graph.triplet_pairs, return_index=True)[1]
    of_pairs: dict[str, Any] = {
        ours: floats(theirs, arrays[theirs], (len(rows), None), np.float32)[first]
        for ours, theirs in (("predicate_probs",) * 2, ("pair_features", "triplet_features"))
        if theirs in arrays
    }
    return replace(graph, **of_pairs)


class NpzFiles(SceneGraphDataset):
    def __init__(self, path: Path, files: Sequence[Path], vocabulary: Vocabulary) -> None:
        self.path, self._files, self.vocabulary = path, files, vocabulary

    def __len__(self) -> int:
        return len(self._files)

    def place(self, index: int) -> str:
        return str(self._files[index])

    def _read_id(self, index: int) -> str:
        return self._read(index).image_id

    def _read(self, index: int) -> SceneGraph:
        return read_npz(self._files[index], self.vocabulary)
