"""Which cores a run gets."""

import os
from dataclasses import replace
from typing import NoReturn

from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.chips import Chip, count_hosts
from xlatrain.tpu.environment import count_nodes
from xlatrain.tpu.runtimes import choose_backend, how_to_get_torch_xla, installed_version
from xlatrain.worker.job import Hardware

_POD_SETTINGS = {
    "cpu": {"NODE_RANK": "its number, from 0", "MASTER_ADDR": "the IP address of host 0"},
    "tpu": {
        "TPU_WORKER_HOSTNAMES": "the hosts' IP addresses, joined by commas",
        "NODE_RANK": "its place in TPU_WORKER_HOSTNAMES, from 0",
        "TORCH_TPU_TOPOLOGY": "the shape of the whole slice, such as 4,4,1",
    },
}


def choose_hardware(recipe: Recipe, chips: list[Chip]) -> Hardware:
    """The device, the cores and the back end for a recipe. Raises InputError if none fits."""
    on_cpu = recipe.device == "cpu" or (recipe.device == "auto" and not chips)
    hardware = _cpu(recipe) if on_cpu else _tpu(recipe, chips)
    backend = choose_backend(recipe.backend, [] if on_cpu else chips, hardware.cores)
    hardware = replace(hardware, backend=backend)
    if backend != "torch_xla":
        _refuse_what_needs_gspmd(recipe, hardware)
        if hardware.hosts > 1:
            _require_pod_settings(hardware)
    if recipe.parallel == "replicas":
        return hardware
    from xlatrain.sharding.mesh import mesh_axes  # NumPy is slow to import.

    mesh_axes(recipe.mesh, hardware.cores, hardware.hosts)
    return hardware.with_parallel(recipe.parallel)


def _refuse_what_needs_gspmd(recipe: Recipe, hardware: Hardware) -> None:
    if recipe.parallel == "spmd":
        needs_torch_xla("parallel: spmd", "Set parallel: fsdp or replicas", hardware)
    if recipe.sharding:
        needs_torch_xla("`sharding`", "Remove it and `mesh`", hardware)
    if recipe.parallel == "fsdp" and recipe.step and hardware.cores > 1:
        # Its gradients, weights and optimizer state would all be whole at once.
        needs_torch_xla("A `step` under fsdp", "Use an objective, or parallel: replicas", hardware)


def needs_torch_xla(what: str, instead: str, hardware: Hardware) -> NoReturn:
    command = how_to_get_torch_xla("tpu" if hardware.device == "tpu" else "xla")
    install = "" if installed_version("torch-xla") else f", and run: {command}"
    raise InputError(
        f"{what} needs PyTorch/XLA, and this run's backend is {hardware.backend}. {instead}, "
        f"or else set backend: torch_xla{install or '.'}"
    )


def _cpu(recipe: Recipe) -> Hardware:
    """Only PyTorch's own back end joins the CPUs of several hosts."""
    can_join = recipe.backend == "torch" and recipe.cores != 1
    hosts = count_nodes() if can_join else 1
    cores = hosts if recipe.cores == "auto" else recipe.cores
    if cores % hosts:
        raise InputError(
            f"cores is {cores}, which the {hosts} hosts of NNODES cannot share evenly. It counts "
            "the cores of all hosts."
        )
    return Hardware("cpu", cores, hosts=hosts)


def _require_pod_settings(hardware: Hardware) -> None:
    """torch.distributed and TorchTPU learn of the other hosts only from the environment."""
    if missing := [name for name in _POD_SETTINGS[hardware.device] if not os.getenv(name)]:
        raise InputError(
            f"This is one of {hardware.hosts} hosts. To join the others, set "
            + "; ".join(f"{name} to {_POD_SETTINGS[hardware.device][name]}" for name in missing)
            + ". To use this host's first core alone, set cores: 1."
        )
    if (rank := os.environ["NODE_RANK"]) not in map(str, range(hardware.hosts)):
        raise InputError(f"NODE_RANK must be from 0 to {hardware.hosts - 1}, not {rank!r}.")


def _tpu(recipe: Recipe, chips: list[Chip]) -> Hardware:
    if not chips:
        raise InputError(
            "device is tpu, but this machine has no TPU. In Colab or Kaggle, choose a TPU "
            "runtime. To simulate a run on the CPU, set device: cpu."
        )
    if recipe.cores == 1:
        return Hardware("tpu", 1, one_of_many=True)
    hosts = count_hosts()
    available = hosts * sum(chip.cores for chip in chips)
    if recipe.cores not in ("auto", available):
        raise InputError(
            f"cores is {recipe.cores}, but this TPU offers all of its cores ({available}) or "
            "one. Set cores: auto, or device: cpu to simulate them on the CPU."
        )
    # One chip with one core needs no topology, and its host may not describe one.
    return Hardware("tpu", available, one_of_many=available == 1, hosts=hosts)


def batch_size_per_core(recipe: Recipe, cores: int) -> int:
    """`batch_size`, or `global_batch_size` divided by the cores and `accumulate`."""
    if recipe.global_batch_size is None:
        assert recipe.batch_size is not None
        return recipe.batch_size
    size, rest = divmod(recipe.global_batch_size, cores * recipe.accumulate)
    if rest:
        nearest = max(size, 1) * cores * recipe.accumulate
        raise InputError(
            f"global_batch_size {recipe.global_batch_size} does not divide among {cores} cores "
            f"with accumulate {recipe.accumulate}. Use a multiple, such as {nearest}."
        )
    return size
