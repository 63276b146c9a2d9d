"""A process for each core, and the thread that reads ahead for it."""

import multiprocessing
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from xlatrain.errors import RUNTIME_DID_NOT_START

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
# The caller's watchdog ends a wait that leads nowhere.
_TIMEOUT = timedelta(days=7)


def run_alone(map_fn: Callable[[int], None], open_device: Callable[[], None]) -> None:
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # TorchTPU would wait for other cores.
        os.environ.pop(name, None)
    open_device()
    map_fn(0)


def run_each(
    map_fn: Callable[[int], None], open_device: Callable[[], None], cores: int, group: str
) -> None:
    """Fork a process for each core. This one has opened no device, and has torch imported."""
    server = socket.create_server((_LOOPBACK, 0))
    port = server.getsockname()[1]

    def run_core(rank: int) -> None:
        try:
            if cores > 1:
                os.environ.update(MASTER_ADDR=_LOOPBACK, MASTER_PORT=str(port))
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(cores))
            open_device()
            if cores > 1:
                listener = server.fileno() if rank == 0 else None
                store = dist.TCPStore(
                    _LOOPBACK, port, cores, rank == 0, _TIMEOUT, master_listen_fd=listener
                )
                dist.init_process_group(group, None, _TIMEOUT, cores, rank, store)
        except Exception:
            traceback.print_exc()
            os._exit(RUNTIME_DID_NOT_START)
        map_fn(rank)

    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=run_core, args=(rank,)) for rank in range(cores)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Get each item on another thread, while the one before it is in use."""
    reader = ThreadPoolExecutor(1, "prefetch")
    try:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
    finally:
        reader.shutdown(wait=False)  # A run that is stopping must not wait for a slow item.
