"""Writing COCO JSON with relations."""

import re
from io import BytesIO
from pathlib import Path
from typing import Any

import orjson
from PIL import Image

from ...dataset import SceneGraphDataset
from ...graph import SceneGraph
from ...utils.errors import InputError
from ...utils.files import atomic_write, path_from


def photo_folder(path: Path) -> Path:
    """Where the images that a dataset holds inside its own files are put."""
    return path.with_name(f"{path.name.split('.')[0]}_images")


def write_coco(path: Path, dataset: SceneGraphDataset, images: bool = True) -> None:
    names = dataset.vocabulary
    sections = {"categories": names.objects, "rel_categories": names.predicates}
    sections.update({"attribute_categories": names.attributes} if names.attributes else {})
    content: dict[str, list] = {"images": [], "annotations": [], "rel_annotations": []}
    for section, listed in sections.items():
        content[section] = [{"id": i, "name": name} for i, name in enumerate(listed, start=1)]
    own = dataset.category_names or {}  # which files of results refer to
    if tuple(own.values()) == names.objects:
        content["categories"] = [{"id": _number(key), "name": name} for key, name in own.items()]
    for index, graph in enumerate(dataset.distinct()):
        if graph.normalized and graph.width is None:
            raise InputError(
                f"image {graph.image_id!r}: COCO JSON holds pixels, not normalised boxes"
            )
        image: dict[str, Any] = {"id": _number(graph.image_id)}
        image["file_name"] = _file_name(graph, index, path, images)
        image.update({"width": graph.width, "height": graph.height} if graph.width else {})
        content["images"].append(image)
        _add_annotations(content, graph.in_pixels(), image["id"])
    with atomic_write(path) as file:
        file.write(orjson.dumps(content))


def _number(key: str) -> int | str:
    """pycocotools wants numbers, so an id is one wherever that loses nothing."""
    return int(key) if re.fullmatch("0|[1-9][0-9]{0,14}", key) else key


def _file_name(graph: SceneGraph, index: int, path: Path, images: bool) -> str:
    if graph.image_loader is not None and images:
        data = graph.image_bytes()
        try:
            suffix = str(Image.open(BytesIO(data)).format).lower().replace("jpeg", "jpg")
        except Exception:  # a damaged image is copied all the same
            suffix = "jpg"
        with atomic_write(photo := photo_folder(path) / f"{index:07d}.{suffix}") as file:
            file.write(data)
        return f"{photo.parent.name}/{photo.name}"
    return "" if graph.image_path is None else path_from(path.parent, graph.image_path)


def _add_annotations(content: dict[str, list], graph: SceneGraph, image_id: int | str) -> None:
    annotations, relations = content["annotations"], content["rel_annotations"]
    first = len(annotations) + 1
    for (x1, y1, x2, y2), label, rows in zip(
        graph.boxes.tolist(), graph.labels.tolist(), graph.attribute_rows()
    ):
        record = {
            "id": len(annotations) + 1,
            "image_id": image_id,
            "category_id": content["categories"][label]["id"],
        }
        record.update(bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1), iscrowd=0)
        record.update({"attribute_ids": (graph.attributes[rows, 1] + 1).tolist()} if rows else {})
        annotations.append(record)
    for s, o, predicate in graph.relations.tolist():
        ends = {"subject_id": first + s, "object_id": first + o, "predicate_id": predicate + 1}
        relations.append({"id": len(relations) + 1, "image_id": image_id, **ends})
