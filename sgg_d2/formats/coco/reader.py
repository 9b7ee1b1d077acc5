"""Read COCO JSON with `rel_annotations` and `rel_categories`, and lists of COCO results.

docs/formats.md describes both. Ids are compared as text, so 7 and "7" are the same id.
"""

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
from ...vocabulary import Vocabulary
from ..builder import GraphBuilder, PackedDataset, find_image_folder
from ..label_map import read_label_map
from ..options import ReadOptions
from ..text.json import as_dict, as_id, as_list, get_column, read_typed

# The section of the file that lists each kind of name.
_CATEGORY_SECTIONS = {
    "objects": "categories",
    "predicates": "rel_categories",
    "attributes": "attribute_categories",
}
# The error for a reference to an id that a section lacks. For categories it is UnknownName.
_MISSING_ID_ERRORS = {"images": InputError, "annotations": DanglingRelation}
_UNREAD_KEYS = ("segmentation", "keypoints", "iscrowd", "score")

# For each section that has been read, its entries by id: a GraphBuilder for an image, a name for
# a category, and for an annotation its image and its object index there.
_Sections = dict[str, dict[str, Any]]


def is_coco(content: Any) -> bool:
    """Return whether parsed JSON has the sections that every COCO dataset has."""
    return isinstance(content, dict) and {"images", "categories"} <= content.keys()


def read_coco(path: Path, content: dict, image_root: Path | None) -> PackedDataset:
    """Return the dataset in `content`, the parsed JSON of the COCO file `path`.

    Without `image_root`, the images are looked for near the file.
    """
    sections: _Sections = {"images": {}, "annotations": {}}
    with located(path):
        names = {}
        for kind, section in _CATEGORY_SECTIONS.items():
            sections[section] = _parse_categories(content, section)
            names[kind] = list(dict.fromkeys(sections[section].values()))
        vocabulary = Vocabulary.from_dict(names)
        image_records = as_list('"images"', content["images"])
        image_ids = _unique_ids("images", image_records)
        files = [as_id("a file_name", record.get("file_name") or "") for record in image_records]
        annotations = as_list('"annotations"', content.get("annotations"))
        relations = as_list('"rel_annotations"', content.get("rel_annotations"))
    image_root = image_root or _find_images(path.absolute(), files)
    for image_id, record, file in zip(image_ids, image_records, files):
        sections["images"][image_id] = GraphBuilder(
            {
                "image_id": image_id,
                "image_path": str(image_root / file) if file else None,
                "width": record.get("width"),
                "height": record.get("height"),
            }
        )

    for index, record in enumerate(annotations):
        with skippable(f'{path}: "annotations" entry {index}'):
            added = _add_annotation(as_dict("it", record), sections)
            if relations:  # Annotations need ids only if something refers to them.
                annotation_id = _get_id(record, "id")
                if sections["annotations"].setdefault(annotation_id, added) is not added:
                    raise InputError(f"it repeats the id {annotation_id}")
    for index, record in enumerate(relations):
        with skippable(f'{path}: "rel_annotations" entry {index}'):
            _add_relation(as_dict("it", record), sections)

    def graphs() -> Iterator[SceneGraph]:
        for image_id, image in sections["images"].items():
            with skippable(f"{path}: image {image_id}"):
                yield image.build(vocabulary)

    dataset = PackedDataset(path, vocabulary, graphs())
    dataset.category_names = sections["categories"]
    dataset.unread = tuple(
        f'the annotations\' "{key}"'
        for key in _UNREAD_KEYS
        if any(isinstance(record, dict) and record.get(key) for record in annotations)
    )
    return dataset


def _find_images(path: Path, file_names: list[str]) -> Path:
    split = path.name.split(".")[0].split("_")[-1]  # instances_val2017.json -> val2017
    folder = path.parent
    above = folder.parent
    candidates = [folder / "images", folder, folder / split, above / split, above / "images"]
    return find_image_folder(candidates, filter(None, file_names))


def _text_column(section: str, records: list, key: str) -> list[str]:
    values = get_column(f'"{section}" entry', records, key)
    return [as_id(f'"{key}" of "{section}" entry {i}', value) for i, value in enumerate(values)]


def _unique_ids(section: str, records: list) -> list[str]:
    """Return the id of each record, and raise an InputError if two are equal."""
    first_index: dict[str, int] = {}
    for index, record_id in enumerate(_text_column(section, records, "id")):
        if first_index.setdefault(record_id, index) != index:
            raise InputError(f'"{section}" entry {index} repeats the id {record_id}')
    return list(first_index)


