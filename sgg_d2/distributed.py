"""What the processes of a training run or of a long job need beyond Detectron2's `comm`."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from detectron2.utils import comm

from .utils.errors import InputError


@contextmanager
def silenced_stdout() -> Iterator[None]:
    """Discard the output inside. gloo prints a line for each process of every new group."""
    sys.stdout.flush()
    stdout = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def gather_without_timeout() -> Callable[[Any], list[Any]]:
    """Return an `all_gather` that waits for days, where Detectron2's gives up after half an hour.

    The processes of a job can finish their shares hours apart.
    """
    if comm.get_world_size() == 1:
        return comm.all_gather
    with silenced_stdout():
        group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    return partial(comm.all_gather, group=group)


def check_shared_folder(folder: Path) -> None:
    """Raise an InputError unless every process sees the same `folder`."""
    if comm.get_world_size() == 1:
        return
    token = comm.all_gather(secrets.token_hex(8))[0]
    marker = folder / f".{token}.shared"
    if comm.is_main_process():
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
    try:
        comm.synchronize()
        seen = comm.all_gather(marker.exists())
    finally:
        if comm.is_main_process():
            marker.unlink()
    if not all(seen):
        raise InputError(f"{folder} must be on a disk that all machines share")
