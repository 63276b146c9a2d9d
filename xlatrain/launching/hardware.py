"""Which cores a run gets."""

from dataclasses import replace

from xlatrain.errors import InputError
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.chips import Chip, count_hosts
from xlatrain.tpu.runtimes import choose_backend, how_to_get_torch_xla, installed_version
from xlatrain.worker.job import Hardware


def choose_hardware(recipe: Recipe, chips: list[Chip]) -> Hardware:
    """The device, the cores and the back end for a recipe. Raises InputError if none fits."""
    on_cpu = recipe.device == "cpu" or (recipe.device == "auto" and not chips)
    hardware = _cpu(recipe) if on_cpu else _tpu(recipe, chips)
    backend = choose_backend(recipe.backend, [] if on_cpu else chips, hardware.cores)
    hardware = replace(hardware, backend=backend)
    if backend != "torch_xla":
        refuse_what_needs_torch_xla(recipe, hardware)
    if recipe.parallel == "replicas":
        return hardware
    from xlatrain.sharding.mesh import mesh_axes  # NumPy is slow to import.

    mesh_axes(recipe.mesh, hardware.cores, hardware.hosts)
    return hardware.with_parallel(recipe.parallel)


def refuse_what_needs_torch_xla(recipe: Recipe, hardware: Hardware) -> None:
    if recipe.parallel != "replicas":
        what, instead = f"parallel: {recipe.parallel}", "parallel: replicas"
    elif hardware.hosts > 1:
        what, instead = f"A pod of {hardware.hosts} hosts", "cores: 1"
    else:
        return
    command = how_to_get_torch_xla("tpu" if hardware.device == "tpu" else "xla")
    install = "" if installed_version("torch-xla") else f", and run: {command}"
    raise InputError(
        f"{what} needs PyTorch/XLA, and this run's backend is {hardware.backend}. Set {instead}, "
        f"or else set backend: torch_xla{install or '.'}"
    )


def _cpu(recipe: Recipe) -> Hardware:
    return Hardware("cpu", 1 if recipe.cores == "auto" else recipe.cores)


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