def _parse_categories(content: dict, section: str) -> dict[str, str]:
    """Return a section's category names by id, in numerical order of id."""
    records = as_list(f'"{section}"', content.get(section))
    names = dict(zip(_unique_ids(section, records), _text_column(section, records, "name")))
    return {key: names[key] for key in sorted(names, key=lambda key: (len(key), key))}


def _get_id(record: dict, key: str) -> str:
    if key not in record:
        raise InputError(f'it has no "{key}"')
    return as_id(f'"{key}"', record[key])


def _look_up(sections: _Sections, section: str, key: str, entry_id: str) -> Any:
    """Return the entry of `section` that a record refers to under `key`."""
    if entry_id not in sections[section]:
        error = _MISSING_ID_ERRORS.get(section, UnknownName)
        raise error(f'"{key}" {entry_id} is not among the "{section}"')
    return sections[section][entry_id]


def _add_annotation(record: dict, sections: _Sections) -> tuple[GraphBuilder, int]:
    """Add an annotation to its image. Return that image, and the object's index in it."""
    image = _look_up(sections, "images", "image_id", _get_id(record, "image_id"))
    label = _look_up(sections, "categories", "category_id", _get_id(record, "category_id"))
    x, y, width, height = floats('"bbox"', record.get("bbox"), (4,)).tolist()
    attributes = []
    if sections["attribute_categories"]:
        attributes = [
            _look_up(sections, "attribute_categories", "attribute_ids", str(attribute_id))
            for attribute_id in as_list('"attribute_ids"', record.get("attribute_ids"))
        ]
    index = image.add_object(len(image.boxes), (x, y, x + width, y + height), label)
    image.attributes += [(index, name) for name in attributes]
    return image, index


def _add_relation(record: dict, sections: _Sections) -> None:
    def follow(key: str, section: str) -> Any:
        return _look_up(sections, section, key, _get_id(record, key))

    image, subject_index = follow("subject_id", "annotations")
    object_image, object_index = follow("object_id", "annotations")
    predicate = follow("predicate_id", "rel_categories")
    stated_image = image
    if record.get("image_id") is not None:
        stated_image = sections["images"].get(_get_id(record, "image_id"))
    if object_image is not image or stated_image is not image:
        raise DanglingRelation("it joins boxes that are not on its image")
    image.relations.append((subject_index, object_index, predicate))


class _Result(msgspec.Struct, gc=False):
    image_id: int | float | str
    bbox: tuple[float, float, float, float]
    category_id: int | float | str | None = None
    category_name: str | None = None
    score: float = 1.0


def read_coco_results(path: Path, options: ReadOptions) -> PackedDataset:
    """Read a JSON list of detections in COCO's results format.

    A result without a "category_name" takes its name from the file `options.names`, or else from
    the ground truth's `options.category_names`.
    """
    categories = _result_categories(options)
    images: dict[str, list[tuple[_Result, str]]] = defaultdict(list)
    for index, result in enumerate(read_typed(path, list[_Result])):
        with skippable(f"{path}, entry {index}"):
            name = result.category_name or _category_name(result, categories, options)
            images[as_id('"image_id"', result.image_id)].append((result, name))
    used = sorted({name for results in images.values() for _, name in results})
    vocabulary = Vocabulary(list(dict.fromkeys([*categories.values(), *used])))

    def graphs() -> Iterator[SceneGraph]:
        for image_id, results in images.items():
            xywh = np.array([result.bbox for result, _ in results])
            with skippable(f"{path}, image {image_id!r}"):
                yield SceneGraph(
                    vocabulary=vocabulary,
                    image_id=image_id,
                    boxes=np.concatenate([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], axis=1),
                    labels=vocabulary.ids("objects", [name for _, name in results]),
                    scores=np.array([result.score for result, _ in results]),
                )

    return PackedDataset(path, vocabulary, graphs())


def _result_categories(options: ReadOptions) -> Mapping[str, str]:
    """Return class names by category id. The names of a label map get the ids 1, 2 and so on."""
    if options.names is None:
        return options.category_names or {}
    content = read_json(options.names) if plain_suffix(options.names) == ".json" else None
    if isinstance(content, dict) and "categories" in content:
        with located(options.names):
            return _parse_categories(content, "categories")
    return {str(i): name for i, name in enumerate(read_label_map(options.names).objects, start=1)}


def _category_name(result: _Result, categories: Mapping[str, str], options: ReadOptions) -> str:
    category_id = as_id('"category_id"', result.category_id)
    if category_id in categories:
        return categories[category_id]
    source = options.names or "the ground truth"
    cause = f"is not a category of {source}" if categories else "has no name"
    raise InputError(
        f'"category_id" {category_id} {cause}; give the detector\'s categories as "names" in a '
        "dataset description (see docs/detections.md)"
    )
