"""How the cores first find each other, on one host or on many."""

import pickle
import secrets
import threading
import time
from contextlib import suppress

from xlatrain.backends.protocols import Backend, Pod
from xlatrain.errors import InputError, RunError
from xlatrain.runs.folder import RunFolder
from xlatrain.worker.all_gather import HostAllGather, free_address
from xlatrain.worker.events import TakeFolder
from xlatrain.worker.explanations import describe_exception
from xlatrain.worker.identity import Rank, Worker
from xlatrain.worker.job import Launch
from xlatrain.worker.link import Link
from xlatrain.worker.sharing import Once

_PROBE = ".xlatrain-probe"
# A network file system may show another host's file a little late.
_PROBE_SECONDS = 5.0
# The hosts of a run that has finished end within this long of each other.
_ENDING_SECONDS = 15.0


def connect(launch: Launch, link: Link, backend: Backend, once: Once) -> Worker:
    """Check the runtime's cores against the job's, and set up the host all-gather among them."""
    hardware, place = launch.hardware, backend.place()
    if (place.device, place.cores) != (hardware.device, hardware.cores):
        raise InputError(
            f"The run should have {hardware.cores} {hardware.device} cores, but XLA started "
            f"{place.cores} on the {place.device}. Unset any TPU_VISIBLE_CHIPS and "
            "TPU_PROCESS_BOUNDS."
        )
    if hardware.hosts == 1:
        all_gather = HostAllGather(
            f"{launch.address}-cores", launch.key, place.ordinal, place.count
        )
    else:
        all_gather = HostAllGather(
            *_invitation(launch, backend.pod, place.ordinal), place.ordinal, place.count
        )
        threading.Thread(target=_report_a_lost_host, args=(all_gather, link), daemon=True).start()
    rank = Rank.among(all_gather(launch.address), place.ordinal)
    return Worker(rank, hardware, link, all_gather, backend, once)


def _report_a_lost_host(all_gather: HostAllGather, link: Link) -> None:
    """Fail the run when another host dies, even while this core waits in an all-reduce."""
    error = all_gather.wait_for_a_loss()
    time.sleep(_ENDING_SECONDS)
    link.send(describe_exception(error))


def _invitation(launch: Launch, pod: Pod, ordinal: int) -> tuple[tuple[str, int], bytes]:
    """Core 0's address and key, broadcast through the devices, which only this run holds."""
    payload = b""
    if ordinal == 0:
        payload = pickle.dumps((free_address(pod.host_address()), launch.key))
    return pickle.loads(pod.broadcast(payload))


def share_folder(worker: Worker, folder: RunFolder) -> None:
    """On a pod, have the master's caller take the run's folder, and check that all see it."""
    if worker.hardware.hosts == 1:
        return
    token = secrets.token_hex(8)
    with worker.long_phase("loading"):
        if worker.is_master:
            worker.link.ask(TakeFolder())
            folder.write_text(_PROBE, token)
        token = worker.all_gather(token)[0]
        seen = worker.all_gather(not worker.leads_host or _appears(folder, token))
        if worker.is_master:
            folder.remove(_PROBE)
        worker.all_gather(None)
    if not all(seen):
        raise InputError(
            f"{seen.count(False)} of the pod's {worker.hardware.hosts} hosts cannot see what the "
            f"master writes to {folder.location}. Set output_dir to a place that all hosts "
            "share, such as gs://bucket/run."
        )


def _appears(folder: RunFolder, token: str) -> bool:
    deadline = time.monotonic() + _PROBE_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, RunError):
            if folder.read_text(_PROBE) == token:
                return True
        time.sleep(0.2)
    return False
