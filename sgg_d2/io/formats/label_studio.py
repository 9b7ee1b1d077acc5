"""Read Label Studio's JSON export, and write its tasks with their labelling config.

A rectangle or a polygon is a box, its choices are its attributes, and a relation gives a
triplet for each of its labels.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree

import msgspec
import numpy as np
import orjson

from ...graph.dataset import SceneGraphDataset
from ...graph.scene_graph import SceneGraph
from ...graph.vocabulary import KINDS, clean_name
from ...utils.arrays import floats
from ...utils.errors import InputError, brief, skippable, warn_once
from ...utils.images import IMAGE_SUFFIXES, read_header, stored_size, upright_boxes
from ...utils.outputs import atomic_write, atomic_write_many
from .base import GraphBuilder, PackedDataset, ReadOptions, build_dataset
from .image_paths import ImageFinder, folded, native_path
from .records import Box, PixelCount, convert_typed, list_keys, read_typed

KEYS = {"annotations", "result"}  # A task's "data" may come only after many results.
_BOX_TYPES = ("rectanglelabels", "rectangle", "polygonlabels", "polygon")
_USUAL_FOLDERS = ("images", ".", "photos", "..")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # the server puts it before an uploaded file's name


class _Value(msgspec.Struct, gc=False):
    """A region's place, in per cent of the image, with its class or its choices."""

    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float = 0
    points: Any = None
    rectanglelabels: list[str] = []
    polygonlabels: list[str] = []
    labels: list[str] = []
    choices: list[str] = []


class _Result(msgspec.Struct, gc=False):
    """A relation, or one thing that is said of a region. A region's entries share its `id`."""

    type: str
    id: str = ""
    value: _Value = msgspec.field(default_factory=_Value)
    original_width: PixelCount | None = None
    original_height: PixelCount | None = None
    from_id: str = ""
    to_id: str = ""
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str] | None = None


class _Annotation(msgspec.Struct, gc=False):
    result: list[_Result]
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def sniff(path: Path) -> bool:
    """Return whether a JSON file is a list of tasks."""
    keys = list_keys(path)
    return keys >= KEYS or ("data" in keys and not keys.isdisjoint({"annotations", "predictions"}))


class _Source(NamedTuple):
    """Where a task's image came from.

    Attributes:
        identity: What is equal for the tasks of one image, and only for those.
        name: The path to look for.
        unique_name: The path to use if another task has the same `name`.
        root: The folder that both are relative to, if the task states it.
    """

    identity: str
    name: str
    unique_name: str
    root: str = ""


class _Submitted(NamedTuple):
    place: str
    source: _Source
    image_id: str
    annotation: _Annotation


def read(path: Path, options: ReadOptions) -> PackedDataset:
    """Read one annotation of each image: the latest, or the latest that is marked as truth."""
    by_file, unlabelled = _submitted_annotations(path)
    if unlabelled and not by_file:
        raise InputError(f"{path}: no task has been submitted; label some, and export them as JSON")
    images, sources, disputed = [], [], []
    other_types: set[str] = set()
    for submitted in by_file.values():
        submitted = [x for x in submitted if x.annotation.ground_truth] or submitted
        # The timestamps are ISO 8601 in UTC, so they sort as text.
        chosen = max(reversed(submitted), key=lambda x: x.annotation.updated_at or "")
        if any(x.annotation.result != chosen.annotation.result for x in submitted):
            disputed.append(chosen.source.name)
        with skippable(chosen.place):
            image = GraphBuilder(chosen.image_id)
            other_types |= _add_results(image, chosen.annotation.result)
            images.append(image)
            sources.append(chosen.source)
    _locate_files(path, images, sources, options)
    dataset = build_dataset(path, images, options)
    dataset.is_drawn_upright = True  # as a browser shows them
    if unlabelled:
        dataset.unread = (f"the {unlabelled:,} tasks that were skipped or not submitted",)
    dataset.unread += tuple(f"the results of type {x}" for x in sorted(other_types))
    if disputed:
        dataset.dropped = (
            f"{path}: {len(disputed):,} images, such as {disputed[0]}, have annotations that "
            "differ. The latest is read; mark one as ground truth to choose it",
        )
    return dataset


