"""Open Images' label codes, such as /m/01mzpv, and the files that give their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import numpy as np

from ...graph import SceneGraph
from ...transforms.attribute_triplets import IS
from ...utils.errors import InputError, check_choice, located, skippable
from ...vocabulary import KINDS, Vocabulary
from ..builder import PackedDataset, find_image_folder
from ..options import ReadOptions
from ..text.csv import number, read_columns, read_ids, read_rows

_LISTS = {
    "objects": "*classes-vrd.csv*",
    "predicates": "*relationships-description.csv*",
    "attributes": "*attributes-description.csv*",
}


def _descriptions(folder: Path, pattern: str) -> dict[str, str]:
    names = {}
    for path in sorted(folder.glob(pattern)):
        for line, row in read_rows(path):
            if len(row) < 2:
                raise InputError(f"{path}, line {line}: expected a label and its name")
            if row[0] != "LabelName":  # later releases have a header
                names[row[0]] = row[1]
    return names


def read_vocabulary(folder: Path, used: Mapping[str, Collection[str]]) -> Vocabulary:
    """The labels in the description files of `folder`, then the other `used` ones, sorted.

    A label without a description, and every predicate, has its code for a name.
    """
    general = _descriptions(folder, "*class-descriptions*.csv*")
    names = {}
    codes: dict[str, str] = {}
    for kind in KINDS:
        listed = _descriptions(folder, _LISTS[kind])
        labels = [*listed, *sorted(set(used[kind]) - listed.keys())]
        if kind == "predicates":
            names[kind] = [label for label in labels if label != IS]
            continue
        names[kind] = []
        for label in labels:
            name = listed.get(label) or general.get(label) or label
            name = name if codes.get(name, label) == label else label  # some names occur twice
            names[kind].append(name)
            codes[name] = label
    return Vocabulary(**names, codes=codes)


_SIDES = [f"{side}{end}" for end in "12" for side in ("XMin", "YMin", "XMax", "YMax")]
COLUMNS = ("ImageID", "LabelName1", "LabelName2", "RelationshipLabel", *_SIDES)
_SPELLINGS = {"relationlabel": "relationshiplabel"}  # as the V6 pages describe it
_VALIDATION_IDS = "*image-ids-valset-vrd*.csv*"
_SAME_PLACE = 2e-4
Box = tuple[str, tuple[float, ...]]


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


def to_graph(
    rows: list[Row], vocabulary: Vocabulary, scored: bool, others: Iterable[Box] = (), **fields: Any
) -> SceneGraph:
    """An object is a distinct label and box, in order of first use. `is` rows are attributes.

    The `others` that are none of those follow them.
    """
    found: dict[Box, int] = {}
    ends = []
    for row in rows:
        s = found.setdefault((row.subject, row.subject_box), len(found))
        o = -1 if row.is_attribute else found.setdefault((row.object, row.object_box), len(found))
        ends.append((s, o))
    related_boxes = list(found)
    for label, box in others:  # the box files round to other digits than the relationship files
        same = (x for name, x in related_boxes if name == label)
        if not any(all(abs(a - b) < _SAME_PLACE for a, b in zip(box, x)) for x in same):
            found.setdefault((label, box), len(found))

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
    for line, (image_id, subject, other, predicate, *sides) in read_columns(
        path, COLUMNS, _SPELLINGS
    ):
        with skippable(f"{path}, line {line}"):
            boxes = tuple(map(number, _SIDES, sides))
            if max(boxes) > 1.5:
                raise InputError(f"boxes must be normalised to 0..1, and one has {max(boxes):g}")
            row = Row(subject, boxes[:4], other, boxes[4:], predicate.lower())
            if row.predicate == IS and not row.is_attribute:
                raise InputError('the two boxes of an "is" row must be equal')
            images[image_id].append(row)
    return images


def _beside(path: Path, of_challenge: str, *of_v6: str) -> Path | None:
    """X-<of_challenge>.csv beside X.csv, or the like file of a V6 split."""
    stem = path.name[: path.name.lower().rindex(".csv")]
    names = [f"{stem}-{of_challenge}"]
    if split := re.search("(train|validation|test)-annotations-vrd", stem):
        names += [f"{x}{split[1]}-annotations-{kind}" for kind in of_v6 for x in ("oidv6-", "")]
    files = (path.with_name(f"{name}{suffix}") for name in names for suffix in (".csv", ".csv.gz"))
    return next(filter(Path.exists, files), None)


def _read_verified(path: Path, only: Collection[str] | None) -> dict[str, list[str]] | None:
    """The image-level labels, whether found present or absent."""
    if (labels := _beside(path, "labels", "human-imagelabels-boxable")) is None:
        return None
    verified = defaultdict(list)
    for _, (image_id, label) in read_columns(labels, ("ImageID", "LabelName")):
        if only is None or image_id in only:
            verified[image_id].append(intern(label))
    return verified


def _read_boxes(path: Path, image_ids: Collection[str]) -> dict[str, list[Box]]:
    """All boxes of those images, whether or not they are related."""
    boxes = defaultdict(list)
    if file := _beside(path, "bbox", "bbox"):
        sides = [side[:-1] for side in _SIDES[:4]]
        for line, (image_id, label, *cells) in read_columns(file, ("ImageID", "LabelName", *sides)):
            if image_id in image_ids:
                with skippable(f"{file}, line {line}"):
                    boxes[image_id].append((intern(label), tuple(map(number, sides, cells))))
    return boxes


def _split_of(path: Path, split: str, images: dict[str, list[Row]]) -> list[str]:
    """The 2018 challenge's, of the images that have a relation other than `is`, as in RelDN."""
    with located(path):
        check_choice("the split", split, ("train", "val"))
        if not (lists := sorted(path.parent.glob(_VALIDATION_IDS))):
            raise InputError("its splits need challenge-2018-image-ids-valset-vrd.csv beside it")
    held_out = read_ids(lists[0])
    related = (key for key, rows in images.items() if not all(row.is_attribute for row in rows))
    return [key for key in related if (key in held_out) == (split == "val")]


