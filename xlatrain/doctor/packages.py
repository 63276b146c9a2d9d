"""Whether the installed packages go together."""

import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import requires

from xlatrain.doctor.checks import Check
from xlatrain.errors import InputError
from xlatrain.tpu.environment import check_packages, installed_version, worker_environment

_PACKAGES = ("xlatrain", "torch", "torchvision", "torch-xla", "libtpu", "jax")
_IMPORT_SECONDS = 300


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {p: installed_version(p) for p in _PACKAGES}


def examine_packages(device: str) -> Iterator[Check]:
    found = ", ".join(f"{name} {version}" for name, version in versions().items() if version)
    yield Check("versions", "ok", found)
    try:
        check_packages(device)
    except InputError as error:
        yield Check("versions", "error", str(error))
        return
    if mismatch := _mismatch("torchvision", "torch"):
        torch = str(installed_version("torch")).partition("+")[0]
        fix = f'Run: pip install --upgrade "torch=={torch}" torchvision'
        yield Check("versions", "error", f"{mismatch} {fix}")
    if device == "tpu" and (mismatch := _mismatch("torch-xla", "libtpu")):
        yield Check("versions", "warning", f'{mismatch} Run: pip install "xlatrain[tpu]"')
    yield _import_torch_xla()


def _mismatch(package: str, needed: str) -> str | None:
    """By the exact version that `package` asks for in its own metadata."""
    own, present = installed_version(package), installed_version(needed)
    for requirement in (own and present and requires(package)) or ():
        pin = re.match(rf"{needed} *\(?== *([\w.]+)", requirement)
        # libtpu 0.0.21.1 stands in for 0.0.21, which has no wheel for Python 3.13.
        if pin and not re.match(rf"{re.escape(pin[1])}($|[+]|[.]\d)", str(present)):
            return f"{package} {own} needs {needed} {pin[1]}, but {present} is installed."
    return None


def _import_torch_xla() -> Check:
    """In another process, as a bad library can end the one that loads it."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", "import torch, torch_xla"],
            env=worker_environment("cpu", 1),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Check("import", "error", f"Importing torch_xla took over {_IMPORT_SECONDS} s.")
    if done.returncode == 0:
        return Check("import", "ok", "torch_xla imports.")
    reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    pins = " ".join(f'"{p}=={installed_version(p)}"' for p in ("torch", "torch-xla"))
    fix = f"Run: pip install --force-reinstall {pins}"
    if "libpython" in reason:
        fix = "Install this Python's shared library, or add its folder to LD_LIBRARY_PATH."
    return Check("import", "error", f"torch_xla cannot be imported: {reason}\n{fix}")
