"""The real TPU compiler, with no TPU. Use it in a process of its own, under `ENVIRONMENT`."""

import os
import re
from dataclasses import dataclass
from typing import Any

from xlatrain.errors import RunError
from xlatrain.tpu.flags import SPLIT_RANDOM_NUMBERS, tuned_flags, with_defaults
from xlatrain.tpu.runtimes import installed_version
from xlatrain.tpu.specs import Slice

ENVIRONMENT = {
    # Or libtpu would ask the cloud's metadata server what it runs on, and JAX would open chips.
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    # No chip is opened, so other plans and a live run may go on.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}
# The compiler's flags that torch_xla's `_setup_libtpu_flags` sets on a TPU host, and ours.
_FLAGS = (
    "--xla_latency_hiding_scheduler_rerun=1",
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
    "--xla_tpu_enable_flash_attention=false",
    SPLIT_RANDOM_NUMBERS,
)
_V5_FLAGS = ("--xla_enable_async_all_gather=true", "--xla_enable_async_collective_permute=true")
# Past this many bytes in one array, the compiler fails a check of its own.
_LARGEST_ARRAY = 2**37
_SIZE = r"([\d.]+)([BKMGT])"


@dataclass(frozen=True)
class HloProgram:
    """One core's program, or under SPMD that of all together, as a serialized HLO module."""

    hlo: bytes
    # The parameters whose memory the results may take over.
    donated: tuple[int, ...] = ()
    # Under SPMD, that of each parameter that is split.
    shardings: dict[int, str] | None = None
    # Its operations name the modules that they come from, and the listing should too.
    is_labelled: bool = False


@dataclass(frozen=True)
class Compiled:
    """What the compiler says of a program: its memory, and its optimized HLO."""

    # On each core. For a program that does not fit, as far as the compiler had counted.
    memory_bytes: int
    # The optimized HLO, with the compiler's estimates; None if the program does not fit.
    listing: str | None
    # XLA's CPU compiler counted the memory instead, and there is no listing.
    is_from_cpu: bool = False


def flags_for(tpu: Slice, is_fsdp: bool = False) -> dict[str, str]:
    """To add to `ENVIRONMENT`: the flags that a run would have, the user's own among them."""
    generation = tpu.spec.generation
    flags = (
        *_FLAGS,
        *(_V5_FLAGS if generation.startswith("v5") else ()),
        *tuned_flags(generation, is_fsdp and tpu.cores > 1, installed_version("libtpu")),
    )
    return {"LIBTPU_INIT_ARGS": with_defaults(os.getenv("LIBTPU_INIT_ARGS", ""), flags)}


def compile_for(tpu: Slice, source: HloProgram) -> Compiled:
    from jax._src.lib import xla_client

    devices = _devices(tpu)
    try:
        client, places = devices[0].client, xla_client.DeviceList(tuple(devices))
        executable = client.compile(as_mlir(source), places, options_for(source, devices))
    except xla_client.XlaRuntimeError as error:
        return Compiled(bytes_needed(str(error)), None)
    return Compiled(memory_of(executable), executable.hlo_modules()[0].to_string())


def options_for(source: HloProgram, devices: list[Any]) -> Any:
    """The options that compile `source` for `devices`: as replicas, or as one sharded program."""
    import numpy as np
    from jax._src.lib import xla_client

    options = xla_client.CompileOptions()
    shape = (len(devices), 1) if source.shardings is None else (1, len(devices))
    options.num_replicas, options.num_partitions = shape
    ids = np.array([device.id for device in devices]).reshape(shape)
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    if source.shardings is not None:  # As torch_xla's `PjRtComputationClient::Compile` does.
        options.executable_build_options.use_spmd_partitioning = True
        options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    return options


def memory_of(executable: Any) -> int:
    """The bytes that a program needs on each core, with its arguments and its results."""
    memory = executable.get_compiled_memory_stats()
    fresh_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    scratch = memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return int(memory.argument_size_in_bytes + fresh_outputs + scratch)


def bytes_needed(complaint: str) -> int:
    """From the compiler's report, of many pages, that it ran out of memory."""
    if found := re.search(rf"memory space hbm\. Used {_SIZE} of", complaint):
        return round(float(found[1]) * 1024 ** "BKMGT".index(found[2]))
    if found := re.search(r"Allocation \(size=(\d+)\) would exceed memory.*space=hbm", complaint):
        return int(found[1])
    if "allocation_size_words <=" in complaint:
        return _LARGEST_ARRAY
    raise RunError(f"The TPU compiler refused the program: {complaint.splitlines()[0][:600]}")


def _devices(tpu: Slice) -> list[Any]:
    from jax.experimental import topologies

    spec, options = tpu.spec, dict[str, Any]()
    if spec.cores < spec.tensor_cores:
        options["chip_config_name"] = "megacore"
    if tpu.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{spec.generation.removesuffix('p')}:{'x'.join(map(str, tpu.grid))}"
    return topologies.get_topology_desc(name, "tpu", **options).devices


def as_mlir(source: HloProgram) -> bytes:
    """The program in the form that the compiler takes."""
    from jax._src.interpreters.mlir import make_ir_context
    from jax._src.lib import _jax
    from jaxlib.mlir import ir

    text = _jax.mlir.xla_computation_to_mlir_module(_jax.XlaComputation(source.hlo))
    with make_ir_context():
        module = ir.Module.parse(text)
        main: Any = ir.SymbolTable(module.operation)["main"]
        attributes: list[dict[str, Any]] = [{} for _ in main.arguments]
        for i in source.donated:
            attributes[i]["jax.buffer_donor"] = ir.BoolAttr.get(True)
        for i, text in (source.shardings or {}).items():
            attributes[i]["mhlo.sharding"] = ir.StringAttr.get(text)
        main.arg_attrs = [ir.DictAttr.get(entry) for entry in attributes]
        return module.operation.get_asm(enable_debug_info=source.is_labelled).encode()