def _submitted_annotations(path: Path) -> tuple[dict[str, list[_Submitted]], int]:
    """Return the annotations by image file, and the number of tasks that have none.

    A file has several tasks if it was imported again, as in a second round of labelling.
    """
    by_file = defaultdict(list)
    unlabelled = 0
    for index, entry in enumerate(read_typed(path, list)):
        with skippable(place := f"{path}, entry {index}"):
            task = convert_typed(entry, _Task)
            annotations = [x for x in task.annotations if not x.was_cancelled]
            unlabelled += not annotations
            for annotation in annotations:
                source = _source_of(task.data)
                image_id = str(task.data.get("image_id", PurePosixPath(source.name).stem))
                submitted = _Submitted(f"{place} ({source.name})", source, image_id, annotation)
                by_file[source.identity].append(submitted)
    return by_file, unlabelled


def _add_results(image: GraphBuilder, results: list[_Result]) -> set[str]:
    """Add an annotation's boxes, attributes and relations. Return the other types of result."""
    # A config may draw with <Rectangle>, and name the class with a separate <Labels>.
    separate_labels = {x.id: x.value.labels for x in results if x.type == "labels"}
    for result in (x for x in results if x.type in _BOX_TYPES):
        value = result.value
        labels = value.rectanglelabels or value.polygonlabels or separate_labels.get(result.id, [])
        if len(labels) != 1:
            raise InputError(f"the box {result.id!r} needs one class, and has {brief(labels)}")
        width, height = result.original_width, result.original_height
        if not (width and height):
            raise InputError(f"the box {result.id!r} lacks original_width or original_height")
        image.width, image.height = width, height
        image.add_object(result.id or len(image.boxes), _box(result, width, height), labels[0])
    other_types = set()
    for result in results:
        is_on_box = result.id in image.object_indices
        if result.type == "relation":
            _add_relation(image, result)
        elif result.type == "choices" and is_on_box:
            index = image.object_indices[result.id]
            image.attributes += [(index, clean_name(name)) for name in result.value.choices]
        elif not (result.type in _BOX_TYPES or (result.type == "labels" and is_on_box)):
            other_types.add(result.type)
    return other_types


def _source_of(data: dict[str, Any]) -> _Source:
    texts = [x for x in (data.get("image"), *data.values()) if isinstance(x, str)]
    address = next((x for x in texts if any(end in x.lower() for end in IMAGE_SUFFIXES)), None)
    if address is None:
        raise InputError(f"its data names no image: {brief(data)}")
    try:
        url = urlsplit(address)
    except ValueError:
        raise InputError(f"its image {brief(address)} is not a path or a URL") from None
    if url.path.startswith("/data/local-files"):
        file = native_path(parse_qs(url.query).get("d", [""])[0])
        root = native_path(str(data.get("document_root") or ""))
        return _Source(os.path.join(root, file), file, file, root)
    path = PurePosixPath(native_path(unquote(url.path)))
    if "upload" in path.parts and _UPLOAD_PREFIX.match(path.name):
        return _Source(address, _UPLOAD_PREFIX.sub("", path.name), path.name)
    if url.netloc or (address.startswith("/") and not os.path.isfile(address)):
        return _Source(address, path.name, f"{path.parent.name}/{path.name}".lstrip("/"))
    return _Source(address, native_path(address), native_path(address))


