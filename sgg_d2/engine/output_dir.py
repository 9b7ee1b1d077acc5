"""Where a run's files go in OUTPUT_DIR, and how those of earlier runs are kept."""

import fcntl
import filecmp
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from ..saved.run_files import RESULTS
from ..utils.errors import InputError

logger = logging.getLogger(__name__)


def results_folder(cfg: CfgNode, dataset_name: str, mode: str) -> Path:
    """Return OUTPUT_DIR/inference/NAME/`mode`, the folder for the results on one test set.

    NAME is the dataset's registered name. For a dataset given as a path it is the file's stem, or
    the whole path if another test set has the same stem.
    """

    def short_name(name: str) -> str:
        return name if name in DatasetCatalog else Path(name).name.split(".")[0]

    others = [short_name(name) for name in cfg.DATASETS.TEST if name != dataset_name]
    name = dataset_name if short_name(dataset_name) in others else short_name(dataset_name)
    name = re.sub(r"[^\w.-]+", "_", name).strip("._") or "dataset"
    return Path(cfg.OUTPUT_DIR, RESULTS, name, mode)


@contextmanager
def lock_output_dir(folder: Path) -> Iterator[None]:
    """Lock `folder` for training. Raise InputError if another run holds the lock."""
    with open(folder / ".lock", "a") as lock:
        try:
            # Data loader workers do not inherit this kind of lock, so killing a run releases it.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"{folder}: another run is training in this folder") from None
        except OSError:
            pass  # some network file systems have no locks
        yield


def archive_files(
    folder: Path, paths: Collection[Path], keep_in_place: Path | None = None
) -> Path | None:
    """Move files and folders into a new archive, `folder`/earlier/N.

    Args:
        folder: the folder that holds `paths`.
        paths: what to archive.
        keep_in_place: one of `paths` that also remains where it is.

    Returns:
        The archive, or None if nothing was archived.
    """
    if not paths:
        return None
    archive = _archive_path(folder, _count_archives(folder) + 1)
    for path in paths:
        target = archive / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        transfer = _link_or_copy if path == keep_in_place else os.rename
        transfer(path, target)
        _remove_empty(*_folders_between(path, folder))
    return archive


def delete_files(folder: Path, paths: Collection[Path]) -> None:
    """Delete files under `folder`, and the subfolders that this leaves empty."""
    for path in paths:
        path.unlink()
        _remove_empty(*_folders_between(path, folder))


def _folders_between(path: Path, folder: Path) -> Sequence[Path]:
    """Return the folders above `path` and below `folder`, innermost first."""
    return path.parents[: len(path.relative_to(folder).parts) - 1]


@contextmanager
def backup_replaced(folder: Path, files: Collection[Path]) -> Iterator[None]:
    """Keep, in `folder`/earlier/N, the old version of any of `files` that the context changes.

    The files are first linked into the archive. So each stays in place until a complete new
    version replaces it. On exit, the backups that turned out to be unnecessary are removed.
    """
    _remove_redundant_archive(folder)
    archive = _archive_path(folder, _count_archives(folder) + 1)
    backups = {file: archive / file.relative_to(folder) for file in files}
    try:
        for file, backup in backups.items():
            backup.parent.mkdir(parents=True, exist_ok=True)
            _link_or_copy(file, backup)
        inodes = {file: file.stat().st_ino for file in files}
    except BaseException:
        shutil.rmtree(archive, ignore_errors=True)
        raise
    try:
        yield
    finally:
        # Backups are kept by folder, so that predictions and their metrics stay together.
        changed_folders = {x.parent for x in files if not _is_unchanged(x, inodes[x], backups[x])}
        delete_files(folder, [backups[x] for x in files if x.parent not in changed_folders])
        if changed_folders:
            logger.info(f"The old versions of the files that this run replaced are in {archive}.")


def _archive_path(folder: Path, number: int) -> Path:
    return folder / "earlier" / str(number)


def _count_archives(folder: Path) -> int:
    """Return how many archives are numbered 1, 2, ... without a gap."""
    return next(n for n in count() if not _archive_path(folder, n + 1).exists())


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _remove_redundant_archive(folder: Path) -> None:
    """Remove the last archive if it only links to files that are still in place.

    A killed run leaves such an archive behind, and they would pile up.
    """
    archive = _archive_path(folder, _count_archives(folder))
    originals = {x: folder / x.relative_to(archive) for x in archive.rglob("*") if x.is_file()}
    if originals and all(x.exists() and x.samefile(backup) for backup, x in originals.items()):
        shutil.rmtree(archive)


def _is_unchanged(file: Path, inode: int, backup: Path) -> bool:
    if not file.exists():
        return False
    return file.stat().st_ino == inode or filecmp.cmp(file, backup, shallow=False)


def _remove_empty(*folders: Path) -> None:
    """Remove `folders` in order, and stop at the first that is not empty."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
