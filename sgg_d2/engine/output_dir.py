"""A run's output folder: the names that a run owns, its lock, and its log.

A run never deletes or replaces an earlier run's files: they go to `earlier/N`. Until a run has
passed all its checks, every change to the folder can be undone.
"""

import filecmp
import logging
import os
import re
import shutil
import sys
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.utils import comm

from ..catalog import load_dataset
from ..config.loading import get_value
from ..distributed import launched_processes, synchronize
from ..saved.bundle import DETECTOR
from ..saved.checkpoint_file import last_checkpoint_in
from ..saved.run_files import (
    BEST,
    CHECKPOINT_NAME,
    CONFIG,
    PATH_KEYS,
    PREPARED,
    RESULTS,
    SECOND_CONFIG,
    SUMMARIES,
    TAG,
)
from ..utils.errors import InputError, printable_lines
from ..utils.files import separate_split
from ..utils.outputs import (
    exclusive_lock,
    name_file_if_disk_full,
    new_archive,
    remove_stale_temporaries,
    temporaries_in,
)

logger = logging.getLogger(__name__)

_NAMES = {CONFIG, SECOND_CONFIG, TAG, BEST, RESULTS, *SUMMARIES, "metrics.json", ".run-files"}
_LOG_NAME = re.compile(r"log\.txt(\.rank\d+)?|events\.out\.tfevents\..*")
_LOGGERS = ("detectron2", "fvcore", "sgg_d2")


def results_folder(cfg: CfgNode, dataset_name: str, mode: str) -> Path:
    """Return OUTPUT_DIR/inference/NAME/`mode`, the folder for the results on one test set.

    NAME is the dataset's registered name. For a dataset given as a path it is the file's stem, with
    its position in DATASETS.TEST if another test set has the same stem.
    """

    def short_name(name: str) -> str:
        stem = name if name in DatasetCatalog else Path(name).name.split(".")[0]
        return re.sub(r"[^\w.-]+", "_", stem).strip("._") or "dataset"

    name = short_name(dataset_name)
    tests = [*cfg.DATASETS.TEST, dataset_name]
    if name in (short_name(other) for other in tests if other != dataset_name):
        name += f"_{tests.index(dataset_name)}"
    return Path(cfg.OUTPUT_DIR, RESULTS, name, mode)


