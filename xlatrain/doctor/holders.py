"""The chips in this host, and the processes that hold them."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from xlatrain.doctor.verdicts import Check
from xlatrain.tpu.chips import Chip

PROCESSES = Path("/proc")
# /dev/vfio/vfio, with no number, is not a chip.
_CHIP_FILE = re.compile(r"/dev/(accel|vfio/)\d+")
_LONGEST_COMMAND = 200


@dataclass(frozen=True)
class Holder:
    pid: int
    command: str
    files: list[str]
    # The process that started it has ended.
    is_leftover: bool


def examine_chips(chips: list[Chip], processes: Path = PROCESSES) -> Iterator[Check]:
    if not chips:
        yield Check("chips", "warning", "This machine has no TPU. Runs will use the CPU.")
        return
    kinds = ", ".join(f"{n} x {name}" for name, n in Counter(c.generation for c in chips).items())
    yield Check("chips", "ok", f"{kinds}, with {sum(chip.cores for chip in chips)} cores in all.")
    holders = find_holders(processes)
    for holder in holders:
        kind = ", whose parent has ended," if holder.is_leftover else ""
        yield Check(
            "holders",
            "error",
            f"Process {holder.pid}{kind} holds {', '.join(holder.files)}: {holder.command}\n"
            f"No run can start until it ends. If it is not needed, run: kill {holder.pid}",
        )
    if not holders:
        yield Check("holders", "ok", "None of the processes that you may inspect holds a chip.")


def find_holders(processes: Path) -> list[Holder]:
    holders = []
    for folder in processes.glob("[0-9]*"):
        with suppress(OSError):  # It has just ended, or is another user's.
            if files := sorted(set(filter(_CHIP_FILE.fullmatch, _open_files(folder)))):
                status = (folder / "status").read_text(errors="replace")
                is_leftover = bool(re.search(r"^PPid:\s+1$", status, re.MULTILINE))
                holders.append(Holder(int(folder.name), _command(folder), files, is_leftover))
    return sorted(holders, key=lambda holder: holder.pid)


def _open_files(process: Path) -> Iterator[str]:
    for descriptor in (process / "fd").iterdir():
        with suppress(OSError):
            yield str(descriptor.readlink())


def _command(process: Path) -> str:
    """With no control characters, which could take over the terminal."""
    text = (process / "cmdline").read_text(errors="replace")[:_LONGEST_COMMAND]
    return "".join(letter if letter.isprintable() else " " for letter in text).strip()