def _locate_files(
    path: Path, images: list[GraphBuilder], sources: list[_Source], options: ReadOptions
) -> None:
    """Set each image's path, and tell apart the ids of different files that have one name."""
    names = Counter(source.name for source in sources)
    ids = Counter(image.image_id for image in images)
    shared_root = os.path.dirname(os.path.commonprefix([f"{x.root}/" for x in sources]))
    elsewhere = []
    for image, source in zip(images, sources):
        name = source.name if names[source.name] == 1 else source.unique_name
        image.image_path = os.path.join(source.root, name)
        if ids[image.image_id] > 1:
            image.image_id = image.image_path.removeprefix(f"{shared_root}/")
        # Images near the export are taken only if the tasks' own folder is gone, and never in place
        # of one of two folders.
        is_fixed = os.path.isdir(os.path.dirname(image.image_path)) or names[source.name] > 1
        if options.image_root or not (source.root and is_fixed):
            elsewhere.append((image, name, source.root))
    files = [name for _, name, _ in elsewhere if name]
    find = ImageFinder(path, files, options.image_root, _USUAL_FOLDERS, _file_keys)
    for image, name, _ in elsewhere:
        image.image_path = name and find(name)
    for image, _, root in elsewhere:
        if root and not options.image_root and os.path.isfile(image.image_path or ""):
            warn_once(f"{path}: its images have left {root}, so {image.image_path} is used.")
            break


def _file_keys(name: str) -> tuple[str, ...]:
    """Return a file's name as the server spells an upload, and that without an upload's prefix."""
    key = re.sub(r"[^-\w.]", "", folded(name)[0].strip().replace(" ", "_"))
    return key, _UPLOAD_PREFIX.sub("", key)


def _box(result: _Result, image_width: int, image_height: int) -> Box:
    """Return x1, y1, x2, y2 in pixels around the part of a region that is on the image."""
    value = result.value
    size = np.array([image_width, image_height])
    if result.type.startswith("polygon") and value.points:
        points = floats(f"the points of {result.id!r}", value.points, (None, 2)) * size / 100
    else:
        place = [value.x, value.y, value.width, value.height, value.rotation]
        *shares, angle = floats(f"x, y, width, height and rotation of {result.id!r}", place, (5,))
        x, y, width, height = np.tile(size, 2) * shares / 100
        # It is rotated clockwise about its upper left corner.
        cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        dx, dy = np.array([(0, 0), (width, 0), (0, height), (width, height)]).T
        points = np.column_stack([x + dx * cos - dy * sin, y + dx * sin + dy * cos])
    (x1, y1), (x2, y2) = np.clip([points.min(axis=0), points.max(axis=0)], 0, size).tolist()
    return x1, y1, x2, y2


def _add_relation(image: GraphBuilder, result: _Result) -> None:
    if not result.labels:
        raise InputError(
            f"the relation from {result.from_id!r} to {result.to_id!r} has no predicate; choose "
            "one in Label Studio's Relations panel"
        )
    for predicate in result.labels:
        if result.direction != "left":
            image.relate(result.from_id, result.to_id, predicate)
        if result.direction != "right":
            image.relate(result.to_id, result.from_id, predicate)


SUFFIX = ".label-studio.json"
_MAX_UNUSED_NAMES = 50  # of a longer list, such as the default model's classes, only the used stay


def config_file(tasks: Path) -> Path:
    """Return the labelling config that is written beside a file of tasks."""
    return tasks.with_suffix(".xml")


def image_folder(dataset: SceneGraphDataset) -> Path:
    """Return the folder that holds all images. Its parent is Label Studio's document root."""
    folders = set()
    for index in dataset.positions.values():
        path = dataset.image_path_at(index)
        if not (path and os.path.isfile(path)):
            cause = f", and {path} is missing" if path else ""
            cause += "; COCO JSON saves embedded ones so" if dataset[index].image_loader else ""
            place = dataset.place(index)
            raise InputError(f"{place}: Label Studio needs its image as a file{cause}")
        folders.add(os.path.dirname(os.path.abspath(path)))
    return Path(os.path.commonpath(list(folders)))


