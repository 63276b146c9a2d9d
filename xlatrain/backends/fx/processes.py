"""A process for each core, on one host or on several, and the thread that reads ahead for it."""

import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from xlatrain.errors import RUNTIME_DID_NOT_START, InputError
from xlatrain.tpu.environment import count_nodes

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
# torchrun's.
_DEFAULT_PORT = "29500"
_RETRY_SECONDS, _GREETING_SECONDS = 0.1, 10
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
    """Fork a process for each of this host's `cores`. This one has opened no device."""
    hosts, host, master = count_nodes(), 0, _LOOPBACK
    if hosts > 1:
        host, master = int(os.environ["NODE_RANK"]), os.environ["MASTER_ADDR"]
    server, port = _listen(master, 0) if host == 0 else None, 0
    if server:
        port = server.getsockname()[1]
    if hosts > 1:
        port = _share_port(master, port, host, hosts)
    count = cores * hosts

    def run_core(local_rank: int) -> None:
        rank = host * cores + local_rank
        try:
            if count > 1:
                os.environ.update(MASTER_ADDR=master, MASTER_PORT=str(port), WORLD_SIZE=str(count))
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank))
            open_device()
            if count > 1:
                listener = server.fileno() if server and rank == 0 else None
                store = dist.TCPStore(
                    master, port, count, rank == 0, _TIMEOUT, master_listen_fd=listener
                )
                dist.init_process_group(group, None, _TIMEOUT, count, rank, store)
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


def _share_port(master: str, port: int, host: int, hosts: int) -> int:
    """Give every host the first one's `port`, through MASTER_PORT.

    A store at MASTER_PORT itself would outlive its job for a moment, and the next could join it.
    """
    known = int(os.getenv("MASTER_PORT", _DEFAULT_PORT))
    if host == 0:
        missing = {b"%d" % other for other in range(1, hosts)}
        with _listen(master, known) as server:
            while missing:
                with suppress(OSError), server.accept()[0] as line:
                    line.settimeout(_GREETING_SECONDS)
                    greeting = line.recv(16)
                    line.sendall(b"%d" % port)
                    missing.discard(greeting)
    while not port:
        try:
            with socket.create_connection((master, known)) as line:
                line.sendall(b"%d" % host)
                port = int(line.recv(16) or 0)
        except (ConnectionError, TimeoutError):  # The first host is not listening yet.
            time.sleep(_RETRY_SECONDS)
    return port


def _listen(address: str, port: int) -> socket.socket:
    try:
        return socket.create_server((address, port))
    except OSError as error:
        raise InputError(
            f"The host of NODE_RANK 0 cannot listen: {error.strerror}. Set MASTER_ADDR to an "
            "address of that host, and MASTER_PORT to a free port."
        ) from None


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
