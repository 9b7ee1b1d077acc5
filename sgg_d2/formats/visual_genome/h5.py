"""VG150 (Xu et al., 2017), and any dataset in the layout of its VG-SGG.h5."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ...dataset import SceneGraphDataset
from ...graph import SceneGraph
from ...utils.arrays import check_finite, check_range
from ...utils.errors import DanglingRelation, InputError, check_choice, located
from ...utils.images import image_size
from ...vocabulary import Vocabulary
from ..label_map import read_label_map
from ..options import ReadOptions
from .images import PhotoFolders, read_image_data

_SPLITS = ("train", "val", "test", "0", "1", "2")
_VALIDATION_IMAGES = 5000
# Photos that could not be decoded. image_data.json lists them, and VG150 has no row for them.
_CORRUPT = ("1592", "1722", "4616", "4617")
_RANGES = [f"img_to_{end}_{what}" for what in ("box", "rel") for end in ("first", "last")]
_MOST_VALUES = 1 << 30


class VgH5Dataset(SceneGraphDataset):
    """The file's arrays are held whole, so that forked workers share them."""

    has_splits = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = self._file = path
        with located(path):
            self._arrays = arrays = _read_arrays(path)
            self._rows = _rows_of(options.split, arrays)
        self.vocabulary = _read_names(path, options.names, "attributes" in arrays)
        here = path.absolute().parent
        listing = here / "image_data.json"
        self._ids, self._sizes = read_image_data(listing)
        count = len(arrays["split"])
        if len(self._ids) != count:
            sound = ~np.isin(self._ids, _CORRUPT)
            if sound.sum() != count:
                raise InputError(f"{listing} has {len(sound)} images, and {path} has {count}")
            self._ids, self._sizes = self._ids[sound], self._sizes[sound]
        self._photos = PhotoFolders(here, options.image_root)

    def __len__(self) -> int:
        return len(self._rows)

    def _read_id(self, index: int) -> str:
        return str(self._ids[self._rows[index]])

    def place(self, index: int) -> str:
        return f"{self._file}, row {self._rows[index]} (id {self._read_id(index)!r})"

    def _read(self, index: int) -> SceneGraph:
        arrays, row, image_id = self._arrays, self._rows[index], self._read_id(index)
        path, exists = self._photos.find(image_id)
        # Boxes are shares of the longer side, and a few of image_data.json's sizes are wrong.
        width, height = (exists and image_size(path)) or self._sizes[row].tolist()
        with located(self.place(index)):
            boxes, rels = self._range(row, "box", "labels"), self._range(row, "rel", "predicates")
            ends = arrays["relationships"][rels].astype(np.int64) - boxes.start
            what = "relationships, counted from the image's first box"
            check_range(what, ends, boxes.stop - boxes.start, DanglingRelation)
            listed = (
                arrays["attributes"][boxes] if "attributes" in arrays else np.zeros((0, 0), int)
            )
            owners, slots = listed.nonzero()
            return SceneGraph.from_relations(
                np.column_stack([ends, arrays["predicates"][rels].astype(np.int64) - 1]),
                boxes=_corners(arrays["boxes"][boxes]) / arrays["scale"] * max(width, height),
                labels=arrays["labels"][boxes].astype(np.int64) - 1,
                attributes=np.column_stack([owners, listed[owners, slots].astype(np.int64) - 1]),
                vocabulary=self.vocabulary,
                image_id=image_id,
                image_path=path,
                width=width,
                height=height,
            )

    def _range(self, row: int, what: str, of: str) -> slice:
        first, last = (int(self._arrays[f"img_to_{end}_{what}"][row]) for end in ("first", "last"))
        if first < 0:
            return slice(0, 0)
        if not first - 1 <= last < len(self._arrays[of]):
            raise InputError(f"its {of} are {first} to {last}, of {len(self._arrays[of])}")
        return slice(first, last + 1)


