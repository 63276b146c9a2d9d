"""The TPU chips in this host, found as torch_xla finds them but without asking any server."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"


@dataclass(frozen=True)
class Chip:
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
    chips = []
    for device in sorted(devices.glob("*")):
        with suppress(OSError, KeyError):
            if (device / "vendor").read_text().strip() == _GOOGLE:
                chips.append(_BY_PCI_ID[(device / "device").read_text().strip()])
    return chips
