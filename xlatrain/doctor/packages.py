"""Whether the installed packages go together."""

import platform
import subprocess
import sys
from collections.abc import Iterator

from xlatrain.doctor.verdicts import Check
from xlatrain.errors import InputError
from xlatrain.hf.library import RELEASES, unsupported_release
from xlatrain.tpu.chips import Chip
from xlatrain.tpu.environment import worker_environment
from xlatrain.tpu.runtimes import (
    TITLES,
    BackendName,
    choose_backend,
    how_to_get_torch_xla,
    installed_version,
    unmet_requirement,
)

_PACKAGES = ("xlatrain", "torch", "torchvision", "torch-xla", "torch-tpu", "libtpu", "jax")
_IMPORT_SECONDS = 300


def versions() -> dict[str, str | None]:
    found = {package: installed_version(package) for package in (*_PACKAGES, *RELEASES)}
    return {"python": platform.python_version()} | found


def examine_packages(chips: list[Chip]) -> Iterator[Check]:
    found = ", ".join(f"{name} {version}" for name, version in versions().items() if version)
    yield Check("versions", "ok", found)
    for package in RELEASES:
        if (version := installed_version(package)) and (
            fault := unsupported_release(package, version)
        ):
            yield Check("versions", "warning", f"For Hugging Face's models, {fault}")
    try:
        backend = choose_backend("auto", chips)
    except InputError as error:
        yield Check("versions", "error", str(error))
        return
    yield Check("backend", "ok", f"Runs use {TITLES[backend]}, as backend: {backend}.")
    if mismatch := unmet_requirement("torchvision", "torch"):
        torch = str(installed_version("torch")).partition("+")[0]
        fix = f'Run: pip install --upgrade "torch=={torch}" torchvision'
        yield Check("versions", "error", f"{mismatch} {fix}")
    if backend != "torch_xla" and installed_version("torch-xla"):
        try:
            choose_backend("torch_xla", chips)
        except InputError as error:
            yield Check("versions", "warning", f"PyTorch/XLA is passed over: {error}")
    if backend == "torch_xla" and chips and (mismatch := _wrong_libtpu()):
        yield Check("versions", "warning", f"{mismatch} Run: {how_to_get_torch_xla('tpu')}")
    yield _try_import(backend, chips)


def _wrong_libtpu() -> str | None:
    # libtpu 0.0.21.1 stands in for 0.0.21, which has no wheel for Python 3.13.
    mismatch = unmet_requirement("torch-xla", "libtpu")
    return None if mismatch and "libtpu 0.0.21, but 0.0.21.1 " in mismatch else mismatch


def _try_import(backend: BackendName, chips: list[Chip]) -> Check:
    """In another process, as a bad library can end the one that loads it."""
    code = f"import torch, {backend}"
    if backend == "torch_tpu" and not chips:  # As a run does, which then needs no libtpu.
        code = "from xlatrain.backends.torch_tpu.cpu_plugin import load_torch_tpu; load_torch_tpu()"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", code],
            env=worker_environment("cpu", 1),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return Check("import", "error", f"Importing {backend} took over {_IMPORT_SECONDS} s.")
    if done.returncode == 0:
        return Check("import", "ok", f"{backend} imports.")
    reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    packages = dict.fromkeys(("torch", backend.replace("_", "-")))
    pins = " ".join(f'"{p}=={installed_version(p)}"' for p in packages)
    fix = f"Run: pip install --force-reinstall {pins}"
    if "libpython" in reason:
        fix = "Install this Python's shared library, or add its folder to LD_LIBRARY_PATH."
    return Check("import", "error", f"{backend} cannot be imported: {reason}\n{fix}")
