"""COCO JSON with `rel_annotations` and `rel_categories`. See docs/formats.md."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...graph import SceneGraph
from ...utils.arrays import floats
from ...utils.errors import DanglingRelation, InputError, UnknownName, located, skippable
from ...utils.files import plain_suffix, read_json
from ...vocabulary import KINDS, Vocabulary
from ..builder import NamedGraph, PackedDataset, find_image_folder
from ..label_map import read_label_map
from ..options import ReadOptions
from ..text.json import column, identifier, listing, mapping, read_typed

_CATEGORIES = ("categories", "rel_categories", "attribute_categories")
_ANNOTATIONS = ("annotations", "rel_annotations")


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "categories"} <= content.keys()


def read_coco(path: Path, content: dict, image_root: Path | None) -> PackedDataset:
    with located(path):
        names = {section: category_names(content, section) for section in _CATEGORIES}
        vocabulary = Vocabulary.from_dict(
            {kind: list(dict.fromkeys(x.values())) for kind, x in zip(KINDS, names.values())}
        )
        records = listing('"images"', content["images"])
        ids = _positions("images", records)
        files = [identifier("a file_name", image.get("file_name") or "") for image in records]
        annotations, relations = (listing(f'"{x}"', content.get(x)) for x in _ANNOTATIONS)
    folder = image_root or _image_folder(path.absolute(), files)
    images = {}
    for key, record, file in zip(ids, records, files):
        about = {side: record.get(side) for side in ("width", "height")}
        about.update(image_id=key, image_path=str(folder / file) if file else None)
        images[key] = NamedGraph(about)

    rows: dict[str, tuple[NamedGraph, int]] = {}
    for index, record in enumerate(annotations):
        with skippable(f'{path}: "annotations" entry {index}'):
            found = _add_annotation(mapping("it", record), images, names)
            if relations and rows.setdefault(key := _id(record, "id"), found) is not found:
                raise InputError(f"it repeats the id {key}")
    for index, record in enumerate(relations):
        with skippable(f'{path}: "rel_annotations" entry {index}'):
            _add_relation(mapping("it", record), images, rows, names["rel_categories"])

    def graphs() -> Iterator[SceneGraph]:
        for key, image in images.items():
            with skippable(f"{path}: image {key}"):
                yield image.graph(vocabulary)

    dataset = PackedDataset(path, vocabulary, graphs())
    dataset.category_names = names["categories"]
    dataset.unread = tuple(
        f'the annotations\' "{key}"'
        for key in ("segmentation", "keypoints", "iscrowd", "score")
        if any(isinstance(record, dict) and record.get(key) for record in annotations)
    )
    return dataset


def _image_folder(path: Path, names: list[str]) -> Path:
    split = path.name.split(".")[0].split("_")[-1]  # instances_val2017.json -> val2017
    here, above = path.parent, path.parent.parent
    folders = [here / "images", here, here / split, above / split, above / "images"]
    return find_image_folder(folders, filter(None, names))


def _ids(section: str, records: list, key: str) -> list[str]:
    values = column(f'"{section}" entry', records, key)
    return [identifier(f'"{key}" of "{section}" entry {i}', v) for i, v in enumerate(values)]


def _positions(section: str, records: list) -> dict[str, int]:
    positions: dict[str, int] = {}
    for index, record_id in enumerate(_ids(section, records, "id")):
        if positions.setdefault(record_id, index) != index:
            raise InputError(f'"{section}" entry {index} repeats the id {record_id}')
    return positions


def category_names(content: dict, section: str) -> dict[str, str]:
    """Names by id, in order of id."""
    records = listing(f'"{section}"', content.get(section))
    names = dict(zip(_positions(section, records), _ids(section, records, "name")))
    return dict(sorted(names.items(), key=lambda item: (len(item[0]), item[0])))


def _id(record: dict, key: str) -> str:
    if key not in record:
        raise InputError(f'it has no "{key}"')
    return identifier(f'"{key}"', record[key])


def _follow(key: str, value: str, targets: Mapping[str, Any], section: str) -> Any:
    if value not in targets:
        kinds = {"images": InputError, "annotations": DanglingRelation}
        raise kinds.get(section, UnknownName)(f'"{key}" {value} is not among the "{section}"')
    return targets[value]


def _add_annotation(
    record: dict, images: dict[str, NamedGraph], names: dict[str, dict[str, str]]
) -> tuple[NamedGraph, int]:
    """The annotation's image, and its row there."""
    image = _follow("image_id", _id(record, "image_id"), images, "images")
    label = _follow("category_id", _id(record, "category_id"), names["categories"], "categories")
    x, y, width, height = floats('"bbox"', record.get("bbox"), (4,)).tolist()
    section = "attribute_categories"
    listed = listing('"attribute_ids"', record.get("attribute_ids")) if names[section] else []
    attributes = [_follow("attribute_ids", str(key), names[section], section) for key in listed]
    row = image.add_object(len(image.boxes), (x, y, x + width, y + height), label)
    image.attributes += [(row, name) for name in attributes]
    return image, row


