"""Running a command in several processes: NCCL on GPUs, and gloo on CPUs. See docs/scaling.md."""

import logging
import multiprocessing
import os
import secrets
import signal
import sys
import tempfile
import threading
import time
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import detectron2.engine
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.engine.launch import DEFAULT_TIMEOUT
from detectron2.utils import comm

from ..distributed import silenced_stdout
from ..utils.errors import InputError, message_of

Work = Callable[[], None]

# A forked process need not import torch again. CUDA does not survive a fork, so this is for CPUs.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_LONGEST_REPORT = 1000  # characters that a pipe takes in one piece
_GRACE_SECONDS, _SAVING_SECONDS = 2, 60

warnings.filterwarnings("ignore", "TypedStorage is deprecated", module="detectron2.utils.comm")


class _LostContact(InputError):
    """What the other processes see when one fails."""


def add_launch_flags(parser: ArgumentParser) -> None:
    """Those of Detectron2's train_net.py."""
    add = parser.add_argument_group("several processes; torchrun needs none of these").add_argument
    add("--num-gpus", metavar="N", type=int, default=1, help="on each machine; or CPU processes")
    add("--num-machines", metavar="N", type=int, default=1, help="default: %(default)s")
    add("--machine-rank", metavar="N", type=int, default=0, help="this machine's number, from 0")
    add("--dist-url", metavar="URL", help="with several machines, tcp://FIRST_MACHINE:PORT")


