"""Logging a run to a file and to the terminal.

Detectron2's set-up is not used, because it overwrites files in place and is noisy on a full disk.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detectron2.utils import comm

from ..utils.errors import printable_lines

_LOGGERS = ("detectron2", "fvcore", "sgg_d2")


class _LenientHandler(logging.StreamHandler):
    """Drops lines that cannot be written. The next result that fails to save reports the cause."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)


class _LogFile(_LenientHandler, logging.FileHandler):
    pass


class _TerminalFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
        time = self.formatTime(record, "%m/%d %H:%M:%S")
        return f"[{time}] {level}{printable_lines(record.message)}"


@contextmanager
def logging_to(folder: Path, terminal: bool) -> Iterator[None]:
    """Log Detectron2's, fvcore's and this package's messages while the context is open.

    Args:
        folder: all messages are appended to its log.txt, or to log.txt.rankN in process N > 0.
        terminal: also print the main process's messages, from the level INFO up.
    """
    folder.mkdir(parents=True, exist_ok=True)
    name = "log.txt" if comm.is_main_process() else f"log.txt.rank{comm.get_rank()}"
    file = _LogFile(folder / name, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
    handlers: list[logging.Handler] = [file]
    if terminal and comm.is_main_process():
        console = _LenientHandler(sys.stdout)
        console.setFormatter(_TerminalFormat())
        console.setLevel(logging.INFO)
        # Hide the tracebacks that Detectron2 logs, because the command reports the error itself.
        console.addFilter(lambda record: not record.exc_info)
        handlers.append(console)
    for logger in map(logging.getLogger, _LOGGERS):
        logger.setLevel(logging.DEBUG)
        logger.handlers += handlers
    # TensorBoard's writer thread passes its errors on to the run, so it need not print them too.
    previous_hook = threading.excepthook
    threading.excepthook = lambda x: None if isinstance(x.exc_value, OSError) else previous_hook(x)
    try:
        yield
    finally:
        threading.excepthook = previous_hook
        for logger in map(logging.getLogger, _LOGGERS):
            logger.handlers = [x for x in logger.handlers if x not in handlers]
        with suppress(OSError):
            file.close()
