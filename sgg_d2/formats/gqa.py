"""GQA's scene graphs (Hudson and Manning, 2019)."""

from pathlib import Path
from typing import Any

import msgspec

from ..utils.errors import DanglingRelation, skippable
from .builder import NamedGraph, PackedDataset, find_image_folder, pack
from .text.json import Side, converted


class _Relation(msgspec.Struct, gc=False):
    name: str
    object: int | str


class _Object(msgspec.Struct, gc=False):
    name: str
    x: float
    y: float
    w: float
    h: float
    attributes: list[str] | None = None
    # A list in the files, and a mapping in the example on GQA's site.
    relations: list[_Relation] | dict[str, _Relation] | None = None


class _Image(msgspec.Struct, gc=False):
    objects: dict[str, _Object]
    width: Side | None = None
    height: Side | None = None


def is_gqa(content: Any) -> bool:
    first = next(iter(content.values()), None) if isinstance(content, dict) else None
    return isinstance(first, dict) and isinstance(first.get("objects"), dict)


def read_gqa(path: Path, content: dict, image_root: Path | None) -> PackedDataset:
    here = path.absolute().parent
    folders = [here / "images", here.parent / "images", here]
    folder = image_root or find_image_folder(folders, (f"{key}.jpg" for key in content))
    images = []
    for key, record in content.items():
        place = f"{path}, image {key!r}"
        with skippable(place):
            stored = converted(record, _Image)
            about = {"image_id": key, "image_path": str(folder / f"{key}.jpg")}
            images.append(NamedGraph({**about, "width": stored.width, "height": stored.height}))
        if images and images[-1].about["image_id"] == key:
            _add_objects(images[-1], stored.objects, place)
    return pack(path, images)


def _add_objects(image: NamedGraph, objects: dict[str, _Object], place: str) -> None:
    for key, x in objects.items():
        row = image.add_object(key, (x.x, x.y, x.x + x.w, x.y + x.h), x.name)
        image.attributes += [(row, name) for name in x.attributes or ()]
    for key, x in objects.items():
        for r in x.relations.values() if isinstance(x.relations, dict) else x.relations or ():
            if (other := image.rows.get(str(r.object))) is not None:
                image.relations.append((image.rows[key], other, r.name))
                continue
            with skippable(f"{place}, object {key!r}"):
                raise DanglingRelation(
                    f"its relation {r.name!r} points to {r.object!r}, which is not there"
                )