def launch(work: Work, flags: Namespace) -> None:
    """Call `work` in each process. The first error that a user can mend is raised here."""
    _check(flags)
    if _under_torchrun():
        with _reporting_lost_contact():
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            _join("env://", *(int(os.environ[name]) for name in names))
            _work_and_leave(work)
    elif flags.num_gpus * flags.num_machines == 1:
        work()
    else:
        with tempfile.TemporaryDirectory() as folder:
            _start_processes(work, flags, Path(folder))


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _check(flags: Namespace) -> None:
    if min(flags.num_gpus, flags.num_machines) < 1:
        raise InputError("--num-gpus and --num-machines count processes, and are at least 1")
    if not 0 <= flags.machine_rank < flags.num_machines:
        raise InputError(f"--machine-rank must be from 0 to {flags.num_machines - 1}")
    if _under_torchrun() and flags.num_gpus * flags.num_machines > 1:
        raise InputError("torchrun has started the processes; drop --num-gpus and --num-machines")
    if flags.num_machines > 1 and flags.dist_url in (None, "auto"):
        raise InputError("several machines need --dist-url tcp://FIRST_MACHINE:PORT")
    if flags.dist_url not in (None, "auto") and "://" not in flags.dist_url:
        raise InputError(f"--dist-url is {flags.dist_url!r}; write tcp://FIRST_MACHINE:PORT")
    wanted = int(os.environ["LOCAL_WORLD_SIZE"]) if _under_torchrun() else flags.num_gpus
    if torch.cuda.is_available() and wanted > (present := torch.cuda.device_count()):
        raise InputError(
            f"{wanted} processes need as many GPUs, and there are {present}; to run them on the "
            "CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )


def _start_processes(work: Work, flags: Namespace, folder: Path) -> None:
    # A file, and not Detectron2's one port for each user, so that two jobs never meet.
    url = f"file://{folder}/store" if flags.dist_url in (None, "auto") else flags.dist_url
    if flags.num_machines > 1:
        print(f"Meeting the other machines at {url}.", flush=True)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    reports, parent = multiprocessing.Pipe(duplex=False)  # not a file: the disk may be full
    try:
        if torch.cuda.is_available():
            counts = flags.num_gpus, flags.num_machines, flags.machine_rank
            detectron2.engine.launch(_gpu_process, *counts, url, (work, parent))
        else:
            arguments = work, flags, url, parent
            mp.start_processes(_cpu_process, arguments, flags.num_gpus, start_method=_START_METHOD)
    except mp.ProcessRaisedException as error:
        cause = str(error).strip().rpartition("\n")[2]
        if not cause.startswith("torch.distributed.Dist"):  # from Detectron2's own meeting
            raise
        raise InputError(f"the processes cannot meet at {url}: {cause}") from None
    except mp.ProcessExitedException as error:
        raise InputError(_first_cause(reports, error)) from None
    finally:
        _stop(multiprocessing.active_children())


def _stop(processes: list[Any]) -> None:
    """After Ctrl-C, which a terminal has sent to them too. The first may be saving a checkpoint."""
    try:
        for process in processes:
            process.join(_GRACE_SECONDS / len(processes))
        for process in filter(lambda x: x.is_alive(), processes):
            os.kill(process.pid, signal.SIGINT)
        deadline = time.monotonic() + _SAVING_SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()


def _first_cause(reports: Connection, ending: mp.ProcessExitedException) -> str:
    sent = []
    while reports.poll():
        sent.append(reports.recv())
    causes = [message for lost, message in sent if not lost]
    if not causes and ending.signal_name == "SIGKILL":
        return f"{ending}; the usual cause is a lack of memory"
    return [*causes, *(message for _, message in sent if not ending.signal_name), str(ending)][0]


def _gpu_process(work: Work, parent: Connection) -> None:
    with _as_child(parent):
        _work_and_leave(work)


def _cpu_process(index: int, work: Work, flags: Namespace, url: str, parent: Connection) -> None:
    if flags.num_machines == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Each keeps the threads that one process would have, since their number changes the last digits
    # of a result. So they must at least not spin on each other's cores.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    rank, size = flags.machine_rank * flags.num_gpus + index, flags.num_machines * flags.num_gpus
    with _as_child(parent):
        _join(url, rank, size, index, flags.num_gpus)
        _work_and_leave(work)


def _join(url: str, rank: int, size: int, local_rank: int, local_size: int) -> None:
    """What Detectron2's `launch` does in each process, which in 0.6 it does only on GPUs."""
    if on_gpus := torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    own = tuple(range(rank - local_rank, rank - local_rank + local_size))
    with silenced_stdout():
        dist.init_process_group("nccl" if on_gpus else "gloo", url, DEFAULT_TIMEOUT, size, rank)
        for ranks in sorted(set(comm.all_gather(own))):  # every process must make every group
            group = dist.new_group(list(ranks))
            if ranks == own:
                comm._LOCAL_PROCESS_GROUP = group


def _work_and_leave(work: Work) -> None:
    if not comm.is_main_process():  # they would repeat its warnings
        logging.getLogger("sgg_d2").addHandler(logging.NullHandler())
    work()
    dist.destroy_process_group()


@contextmanager
def _reporting_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        cause = str(error).rpartition("] ")[2].partition("\n")[0].partition(". ")[0]
        raise _LostContact(
            f"no contact with another process ({cause}); if it has failed, its output says why"
        ) from None


@contextmanager
def _as_child(parent: Connection) -> Iterator[None]:
    """Reports an error to the parent, and does not outlive it."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.platform == "linux":  # or a spawned process's loaders would each copy the dataset
        multiprocessing.set_start_method("fork", force=True)
    try:
        with _reporting_lost_contact():
            yield
    except (InputError, OSError) as error:
        parent.send((lost := isinstance(error, _LostContact), message_of(error)[:_LONGEST_REPORT]))
        if lost:  # so that the parent hears first of the process that failed
            time.sleep(_GRACE_SECONDS)
        with suppress(OSError):
            sys.stdout.flush()
        for worker in multiprocessing.active_children():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch would report its end
            worker.terminate()
        os._exit(1)  # an orderly end of NCCL would wait for the others


def _end_with_parent() -> None:
    process = multiprocessing.parent_process()
    assert process is not None
    process.join()
    os._exit(1)
