"""The datasets that have a name, under $DETECTRON2_DATASETS."""

import logging
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..utils.errors import InputError
from ..utils.files import separate_split

logger = logging.getLogger(__name__)


class _Entry(NamedTuple):
    files: tuple[str, ...]  # the first that exists is taken
    split: str = ""
    images: int | None = None  # in the standard split


_VG150 = ("vg/VG-SGG-with-attri.h5", "vg/VG-SGG.h5")
_OI_2018 = ("openimages-vrd/challenge-2018-train-vrd.csv",)
_LONG = {"train": "train", "val": "validation", "test": "test"}
BUILTIN_DATASETS = {
    **{f"vcoco_{x}": _Entry((f"vcoco-photos/{x}.json",)) for x in _LONG},
    **{f"vrd_{x}": _Entry((f"vrd-annotations/annotations_{x}.json",)) for x in ("train", "test")},
    **{f"vg150_{x}": _Entry(_VG150, x, n) for x, n in zip(_LONG, (57_723, 5_000, 26_446))},
    "openimages_vrd_2018_train": _Entry(_OI_2018, "train", 53_953),
    "openimages_vrd_2018_val": _Entry(_OI_2018, "val", 3_234),
    **{
        f"openimages_vrd_2019_{x}": _Entry((f"openimages-vrd/challenge-2019-{_LONG[x]}-vrd.csv",))
        for x in ("train", "val")
    },
    **{
        f"openimages_v6_{x}": _Entry((f"openimages-v6/oidv6-{long}-annotations-vrd.csv",))
        for x, long in _LONG.items()
    },
}


def datasets_root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def exists(path: Path) -> bool:
    """Whether the file of a path, which may have a #split, is there."""
    return separate_split(path)[0].exists()


def find_file(name: str) -> Path:
    """A path as written if it exists, and else the same under $DETECTRON2_DATASETS if that does."""
    path = Path(name).expanduser()
    return path if exists(path) or not exists(datasets_root() / path) else datasets_root() / path


def builtin_path(name: str) -> Path:
    entry = BUILTIN_DATASETS[name]
    for path in (datasets_root() / file for file in entry.files):
        # A gzipped copy will do, and so will a part of a large file, under a longer name.
        others = sorted(path.parent.glob(f"{path.stem}.*{path.suffix[1:]}*"))
        if found := next((x for x in (path, *others) if x.exists()), None):
            return Path(f"{found}#{entry.split}") if entry.split else found
    raise InputError(
        f"{path}: the file of the dataset {name} is missing; set DETECTRON2_DATASETS to the "
        f"folder that holds {path.parent.name}/ (see docs/datasets.md)"
    )


@cache  # a run asks for its datasets many times
def warn_of_other_size(name: str, images: int) -> None:
    if (standard := BUILTIN_DATASETS[name].images) not in (None, images):
        logger.warning(
            f"{name} has {images:,} images, and the standard split has {standard:,}: its scores "
            "cannot be compared with published ones."
        )
