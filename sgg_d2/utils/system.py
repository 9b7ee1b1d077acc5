"""Count CPU cores, run tasks in threads, and handle Ctrl-C and SIGTERM."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

_MAX_THREADS = 8
_INTERRUPTIONS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGCHLD")]


def usable_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Terminated(KeyboardInterrupt):
    """The process has got SIGTERM, as from a cluster's scheduler. It is handled as Ctrl-C is."""


@contextmanager
def raising_at_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `Terminated`, unless the program handles or ignores that signal itself."""
    if not (_in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _raise_terminated(number: int, frame: object) -> None:
    # A scheduler and a launcher may each send one, and the second must not cut the saving short.
    signal.signal(signal.SIGTERM, _do_nothing)
    # A scheduler signals the data loader's workers too, and torch would report their deaths.
    signal.signal(signal.SIGCHLD, _do_nothing)
    raise Terminated


def _do_nothing(number: int, frame: object) -> None:
    """Ignore a signal. With SIG_IGN, Python prints an error if that signal is already waiting."""


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C, SIGTERM and the news of a worker's death until the end of the block."""
    numbers = _INTERRUPTIONS if _in_main_thread() else []
    handlers = {x: signal.getsignal(x) for x in numbers if callable(signal.getsignal(x))}
    received: set[int] = set()
    for number in handlers:
        signal.signal(number, lambda number, frame: received.add(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for deferred in sorted(received):
        signal.raise_signal(deferred)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def exit_with_parent() -> None:
    """Make this worker process exit as soon as its parent has, even if that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_and_exit() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def run_in_threads(tasks: Iterable[Callable[[], Any]]) -> Generator[Any, None, None]:
    """Yield the results of `tasks` in order, while threads work a few tasks ahead.

    This speeds up decoding images, because Pillow releases the GIL.
    """
    workers = min(usable_cores(), _MAX_THREADS)
    waiting: deque[Future] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for task in tasks:
            waiting.append(pool.submit(task))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
