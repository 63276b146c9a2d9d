"""A pod played by several commands on one machine, so that its protocol can be tested.

The CPU device joins no hosts. So they meet through a file, and add up gradients on the host.
"""

import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from xlatrain.runs.durable import replacing

# "HOST/HOSTS:FILE", where the hosts count from 0 and the file does not exist yet.
VARIABLE = "XLATRAIN_REHEARSE_POD"
# A script may launch several times, and all hosts do so in the same order.
_launches = itertools.count()


@dataclass(frozen=True)
class Rehearsal:
    host: int
    hosts: int
    file: Path

    def broadcast(self, payload: bytes) -> bytes:
        if payload:
            with replacing(self.file) as draft:
                draft.write_bytes(payload)
        while not self.file.exists():
            time.sleep(0.01)
        return self.file.read_bytes()


def find_rehearsal() -> Rehearsal | None:
    if not (setting := os.getenv(VARIABLE)):
        return None
    numbers, _, file = setting.partition(":")
    host, hosts = map(int, numbers.split("/"))
    return Rehearsal(host, hosts, Path(f"{file}-{next(_launches)}"))
