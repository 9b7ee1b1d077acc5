"""Count CPU cores, run tasks in threads, and defer Ctrl-C."""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

_MAX_THREADS = 8


def usable_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer a Ctrl-C until the end of the block.

    This does nothing outside the main thread, or if the program has its own SIGINT handler.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
        yield
        return
    pressed: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt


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