def _add_relation(
    record: dict,
    images: dict[str, NamedGraph],
    rows: dict[str, tuple[NamedGraph, int]],
    predicates: dict[str, str],
) -> None:
    (image, s), (other, o) = (
        _follow(key, _id(record, key), rows, "annotations") for key in ("subject_id", "object_id")
    )
    name = _follow("predicate_id", _id(record, "predicate_id"), predicates, "rel_categories")
    stated = image if record.get("image_id") is None else images.get(_id(record, "image_id"))
    if not image is other is stated:
        raise DanglingRelation("it joins boxes that are not on its image")
    image.relations.append((s, o, name))


class _Result(msgspec.Struct, gc=False):
    image_id: int | float | str
    bbox: tuple[float, float, float, float]
    category_id: int | float | str | None = None
    category_name: str | None = None
    score: float = 1.0


def _categories(options: ReadOptions) -> Mapping[str, str]:
    if options.names is None:
        return options.category_names or {}
    content = read_json(options.names) if plain_suffix(options.names) == ".json" else None
    if isinstance(content, dict) and "categories" in content:
        with located(options.names):
            return category_names(content, "categories")
    return {str(i): name for i, name in enumerate(read_label_map(options.names).objects, start=1)}


def _name_of(result: _Result, categories: Mapping[str, str], options: ReadOptions) -> str:
    if (key := identifier('"category_id"', result.category_id)) in categories:
        return categories[key]
    source = options.names or "the ground truth"
    cause = f"is not a category of {source}" if categories else "has no name"
    raise InputError(
        f'"category_id" {key} {cause}; give the detector\'s categories as "names" in a dataset '
        "description (see docs/detections.md)"
    )


def read_coco_results(path: Path, options: ReadOptions) -> PackedDataset:
    categories = _categories(options)
    images: dict[str, list[tuple[_Result, str]]] = defaultdict(list)
    for index, result in enumerate(read_typed(path, list[_Result])):
        with skippable(f"{path}, entry {index}"):
            name = result.category_name or _name_of(result, categories, options)
            images[identifier('"image_id"', result.image_id)].append((result, name))
    used = sorted({name for results in images.values() for _, name in results})
    vocabulary = Vocabulary(list(dict.fromkeys([*categories.values(), *used])))

    def graphs() -> Iterator[SceneGraph]:
        for image_id, results in images.items():
            boxes = np.array([result.bbox for result, _ in results])
            with skippable(f"{path}, image {image_id!r}"):
                yield SceneGraph(
                    vocabulary=vocabulary,
                    image_id=image_id,
                    boxes=np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1),
                    labels=vocabulary.ids("objects", [name for _, name in results]),
                    scores=np.array([result.score for result, _ in results]),
                )

    return PackedDataset(path, vocabulary, graphs())
