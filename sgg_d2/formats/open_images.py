"""Open Images' visual relationship CSV: one triplet a row, with normalised boxes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, located
from ..graph import SceneGraph
from ..vocabulary import KINDS, Vocabulary
from .csv_rows import number, read_columns
from .is_rows import IS
from .open_images_names import read_vocabulary
from .packed import PackedDataset, find_image_folder

_SIDES = [f"{side}{end}" for end in "12" for side in ("XMin", "YMin", "XMax", "YMax")]
COLUMNS = ("ImageID", "LabelName1", "LabelName2", "RelationshipLabel", *_SIDES)


class Row(NamedTuple):
    subject: str
    subject_box: tuple[float, ...]
    object: str
    object_box: tuple[float, ...]
    predicate: str
    score: float = 1.0
    as_triplet: bool = False  # even if it could be an attribute

    @property
    def is_attribute(self) -> bool:
        return self.predicate == IS and self.subject_box == self.object_box and not self.as_triplet


def used_labels(rows: Iterable[Row]) -> dict[str, set[str]]:
    used: dict[str, set[str]] = {kind: set() for kind in KINDS}
    for row in rows:
        used["objects"].add(row.subject)
        used["attributes" if row.is_attribute else "objects"].add(row.object)
        if not row.is_attribute:
            used["predicates"].add(row.predicate)
    return used


def to_graph(rows: list[Row], vocabulary: Vocabulary, scored: bool, **fields: Any) -> SceneGraph:
    """An object is a distinct label and box, in order of first use. `is` rows are attributes."""
    found: dict[tuple, int] = {}
    ends = []
    for row in rows:
        s = found.setdefault((row.subject, row.subject_box), len(found))
        o = -1 if row.is_attribute else found.setdefault((row.object, row.object_box), len(found))
        ends.append((s, o))

    def ids(kind: str, labels: list[str]) -> np.ndarray:
        return vocabulary.ids(kind, [vocabulary.name_of_code.get(x, x) for x in labels])

    indices = np.array(ends, dtype=np.int64).reshape(-1, 2)
    related = indices[:, 1] >= 0
    attributes = ids("attributes", [row.object for row in rows if row.is_attribute])
    predicates = ids("predicates", [row.predicate for row in rows if not row.is_attribute])
    if scored:
        scores = np.array([row.score for row in rows])
        fields.update(triplet_scores=scores[related], attribute_scores=scores[~related])
    return SceneGraph.from_relations(
        np.column_stack([indices[related], predicates]),
        vocabulary=vocabulary,
        normalized=True,
        boxes=[box for _, box in found],
        labels=ids("objects", [label for label, _ in found]),
        attributes=np.column_stack([indices[~related, 0], attributes]),
        **fields,
    )


def _read_rows(path: Path) -> dict[str, list[Row]]:
    images = defaultdict(list)
    for line, (image_id, subject, other, predicate, *sides) in read_columns(path, COLUMNS):
        with located(f"{path}, line {line}"):
            boxes = tuple(map(number, _SIDES, sides))
            if max(boxes) > 1.5:
                raise InputError(f"boxes must be normalised to 0..1, and one has {max(boxes):g}")
            row = Row(subject, boxes[:4], other, boxes[4:], predicate.lower())
            if row.predicate == IS and not row.is_attribute:
                raise InputError('the two boxes of an "is" row must be equal')
        images[image_id].append(row)
    return images


def _read_verified(path: Path) -> dict[str, list[str]] | None:
    """The image-level labels in X-labels.csv, beside X.csv."""
    name, dot, suffix = path.name.lower().rpartition(".csv")
    labels = path.with_name(f"{path.name[: len(name)]}-labels{dot}{suffix}")
    if not labels.exists():
        return None
    verified = defaultdict(list)
    for _, (image_id, label) in read_columns(labels, ("ImageID", "LabelName")):
        verified[image_id].append(label)
    return verified


def read_open_images(path: Path, image_root: Path | None) -> PackedDataset:
    images, verified, here = _read_rows(path), _read_verified(path), path.absolute().parent
    vocabulary = read_vocabulary(here, used_labels(r for rows in images.values() for r in rows))
    image_ids = list({**images, **(verified or {})})
    class_of = {vocabulary.codes[name]: index for index, name in enumerate(vocabulary.objects)}
    split = next((s for s in ("train", "validation", "test") if s in path.name), "images")
    folders = [here / "images", here / split, here / f"{split}-images"]
    folder = image_root or find_image_folder(folders, (f"{x}.jpg" for x in image_ids))

    def graphs() -> Iterator[SceneGraph]:
        for image_id in image_ids:
            fields: dict = {"image_id": image_id, "image_path": str(folder / f"{image_id}.jpg")}
            if verified is not None:
                labels = verified.get(image_id, ())
                fields["verified_labels"] = [class_of[x] for x in labels if x in class_of]
            yield to_graph(images.get(image_id, []), vocabulary, scored=False, **fields)

    dataset = PackedDataset(path, vocabulary, graphs())
    dataset.default_protocol = "sg-benchmark-oi"
    return dataset