def write_tasks(path: Path, dataset: SceneGraphDataset, folder: Path) -> None:
    """Write a task for each image, and their `config_file`.

    A model's output becomes Label Studio's predictions, and ground truth its annotations.

    Args:
        folder: The dataset's `image_folder`.
    """
    # This is decided for the whole file. An image in which a model found nothing has no scores, and
    # as an annotation it would count as finished, and be trained on as background.
    is_predicted = dataset.is_predicted or dataset.mode is not None
    contents = []
    used: dict[str, set[str]] = defaultdict(set)
    for graph in dataset.distinct():
        is_predicted |= graph.scores is not None or graph.triplet_scores is not None
        contents.append((_task_data(graph, folder.parent), [*_regions(graph), *_relations(graph)]))
        for kind, names in graph.names_by_kind().items():
            used[kind].update(names)
    tasks = [_task(data, results, is_predicted) for data, results in contents]
    offered = {}
    for kind in KINDS:
        names = getattr(dataset.vocabulary, kind)
        offered[kind] = names if len(names) <= _MAX_UNUSED_NAMES else sorted(used[kind])
    with atomic_write_many(path) as temporary, atomic_write(temporary) as file:
        config_file(temporary).write_bytes(_labelling_config(**offered))
        file.write(orjson.dumps(tasks))


def _task_data(graph: SceneGraph, document_root: Path) -> dict[str, str]:
    assert graph.image_path is not None
    relative = Path(os.path.abspath(graph.image_path)).relative_to(document_root)
    return {
        "image": f"/data/local-files/?d={quote(relative.as_posix())}",
        "image_id": graph.image_id,
        "document_root": str(document_root),  # so that the export's images are found again
    }


def _task(data: dict[str, str], results: list[dict], is_predicted: bool) -> dict[str, Any]:
    if is_predicted:
        return {"data": data, "predictions": [{"model_version": "sgg_d2", "result": results}]}
    return {"data": data, "annotations": [{"result": results}]}


def _regions(graph: SceneGraph) -> Iterator[dict[str, Any]]:
    """Yield each box and its attributes, in per cent of the upright image that a browser shows."""
    header = read_header(graph.image_path or "")
    if header is None:
        raise InputError(f"{graph.image_path}: cannot read it as an image")
    size, orientation = header
    extent = (1, 1) if graph.normalized else graph.size or size
    boxes = upright_boxes(graph.boxes / (extent * 2), 1, orientation) * 100
    width, height = stored_size(size, orientation)  # swapping the sides is its own inverse
    for index, (name, attributes) in enumerate(zip(graph.class_names(), graph.attribute_names())):
        x1, y1, x2, y2 = boxes[index].tolist()
        place = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
        region = {
            "id": f"box{index}",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
        }
        value: dict = place | {"rectanglelabels": [name]}
        yield region | {"type": "rectanglelabels", "from_name": "class", "value": value}
        if attributes:
            value = place | {"choices": attributes}
            yield region | {"type": "choices", "from_name": "attributes", "value": value}


def _relations(graph: SceneGraph) -> Iterator[dict[str, Any]]:
    predicates_of_pair = defaultdict(list)
    for triplet in graph.triplets():
        predicates_of_pair[triplet.subject_index, triplet.object_index].append(triplet.predicate)
    for (subject, target), predicates in predicates_of_pair.items():
        ends = {"from_id": f"box{subject}", "to_id": f"box{target}", "direction": "right"}
        yield {"type": "relation", **ends, "labels": list(dict.fromkeys(predicates))}


def _labelling_config(
    objects: Sequence[str], predicates: Sequence[str], attributes: Sequence[str]
) -> bytes:
    view = ElementTree.Element("View")

    def add_control(tag: str, item_tag: str, names: Sequence[str], **settings: Any) -> None:
        control = ElementTree.SubElement(view, tag, settings)
        for name in names:
            ElementTree.SubElement(control, item_tag, value=name)

    add_control("RectangleLabels", "Label", objects, name="class", toName="image")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    if attributes:
        of_each_box = {"toName": "image", "perRegion": "true", "choice": "multiple"}
        add_control("Choices", "Choice", attributes, name="attributes", **of_each_box)
    add_control("Relations", "Relation", predicates)
    ElementTree.indent(view)
    return ElementTree.tostring(view, "utf-8") + b"\n"
