"""Where a run's files go in OUTPUT_DIR, and how those of earlier runs are kept."""

import fcntl
import filecmp
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..utils.errors import InputError

logger = logging.getLogger(__name__)

CONFIG = "config.yaml"
RESULTS = "inference"


def results_folder(cfg: CfgNode, dataset_name: str, mode: str) -> Path:
    """Named by a registered name; for a path by its stem, or all of it if two stems are equal."""

    def short(name: str) -> str:
        return name if name in DatasetCatalog else Path(name).name.split(".")[0]

    others = [short(name) for name in cfg.DATASETS.TEST if name != dataset_name]
    name = dataset_name if short(dataset_name) in others else short(dataset_name)
    name = re.sub(r"[^\w.-]+", "_", name).strip("._") or "dataset"
    return Path(cfg.OUTPUT_DIR, RESULTS, name, mode)


@contextmanager
def training_alone(folder: Path) -> Iterator[None]:
    """The lock is one that a loader's workers do not inherit, so it ends with a killed run."""
    with open(folder / ".lock", "a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"{folder}: another run is training in this folder") from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def _new_keep(folder: Path) -> Path:
    return next(x for n in count(1) if not (x := folder / "earlier" / str(n)).exists())


def move_aside(
    folder: Path, paths: Collection[Path], overwrite: bool = False, staying: Path | None = None
) -> Path | None:
    """Move files and folders of `folder` to its earlier/N, which is returned; or delete them.

    The one that is `staying` is then in both places.
    """
    if not paths:
        return None
    (keep := _new_keep(folder)).mkdir(parents=True)
    for path in paths:
        (_link_or_copy if path == staying else os.rename)(path, keep / path.name)
    if overwrite:
        shutil.rmtree(keep)
        _remove_empty(keep.parent)
    return None if overwrite else keep


@contextmanager
def backup_replaced(folder: Path, files: Collection[Path]) -> Iterator[None]:
    """Those `files` that are replaced inside by other content stay in the folder's earlier/N.

    They are linked there first, so each is in its own place until a whole new one takes that.
    """
    _drop_unused_keep(folder)
    keep = _new_keep(folder)
    copies = {file: keep / file.relative_to(folder) for file in files}
    try:
        for file, copy in copies.items():
            copy.parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(file, copy)
        stamps = {file: file.stat().st_ino for file in files}
    except BaseException:
        shutil.rmtree(keep, ignore_errors=True)
        raise
    try:
        yield
    finally:
        # Predictions and their metrics stay together.
        changed = {x.parent for x in files if not _is_same(x, stamps[x], copies[x])}
        for file, copy in copies.items():
            if file.parent not in changed:
                copy.unlink()
                _remove_empty(*copy.parents[: len(copy.relative_to(folder).parts) - 1])
        if changed:
            logger.info(f"The files that this run has replaced are in {keep}.")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _drop_unused_keep(folder: Path) -> None:
    """A killed run leaves links to files that it never replaced. They would pile up."""
    keep = (new := _new_keep(folder)).with_name(str(int(new.name) - 1))
    copies = {x: folder / x.relative_to(keep) for x in keep.rglob("*") if x.is_file()}
    if copies and all(file.exists() and file.samefile(copy) for copy, file in copies.items()):
        shutil.rmtree(keep)


def _is_same(file: Path, inode: int, copy: Path) -> bool:
    if not file.exists():
        return False
    return file.stat().st_ino == inode or filecmp.cmp(file, copy, shallow=False)


def _remove_empty(*folders: Path) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