class OutputDir:
    """The folder of one run. Every process of the run has one, and the main one changes the files.

    Use it as a context. If that ends with an error before `commit`, the folder is as it was.

    Args:
        trains: Whether the run trains. A test takes no lock, so it can run beside the training.
    """

    def __init__(self, cfg: CfgNode, trains: bool) -> None:
        self.path = Path(cfg.OUTPUT_DIR)
        self._cfg = cfg
        self._trains = trains
        self._names = set(_NAMES)
        if cfg.PREPARE.ENABLED:
            self._names.add(PREPARED)
            if (self.path / PREPARED).exists():  # an earlier release trained a detector beside it
                self._names.add(DETECTOR)
        self._stack = ExitStack()
        self._undo = ExitStack()
        self._log = MemoryHandler(capacity=1)  # it holds all records until it has a target

    def __enter__(self) -> "OutputDir":
        with ExitStack() as stack:
            stack.enter_context(name_file_if_disk_full(self.path))
            if comm.is_main_process():
                stack.callback(_remove_empty, [x for x in _upwards(self.path) if not x.exists()])
                if self._trains:
                    conflict = f"{self.path}: another run is training in this folder"
                    stack.enter_context(exclusive_lock(self.path / ".lock", conflict))
                    self._undo.callback(self._remove_files_other_than, set(self.owned_files()))
            self._archive = new_archive(self.path)
            stack.push(self._undo)
            launched_processes().check_shared(self.path)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.__exit__(*error)  # type: ignore[arg-type]

    def _owns(self, name: str) -> bool:
        return bool(
            name in self._names or CHECKPOINT_NAME.fullmatch(name) or _LOG_NAME.fullmatch(name)
        )

    def owned_files(self) -> list[Path]:
        """Return the existing files and folders that have one of a run's names."""
        return sorted(path for path in self.path.glob("*") if self._owns(path.name))

    def _remove_files_other_than(self, kept: Collection[Path]) -> None:
        for path in set(self.owned_files()).difference(kept):
            _remove(path)

    def check_not_inputs(self, paths: Collection[Path]) -> None:
        """Raise an InputError if the run reads any of these files, or a file in these folders."""
        for file in _input_files(self._cfg) if paths else ():
            if any(file.resolve().is_relative_to(path.resolve()) for path in paths):
                raise InputError(f"{file} is part of the input; copy it, or choose another --out")

    def move_to_earlier(self, paths: Collection[Path]) -> None:
        """Move files and folders to `earlier/N`."""
        synchronize()  # every process has looked at the folder
        if comm.is_main_process() and paths:
            self._archive.mkdir(parents=True, exist_ok=True)
            self._undo.callback(_remove_empty, _upwards(self._archive)[:2])
            for path in paths:
                path.rename(self._archive / path.name)
                self._undo.callback(_move_back, self._archive / path.name, path)
        synchronize()

    def commit(self) -> None:
        """Make the changes so far final, and start writing the log."""
        if self._log.target is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        name = "log.txt" if comm.is_main_process() else f"log.txt.rank{comm.get_rank()}"
        file = _LogFile(self.path / name, encoding="utf-8", errors="backslashreplace")
        file.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
        self._stack.callback(file.close)
        self._log.setTarget(file)
        self._undo.pop_all()
        if comm.is_main_process():
            remove_stale_temporaries(x for _, x in temporaries_in(self.path) if self._owns(x.name))
            if self._archive.exists():
                logger.info(f"Files of an earlier run have moved to {self._archive}.")

    def back_up(self, paths: Iterable[Path]) -> None:
        """Keep in `earlier/N` the present version of any of these files that the run replaces."""
        for path in filter(Path.is_file, paths) if comm.is_main_process() else ():
            backup = self._archive / path.relative_to(self.path)
            self._stack.callback(_remove_if_unchanged, backup, path, self.path)
            backup.parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(path, backup)  # so that the file stays until a whole new one replaces it

    @contextmanager
    def logging(self, terminal: bool) -> Iterator[None]:
        """Log Detectron2's, fvcore's and this package's messages to log.txt.

        Detectron2's own set-up is not used, because it writes files before the run is checked.

        Args:
            terminal: Also print the main process's messages, from the level INFO up. Otherwise
                only this package's warnings are printed, each once.
        """
        handlers: list[logging.Handler] = [self._log]
        if comm.is_main_process():
            console = _LenientHandler(sys.stdout if terminal else sys.stderr)
            console.setFormatter(_TerminalFormat())
            console.setLevel(logging.INFO if terminal else logging.WARNING)
            if not terminal:
                console.addFilter(_OwnMessagesOnce())
            # Hide the tracebacks that Detectron2 logs, because the command reports the error.
            console.addFilter(lambda record: not record.exc_info)
            handlers.append(console)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.setLevel(logging.DEBUG)
            logger.handlers += handlers
        # TensorBoard's writer thread passes its errors on to the run, so it need not print them.
        previous = threading.excepthook
        threading.excepthook = lambda x: None if isinstance(x.exc_value, OSError) else previous(x)
        try:
            yield
        finally:
            threading.excepthook = previous
            for logger in map(logging.getLogger, _LOGGERS):
                logger.handlers = [x for x in logger.handlers if x not in handlers]


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, or copy it where the file system has no links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _input_files(cfg: CfgNode) -> Iterator[Path]:
    """Yield the files that a config names, and those that its datasets' files refer to."""
    for key in (*PATH_KEYS, "PREDICT.DETECTOR"):
        value = get_value(cfg, key, ())
        for name in filter(None, [value] if isinstance(value, str) else value):
            path = separate_split(Path(name).expanduser())[0]
            # As weights, a run's folder stands for its last checkpoint.
            yield (last_checkpoint_in(path) if path.is_dir() else None) or path
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        with suppress(InputError):  # a run reports a missing set if it needs it
            dataset = load_dataset(name)
            yield from dataset.source_files()
            yield from (Path(graph.image_path) for graph in dataset[:1] if graph.image_path)


def _upwards(folder: Path) -> list[Path]:
    return [folder, *folder.parents]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _move_back(archived: Path, path: Path) -> None:
    _remove(path)  # what the refused run has written under this name
    archived.rename(path)


def _remove_if_unchanged(backup: Path, path: Path, root: Path) -> None:
    with suppress(FileNotFoundError):
        if backup.samefile(path) or filecmp.cmp(backup, path, shallow=False):
            backup.unlink()
    _remove_empty(backup.parents[: len(backup.relative_to(root).parts) - 1])


def _remove_empty(folders: Iterable[Path]) -> None:
    """Remove `folders` in order, and stop at the first that is not empty."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


class _LenientHandler(logging.StreamHandler):
    """Drops lines that cannot be written. The next result that fails to save reports the cause."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


class _LogFile(_LenientHandler, logging.FileHandler):
    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _OwnMessagesOnce(logging.Filter):
    def __init__(self) -> None:
        super().__init__("sgg_d2")
        self._counts: Counter[str] = Counter()

    def filter(self, record: logging.LogRecord) -> bool:
        self._counts[record.getMessage()] += 1
        return bool(super().filter(record)) and self._counts[record.getMessage()] == 1


class _TerminalFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
        time = self.formatTime(record, "%m/%d %H:%M:%S")
        return f"[{time}] {level}{printable_lines(record.message)}"