def _corners(centred: np.ndarray) -> np.ndarray:
    """From centres and sides. Whole numbers stay whole, as in every published loader."""
    values = centred.astype(np.float64)
    starts = values[:, :2] - values[:, 2:] / 2
    starts = starts if centred.dtype.kind == "f" else np.trunc(starts)
    return np.concatenate([starts, starts + values[:, 2:]], axis=1)


def _read_arrays(path: Path) -> dict[str, Any]:
    import h5py  # slow to import, and few files need it

    def read(name: str, rows: int | None = None, columns: int | None = 1) -> np.ndarray:
        # A link or external storage would make this read some other file.
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise InputError(f"it has no array {name}, so it is not in VG150's layout")
        array = file[name]
        plain = isinstance(array, h5py.Dataset) and not (array.external or array.is_virtual)
        if not plain or array.dtype.kind not in "iuf" or array.ndim not in (1, 2):
            raise InputError(f"{name} is not a plain array of numbers")
        if array.size > _MOST_VALUES:
            raise InputError(f"{name} has {array.size:,} values; the limit is {_MOST_VALUES:,}")
        width = array.shape[1] if array.ndim == 2 else 1
        if rows not in (None, len(array)) or (len(array) and columns not in (None, width)):
            raise InputError(f"{name} has the shape {array.shape}, which does not fit the others")
        values = array[()].reshape(len(array), columns or width)
        if values.dtype.kind == "f" and columns == 4:
            check_finite(name, values)
        elif values.dtype.kind == "f":
            if not (np.abs(values) < 2**31).all() or (values % 1).any():
                raise InputError(f"{name} must hold whole numbers")
            values = values.astype(np.int32)
        return values[:, 0] if columns == 1 else values

    try:
        with h5py.File(os.fspath(path), "r", locking=False) as file:
            scale = 512 if "boxes_512" in file and "boxes_1024" not in file else 1024
            arrays: dict[str, Any] = {"scale": scale, "split": read("split")}
            arrays.update({name: read(name, len(arrays["split"])) for name in _RANGES})
            arrays.update(labels=read("labels"), predicates=read("predicates"))
            arrays["boxes"] = read(f"boxes_{scale}", len(arrays["labels"]), 4)
            arrays["relationships"] = read("relationships", len(arrays["predicates"]), 2)
            if getattr(file.get("attributes", getlink=True) and file["attributes"], "size", 0):
                arrays["attributes"] = read("attributes", len(arrays["labels"]), None)
            return arrays
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"cannot read it as HDF5: {error}") from None


def _rows_of(split: str | None, arrays: dict[str, Any]) -> np.ndarray:
    """The named splits are those of Zellers et al., 2018: images with a relation."""
    flags = arrays["split"]
    if split is None:
        return np.arange(len(flags))
    check_choice("the split", split, _SPLITS)
    if split.isdigit():
        return np.flatnonzero(flags == int(split))
    related = (arrays["img_to_first_box"] >= 0) & (arrays["img_to_first_rel"] >= 0)
    rows = {name: np.flatnonzero(related & (flags == i)) for i, name in enumerate(_SPLITS[:3])}
    if not (flags == 1).any():
        held_out = min(_VALIDATION_IMAGES, len(rows["train"]) // 10)
        rows["val"], rows["train"] = np.split(rows["train"], [held_out])
    return rows[split]


def _read_names(path: Path, given: Path | None, attributes: bool) -> Vocabulary:
    own = path.with_name(f"{path.stem.replace('SGG', 'SGG-dicts')}.json")
    files = (
        [given]
        if given
        else [*filter(Path.exists, [own]), *sorted(path.parent.glob("*dicts*.json"))]
    )
    if not files:
        raise InputError(f"{path}: its dictionaries, such as VG-SGG-dicts.json, are not beside it")
    for names in map(read_label_map, files):
        if names.attributes or not attributes:
            return names if attributes else Vocabulary(names.objects, names.predicates)
    raise InputError(f'{path} has attributes, and {files[0]} has no "attribute_to_idx"')
