"""This host's TPU chips and its pod's hosts, found as torch_xla finds them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_METADATA_SECONDS = 5


@dataclass(frozen=True)
class Chip:
    """One TPU chip of this host."""

    generation: str
    cores: int


# The ids are those of `_TPU_PCI_DEVICE_IDS` in torch_xla/_internal/tpu.py.
_BY_PCI_ID = {
    "0x0027": Chip("v2 or v3", 2),
    "0x005e": Chip("v4", 1),
    "0x0056": Chip("test chip", 1),
    "0x0062": Chip("v5p", 1),
    "0x0063": Chip("v5e", 1),
    "0x006f": Chip("v6e", 1),
    "0x0076": Chip("v7x", 1),
}


def find_chips(devices: Path = PCI_DEVICES) -> list[Chip]:
    """Read the PCI bus, which asks no server."""
    chips = []
    for device in sorted(devices.glob("*")):
        with suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                chips.append(_BY_PCI_ID[(device / "device").read_text().strip()])
    return chips


def count_hosts() -> int:
    """How many hosts the slice has. Only for a host with chips: it may ask its metadata server."""
    if os.getenv("TPU_SKIP_MDS_QUERY"):
        return len(os.getenv("TPU_WORKER_HOSTNAMES", "").split(","))
    import requests

    server = os.getenv("GCE_METADATA_HOST", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/worker-network-endpoints"
    with suppress(requests.RequestException):
        answer = requests.get(url, headers={"Metadata-Flavor": "Google"}, timeout=_METADATA_SECONDS)
        answer.raise_for_status()
        return len(answer.text.split(","))
    return 1  # If that is wrong, XLA starts another number of cores, and the run says so.