def read_open_images(path: Path, options: ReadOptions) -> PackedDataset:
    images, here = _read_rows(path), path.absolute().parent
    # V6's files of labels and boxes cover the whole dataset, and a challenge's only its own images.
    verified = _read_verified(path, images if "-annotations-vrd" in path.name else None)
    vocabulary = read_vocabulary(here, used_labels(r for rows in images.values() for r in rows))
    image_ids = list({**images, **(verified or {})})
    if options.split:
        image_ids = _split_of(path, options.split, images)
    boxes = _read_boxes(path, set(image_ids))
    class_of = {vocabulary.codes[name]: index for index, name in enumerate(vocabulary.objects)}
    split = next((s for s in ("train", "validation", "test") if s in path.name), "images")
    folders = [here / "images", here / split, here / f"{split}-images", here / "images" / split]
    folder = options.image_root or find_image_folder(folders, (f"{x}.jpg" for x in image_ids))

    def graphs() -> Iterator[SceneGraph]:
        for image_id in image_ids:
            fields: dict = {"image_id": image_id, "image_path": str(folder / f"{image_id}.jpg")}
            if verified is not None:
                labels = verified.get(image_id, ())
                fields["verified_labels"] = [class_of[x] for x in labels if x in class_of]
            others = [box for box in boxes.get(image_id, ()) if box[0] in class_of]
            with skippable(f"{path}, image {image_id!r}"):
                yield to_graph(images.get(image_id, []), vocabulary, False, others, **fields)

    dataset = PackedDataset(path, vocabulary, graphs())
    dataset.default_protocol, dataset.has_splits = (
        "sg-benchmark-oi",
        any(here.glob(_VALIDATION_IDS)),
    )
    return dataset
