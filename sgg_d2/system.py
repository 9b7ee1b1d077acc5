"""Facts about this machine."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MOST_THREADS = 8


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_threads(tasks: Iterable[Callable[[], Any]]) -> Generator[Any, None, None]:
    """The results in order, while threads work on the next few. Pillow lets them run at once."""
    workers = min(usable_cores(), _MOST_THREADS)
    waiting: deque[Future] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for task in tasks:
            waiting.append(pool.submit(task))
            if len(waiting) > workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
