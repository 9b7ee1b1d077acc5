"""COCO JSON with `rel_annotations` and `rel_categories`. See docs/formats.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError, located
from ..graph import SceneGraph
from ..vocabulary import Vocabulary
from .packed import PackedDataset, find_image_folder
from .records import box_column, column, identifier, listing


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "categories"} <= content.keys()


def read_coco(path: Path, content: dict, image_root: Path | None) -> PackedDataset:
    with located(path):
        objects = _categories(content, "categories")
        predicates = _categories(content, "rel_categories")
        classes, relations = (list(dict.fromkeys(c.values())) for c in (objects, predicates))
        vocabulary = Vocabulary(classes, relations)
        images = listing('"images"', content["images"])
        position = _positions("images", images)
        names = [identifier("a file_name", image.get("file_name") or "") for image in images]
        folder = image_root or _image_folder(path.absolute(), names)

        def graphs() -> Iterator[SceneGraph]:
            fields = _objects_and_relations(content, position, vocabulary, objects, predicates)
            for image_id, image, name, own in zip(position, images, names, fields):
                own.update(width=image.get("width"), height=image.get("height"))
                own.update(image_id=image_id, image_path=str(folder / name) if name else None)
                with located(f"image {image_id}"):
                    yield SceneGraph.from_relations(vocabulary=vocabulary, **own)

        return PackedDataset(path, vocabulary, graphs())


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


def _categories(content: dict, section: str) -> dict[str, str]:
    """Names by id, in order of id."""
    records = listing(f'"{section}"', content.get(section))
    names = dict(zip(_positions(section, records), _ids(section, records, "name")))
    return dict(sorted(names.items(), key=lambda item: (len(item[0]), item[0])))


def _follow(section: str, records: list, key: str, targets: dict, target_section: str) -> list:
    """What the id under `key` points to, for every record."""
    ids = _ids(section, records, key)
    for index, value in enumerate(ids):
        if value not in targets:
            where = f'"{section}" entry {index}'
            raise InputError(f'{where}: "{key}" {value} is not among the "{target_section}"')
    return [targets[value] for value in ids]


def _objects_and_relations(
    content: dict,
    images: dict[str, int],
    vocabulary: Vocabulary,
    objects: dict[str, str],
    predicates: dict[str, str],
) -> Iterator[dict[str, Any]]:
    """The boxes, labels and relations of each image."""
    annotations = listing('"annotations"', content.get("annotations"))
    boxes = box_column('"annotations" entry', annotations, "bbox")
    boxes[:, 2:] += boxes[:, :2]
    names = _follow("annotations", annotations, "category_id", objects, "categories")
    labels = vocabulary.ids("objects", names)
    owners = _follow("annotations", annotations, "image_id", images, "images")
    members: list[list[int]] = [[] for _ in images]
    local = []
    for index, owner in enumerate(owners):
        local.append(len(members[owner]))
        members[owner].append(index)

    section = "rel_annotations"
    records = listing(f'"{section}"', content.get(section))
    by_id = _positions("annotations", annotations) if records else {}
    ends = [_follow(section, records, k, by_id, "annotations") for k in ("subject_id", "object_id")]
    names = _follow(section, records, "predicate_id", predicates, "rel_categories")
    relations: list[list] = [[] for _ in images]
    for index, (s, o, predicate) in enumerate(zip(*ends, vocabulary.ids("predicates", names))):
        stated = records[index].get("image_id")
        image = owners[s] if stated is None else images.get(identifier('"image_id"', stated))
        if not owners[s] == owners[o] == image:
            raise InputError(f'"{section}" entry {index} joins boxes that are not on its image')
        relations[owners[s]].append((local[s], local[o], predicate))
    for rows, own in zip(members, relations):
        yield {"boxes": boxes[rows], "labels": labels[rows], "relations": own}
