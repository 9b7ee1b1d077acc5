"""A run's log. Detectron2's own set-up replaces files in place, and is loud on a full disk."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detectron2.utils import comm

_LOGGERS = ("detectron2", "fvcore", "sgg_d2")


class _Lenient(logging.StreamHandler):
    """A lost line stops nothing: the next result that cannot be written reports the cause."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


class _LogFile(_Lenient, logging.FileHandler):
    pass


class _TerminalFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
        return f"[{self.formatTime(record, '%m/%d %H:%M:%S')}] {level}{record.message}"


@contextmanager
def logging_to(folder: Path, terminal: bool) -> Iterator[None]:
    """Everything is added to log.txt. The main process shows all but DEBUG on the `terminal`."""
    folder.mkdir(parents=True, exist_ok=True)
    name = "log.txt" if comm.is_main_process() else f"log.txt.rank{comm.get_rank()}"
    file = _LogFile(folder / name, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
    handlers: list[logging.Handler] = [file]
    if terminal and comm.is_main_process():
        handlers.append(_Lenient(sys.stdout))
        handlers[-1].setFormatter(_TerminalFormat())
        handlers[-1].setLevel(logging.INFO)
        # Detectron2 logs each error with its traceback, and the command reports it once more.
        handlers[-1].addFilter(lambda record: not record.exc_info)
    for logger in map(logging.getLogger, _LOGGERS):
        logger.setLevel(logging.DEBUG)
        logger.handlers += handlers
    # TensorBoard writes in a thread, which prints its error and then hands it to the run.
    usual = threading.excepthook
    threading.excepthook = lambda x: None if isinstance(x.exc_value, OSError) else usual(x)
    try:
        yield
    finally:
        threading.excepthook = usual
        for logger in map(logging.getLogger, _LOGGERS):
            logger.handlers = [x for x in logger.handlers if x not in handlers]
        with suppress(OSError):
            file.close()
