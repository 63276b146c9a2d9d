"""DataLoader processes for one core."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from multiprocessing import forkserver
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, Dataset

from xlatrain.data.batches import Batch, Fetcher
from xlatrain.errors import InputError

Request = tuple[int, list[int]]

# For less than this, starting the processes takes longer than they save.
_FEWEST_EXAMPLES = 2000
_MOST_WORKERS = 16


def automatic_workers(examples: int, cores_on_host: int) -> int:
    """The host's CPUs shared out among its cores, each of which needs one for itself."""
    if examples < _FEWEST_EXAMPLES:
        return 0
    return max(0, min(len(os.sched_getaffinity(0)) // cores_on_host - 1, _MOST_WORKERS))


class Loader:
    """One DataLoader whose workers last for the whole run."""

    def __init__(self, fetcher: Fetcher, workers: int, required: bool) -> None:
        self._requests = _Requests()
        dataset: Dataset[Any] = fetcher
        options: dict[str, Any] = {}
        if workers:
            try:
                dataset = _Portable(cloudpickle.dumps(fetcher))
                options = {
                    "num_workers": workers,
                    "persistent_workers": True,
                    "multiprocessing_context": _clean_context(),
                }
            except Exception as error:
                if required:
                    raise InputError(
                        f"Cannot send the data set to loader processes: {error}. Open files on "
                        "first use, or set num_workers: 0."
                    ) from None
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or it would draw from the one that all threads share.
            **options,
        )

    def read(self, requests: Iterator[Request]) -> Iterator[Batch]:
        self._requests.pending = requests
        for batch in self._loader:
            if isinstance(batch, InputError):
                raise batch
            yield batch


class _Requests:
    pending: Iterator[Request]

    def __iter__(self) -> Iterator[Request]:
        return self.pending


class _Portable(Dataset[Any]):
    """Carries classes from a script or a notebook, which plain pickle cannot find again."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self._payload,)


def _unchanged(batch: Any) -> Any:
    return batch


def _clean_context() -> Any:
    """Forking this process would copy its threads' locks, and its hold on the chips."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    # The server and its workers inherit the mask, so they outlast a preemption's SIGTERM.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, set())
    try:
        multiprocessing.resource_tracker.ensure_running()  # type: ignore[attr-defined]
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return context
