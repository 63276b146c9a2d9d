"""DataLoader processes for one core."""

import faulthandler
import multiprocessing
import pickle
import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from xlatrain import pickling
from xlatrain.errors import InputError, RunError
from xlatrain.worker.explanations import LOADER_DIED
from xlatrain.worker.link import STOP_SIGNALS


class Loader:
    """One DataLoader whose workers last for the whole run."""

    def __init__(self, source: Dataset[Any], workers: int, required: bool) -> None:
        self._requests = _Requests()
        dataset = source
        options: dict[str, Any] = {}
        if workers:
            try:
                dataset = _Portable(pickling.dumps(source))
            except Exception as error:
                if required:
                    raise InputError(
                        f"Cannot send the data set to loader processes: {error}. Open files on "
                        "first use, or set num_workers: 0."
                    ) from None
            else:
                options = {
                    "num_workers": workers,
                    "persistent_workers": True,
                    "multiprocessing_context": _clean_context(),
                    "worker_init_fn": _print_stack_on_request,
                }
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or it would draw from the one that all threads share.
            **options,
        )

    def read(self, requests: Iterator[Any]) -> Iterator[Any]:
        """The data set's answer to each request, in order. The workers start on them at once."""
        self._requests.pending = requests
        with self._explaining_a_death():
            return self._checked(iter(self._loader))

    def _checked(self, answers: Iterator[Any]) -> Iterator[Any]:
        with self._explaining_a_death():
            for batch in answers:
                if isinstance(batch, InputError):
                    raise batch
                yield batch

    @contextmanager
    def _explaining_a_death(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._loader.num_workers and _means_a_dead_worker(error):
                raise RunError(LOADER_DIED) from error
            raise


def _means_a_dead_worker(error: Exception) -> bool:
    if "in DataLoader worker process" in str(error):  # The data set raised it.
        return False
    # A batch's tensors are fetched from their worker, which may die before torch sees it gone.
    is_cut_off = isinstance(error, EOFError | ConnectionError)
    return is_cut_off or bool(re.match(r"DataLoader worker \(pid", str(error)))


def _print_stack_on_request(_: int) -> None:
    faulthandler.register(signal.SIGUSR1, all_threads=True)


class _Requests:
    pending: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.pending


class _Portable(Dataset[Any]):
    """Carries classes from a script or a notebook, which plain pickle cannot find again."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._payload,)


def _unchanged(batch: Any) -> Any:
    return batch


def _clean_context() -> Any:
    """Forking this process would copy its threads' locks, and its hold on the chips."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    resource_tracker.ensure_running()  # First, because starting it clears the mask.
    # The server and its workers inherit the mask, so they outlast a preemption's SIGTERM.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return context
