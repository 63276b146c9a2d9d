"""A TPU host or pod faked on the CPU, with one process for each chip, as on a real one.

libtpu is never loaded, and no server is asked. fake_tpu/ holds what runs inside the processes.
"""

import importlib.util
import os
import secrets
import subprocess
from pathlib import Path

from harness import ROOT, SUPPORT

_FAKE = SUPPORT / "fake_tpu"
# xla::CustomCallTargetRegistry's Global() and Register(), which the library does not export.
_SYMBOLS = "_ZN3xla24CustomCallTargetRegistry6Global", "_ZN3xla24CustomCallTargetRegistry8Register"
_V5E = {"vendor": "0x1ae0", "device": "0x0063"}


class FakeTPU:
    def __init__(self, folder):
        self._folder = folder
        compiler = ["gcc", "-shared", "-fPIC", "-O1", "-pthread"]
        subprocess.run([*compiler, "-o", folder / "sum.so", _FAKE / "sum.c"], check=True)
        listing = ["nm", "--no-sort", "--defined-only", importlib.util.find_spec("_XLAC").origin]
        lines = subprocess.check_output(listing, text=True).splitlines()
        offsets = (
            next(line.split()[0] for line in lines if f" {name}" in line and "." not in line)
            for name in _SYMBOLS
        )
        (folder / "offsets").write_text(" ".join(offsets))
        (folder / "libtpu.so").touch()

    def host(self, chips=2):
        """The environment for a command on a host with so many chips."""
        return self.pod(hosts=1, chips=chips)[0]

    def pod(self, hosts=2, chips=2):
        """An environment for each host's command. The first host has the master."""
        devices = self._folder / f"{chips} chips"
        for chip in range(chips):
            Path(devices, str(chip)).mkdir(parents=True, exist_ok=True)
            for name, text in _V5E.items():
                Path(devices, str(chip), name).write_text(text)
        shared = {
            "PYTHONPATH": os.pathsep.join(map(str, (_FAKE, SUPPORT, ROOT))),
            "FAKE_TPU_BUILD": str(self._folder),
            "FAKE_TPU_DEVICES": str(devices),
            "FAKE_TPU_ADDRESS": f"fake-tpu-{secrets.token_hex(8)}",
            "TPU_LIBRARY_PATH": str(self._folder / "libtpu.so"),  # Empty, so it cannot be loaded.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": f"v5litepod-{hosts * chips}",
            "TPU_CHIPS_PER_HOST_BOUNDS": f"{chips},1,1",
            "TPU_HOST_BOUNDS": f"1,{hosts},1",
            "TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * hosts),
        }
        return [os.environ | shared | {"TPU_WORKER_ID": str(host)} for host in range(hosts)]
