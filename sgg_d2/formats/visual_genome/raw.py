"""Visual Genome as it is downloaded (Krishna et al., 2017), in releases 1.0 to 1.4."""

import logging
from functools import lru_cache
from pathlib import Path

import msgspec

from ...utils.errors import DanglingRelation, skippable
from ..builder import NamedGraph, PackedDataset, pack
from ..options import ReadOptions
from ..text.json import read_typed
from .images import PhotoFolders, read_image_data

logger = logging.getLogger(__name__)

# Objects first, so that they keep their order and their boxes.
_PARTS = ("objects", "attributes", "relationships")


class _Object(msgspec.Struct, gc=False):
    x: float
    y: float
    w: float
    h: float
    object_id: int | str | None = None
    id: int | str | None = None  # in release 1.0, here and below
    name: str | None = None
    names: list[str] | None = None
    attributes: list[str] | None = None
    merged_object_ids: list[int | str] | None = None


class _Relationship(msgspec.Struct, gc=False):
    predicate: str
    subject: _Object | None = None
    object: _Object | None = None
    subject_id: int | str | None = None  # in scene_graphs.json
    object_id: int | str | None = None


class _Record(msgspec.Struct, gc=False):
    image_id: int | str | None = None
    id: int | str | None = None
    objects: list[_Object] | None = None
    attributes: list[_Object] | None = None
    relationships: list[_Relationship] | None = None


def _parts_in(folder: Path) -> list[Path]:
    names = ([folder / f"{part}.json", folder / f"{part}.json.gz"] for part in _PARTS)
    return [path for both in names if (path := next(filter(Path.is_file, both), None))]


def raw_vg_file(folder: Path, file: Path | None = None) -> Path | None:
    """In a folder that has relationships.json: that file, or `file` if it is one of the set."""
    parts = _parts_in(folder)
    if not (parts and parts[-1].name.startswith("relationships")):
        return None
    return parts[-1] if file is None else file if file in parts else None


@lru_cache(maxsize=1 << 20)
def _name(text: str) -> str:
    """Names are free text, in which "ON" and "on " are one predicate."""
    return " ".join(text.lower().split()) or "unnamed"


def _box_and_name(x: _Object) -> tuple[tuple[float, ...], str]:
    return (x.x, x.y, x.x + x.w, x.y + x.h), _name(x.name or next(iter(x.names or ()), ""))


def _add_object(image: NamedGraph, x: _Object, is_new: bool = False) -> int:
    """The other files refer to objects.json by id. One of its own `is_new`, whatever its id."""
    own = x.id if x.object_id is None else x.object_id
    key = _box_and_name(x) if own is None else str(own)
    return image.add_object(object() if is_new and key in image.rows else key, *_box_and_name(x))


def _add_record(image: NamedGraph, record: _Record, place: str) -> None:
    described = {row for row, _ in image.attributes}
    listed = [(x, _add_object(image, x, is_new=True)) for x in record.objects or ()]
    for x, row in listed:  # after all the objects, whose own ids come first
        for merged in x.merged_object_ids or ():
            image.rows.setdefault(str(merged), row)
    for x, row in [*listed, *((x, _add_object(image, x)) for x in record.attributes or ())]:
        if row not in described:  # both files may list them
            image.attributes += [(row, _name(name)) for name in x.attributes or ()]
    for index, r in enumerate(record.relationships or ()):
        with skippable(f"{place}, relationship {index}"):
            ends = []
            for role, whole, key in (
                ("subject", r.subject, r.subject_id),
                ("object", r.object, r.object_id),
            ):
                if whole is None and str(key) not in image.rows:
                    raise DanglingRelation(f"its {role} {key} is not among the image's objects")
                ends.append(image.rows[str(key)] if whole is None else _add_object(image, whole))
            image.relations.append((ends[0], ends[1], _name(r.predicate)))


def read_raw_vg(path: Path, options: ReadOptions) -> PackedDataset:
    """Any of objects.json, attributes.json and relationships.json opens all three."""
    here, parts = path.absolute().parent, _parts_in(path.parent)
    photos, sizes = PhotoFolders(here, options.image_root), {}
    if (here / "image_data.json").exists():
        sizes = dict(zip(*(x.tolist() for x in read_image_data(here / "image_data.json"))))
    images: dict[str, NamedGraph] = {}
    for file in parts if path in parts else [path]:
        for index, record in enumerate(read_typed(file, list[_Record])):
            key = record.id if record.image_id is None else record.image_id
            if key is None:
                key = f"{file.name}[{index}]"
                logger.warning(f'{file}: record {index} has no "image_id", so its id is {key}.')
            if (key := str(key)) not in images:
                about = {"image_id": key, "image_path": photos.find(key)[0]}
                images[key] = NamedGraph(about | dict(zip(("width", "height"), sizes.get(key, ()))))
            _add_record(images[key], record, f"{file}, record {index} (id {key!r})")
    return pack(path, list(images.values()))
