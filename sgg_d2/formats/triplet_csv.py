"""A spreadsheet's CSV with one triplet and its two boxes in each row. See docs/formats.md."""

import re
from collections.abc import Iterator
from pathlib import Path

from ..utils.arrays import pixel_count
from ..utils.errors import (
    DanglingRelation,
    InBothSplits,
    InputError,
    brief,
    check_choice,
    located,
    skippable,
)
from .builder import NamedGraph, PackedDataset, find_image_folder, names_of, pack
from .options import ReadOptions
from .text.csv import check_encoding, number, read_rows

_ROLES = ("subject", "object")
_CORNERS = ("x1", "y1", "x2", "y2")
_SIDES = ("x1", "y1", "w", "h")
# Other spellings of a heading, once it is in lower case and has only letters and digits.
_OF_ROW = {
    "image": ("file", "filename", "imagefile", "imagename", "imagepath", "path"),
    "imageid": (),
    "predicate": ("relation", "relationship"),
    "width": ("imagewidth",),
    "height": ("imageheight",),
    "split": (),
}
_OF_BOX = {
    "": ("class", "label", "name"),
    "x1": ("xmin", "left", "x"),
    "y1": ("ymin", "top", "y"),
    "x2": ("xmax", "right"),
    "y2": ("ymax", "bottom"),
    "w": ("width",),
    "h": ("height",),
    "attributes": (),
}
_HEADINGS = {
    **{other: name for name, others in _OF_ROW.items() for other in (name, *others)},
    **{
        prefix + other: role + name
        for role in _ROLES
        for prefix in (role, {"subject": "subj", "object": "obj"}[role])
        for name, others in _OF_BOX.items()
        for other in (name, *others)
    },
}
_NUMBERS = ("width", "height", *(role + x for role in _ROLES for x in (*_CORNERS, "w", "h")))
Row = dict[str, str]


def _columns(header: list[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, cell in enumerate(header):
        name = _HEADINGS.get(re.sub("[^a-z0-9]", "", cell.lower()))
        if name and columns.setdefault(name, index) != index:
            raise InputError(f"the columns {header[columns[name]]!r} and {cell!r} mean the same")
    return columns


def _check_header(columns: dict[str, int]) -> None:
    needed = ["predicate"] + ([] if "imageid" in columns else ["image"])
    for role in _ROLES:
        needed += [
            f"{role}_{x}" for x in ("", *(_SIDES if _has_sides(columns, role) else _CORNERS))
        ]
    if missing := [name.rstrip("_") for name in needed if name.replace("_", "") not in columns]:
        raise InputError(f"the header has no column {missing[0]}; docs/formats.md lists them")


def _has_sides(row: dict, role: str) -> bool:
    return f"{role}x2" not in row and f"{role}w" in row


def _rows(path: Path) -> Iterator[tuple[str, Row]]:
    header, columns, first = None, {}, None
    for line, cells in read_rows(path, checked=False):
        place = f"{path}, line {line}"
        if header is None:  # a title or Excel's sep= line may come first
            with located(place):
                first, columns = first or place, _columns(cells)
                if len(columns) >= 3:
                    _check_header(columns)
                    header = cells
        elif cells != header:  # files that were joined repeat it
            with skippable(place):
                is_note = len(cells) == 1 and not re.search(r"\.\w+$", cells[0])
                if is_note or any(cells[len(header) :]):
                    raise InputError(f"{len(cells)} cells under {len(header)} headings")
                padded = cells + [""] * (len(header) - len(cells))
                row = {name: padded[index] for name, index in columns.items()}
                check_encoding(row.values())
                yield place, row
    if header is None:
        expected = "image, subject, predicate, object and their boxes, or Open Images' columns"
        raise InputError(f"{first or path}: unknown format; the header must name {expected}")


def _add_object(image: NamedGraph, row: Row, role: str) -> int | None:
    """An object is a distinct name and box. None if the row leaves it out."""
    names = _SIDES if _has_sides(row, role) else _CORNERS
    if not row[role]:
        if any(row[role + name] for name in names):
            raise InputError(f"the {role} has a box and no name")
        return None
    x, y, a, b = (number(f"{role}_{name}", row[role + name]) for name in names)
    box = (x, y, x + a, y + b) if names is _SIDES else (x, y, a, b)
    index = image.add_object((row[role], box), box, row[role])
    for name in map(str.strip, re.split("[|;,]", row.get(f"{role}attributes", ""))):
        if name and (index, name) not in image.attributes:
            image.attributes.append((index, name))
    return index


def _add_row(image: NamedGraph, row: Row) -> None:
    for side in ("width", "height"):
        if row.get(side):
            pixels = pixel_count(side, number(side, row[side]))
            if image.about.setdefault(side, pixels) != pixels:
                raise InputError(f"{side} is {pixels}, and was {image.about[side]} for this image")
    subject, other = (_add_object(image, row, role) for role in _ROLES)
    if row["predicate"] and subject is not None and other is not None:
        image.relations.append((subject, other, row["predicate"]))
    elif row["predicate"]:
        raise DanglingRelation(
            f"the predicate {brief(row['predicate'])} needs a subject and an object"
        )
    elif subject is not None and other is not None:
        raise InputError("the predicate is empty; a box without a relation has a row of its own")


def _check_marks(rows: list[tuple[str, Row]]) -> None:
    """1,250 is 1.25 to a German spreadsheet and 1250 to an English one. Other cells must tell."""
    cells = [(place, row[name]) for place, row in rows for name in _NUMBERS if name in row]
    commas = [(place, text) for place, text in cells if "," in text]
    doubtful = [cell for cell in commas if re.fullmatch(r"[1-9]\d{0,2},\d{3}(\.\d*)?", cell[1])]
    if len(doubtful) < len(commas):  # the comma is the decimal mark
        doubtful = [cell for cell in cells if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell[1])]
    if doubtful:
        place, text = doubtful[0]
        raise InputError(f"{place}: {text!r} is ambiguous; save numbers without thousands marks")


def read_triplet_csv(path: Path, options: ReadOptions) -> PackedDataset:
    rows, here = list(_rows(path)), path.absolute().parent
    _check_marks(rows)
    files = [row.get("image", "").replace("\\", "/") for _, row in rows]
    folders = [here, here / "images", here / path.name.split(".")[0]]
    folder = options.image_root or find_image_folder(folders, filter(None, files))
    images: dict[str, NamedGraph] = {}
    splits: dict[str, str] = {}
    for (place, row), file in zip(rows, files):
        with skippable(place):
            if not (key := row.get("imageid") or file):
                raise InputError("the image is empty")
            about = {"image_id": key, "image_path": str(folder / file) if file else None}
            image, split = images.setdefault(key, NamedGraph(about)), row.get("split", "").lower()
            if splits.setdefault(key, split) != split:
                raise InBothSplits(
                    f"image {key!r} is in the split {splits[key]!r} in an earlier row"
                )
            if image.about["image_path"] != about["image_path"]:
                raise InputError(f"image {key!r} has another file in an earlier row")
            _add_row(image, row)

    everything = list(images.values())
    in_shares = (
        max((x for image in everything for box in image.boxes for x in box), default=2) <= 1.5
    )
    for image in everything:
        image.about["normalized"] = in_shares
    chosen = everything
    if options.split and any(splits.values()):
        with located(path):
            check_choice("the split", options.split.lower(), dict.fromkeys(splits.values()))
        chosen = [image for key, image in images.items() if splits[key] == options.split.lower()]
    dataset = pack(path, chosen, names_of(everything))
    dataset.has_splits = any(splits.values())
    return dataset
