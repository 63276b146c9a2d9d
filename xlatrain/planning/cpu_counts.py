"""What XLA's CPU compiler counts of an exported step, for where there is no TPU compiler.

Use it in a process that has not loaded torch_xla.
"""

from dataclasses import dataclass
from typing import Any

from xlatrain.tpu.compiler import Compiled, HloProgram, as_mlir, memory_of, options_for

OPTIONS = {
    # Like the TPU compiler, schedule for memory, and keep the optimization barriers.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # The second pass makes a small loop one kernel, which cannot hold a barrier.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
    # The machine code never runs.
    "xla_backend_optimization_level": 0,
}
KEEPING_FP16 = OPTIONS | {
    "xla_disable_hlo_passes": f"{OPTIONS['xla_disable_hlo_passes']},change-op-data-type"
}


@dataclass(frozen=True)
class Counts:
    """Of one core's program. The body of a loop counts once.

    They compare two programs, and are not a TPU's figures: the CPU compiler fuses less, and
    converts bf16 to fp32 for a product.
    """

    flops: int
    bytes_accessed: int
    argument_bytes: int
    temporary_bytes: int


def count_on_cpu(source: HloProgram) -> Counts:
    executable = _compile(source, as_mlir(source), 1, OPTIONS)
    costs, memory = executable.cost_analysis(), executable.get_compiled_memory_stats()
    return Counts(
        round(costs.get("flops", 0)),
        round(costs["bytes accessed"]),
        memory.argument_size_in_bytes,
        memory.temp_size_in_bytes,
    )


def compile_on_cpu(cores: int, source: HloProgram) -> Compiled:
    """The memory on each of `cores`. The process must not have used JAX yet."""
    import jax

    jax.config.update("jax_num_cpu_devices", cores)
    module = in_fp16(as_mlir(source).decode()).encode()
    executable = _compile(source, module, cores, KEEPING_FP16)
    return Compiled(memory_of(executable), None, is_from_cpu=True)


def in_fp16(module: str) -> str:
    """MLIR with fp16 in place of bf16, to compile with `KEEPING_FP16`.

    XLA:CPU makes an fp32 copy of each bf16 array that it multiplies or gathers from, and a TPU
    does not. fp16 has the same size, and XLA:CPU can be told to leave it as it is.
    """
    return module.replace("bf16>", "f16>")


def _compile(source: HloProgram, module: bytes, cores: int, settings: dict[str, object]) -> Any:
    import jax
    from jax._src.lib import xla_client

    devices = jax.devices("cpu")[:cores]
    options = options_for(source, devices)
    options.env_option_overrides = list(settings.items())
    return devices[0].client.compile_and_load(
        module, xla_client.DeviceList(tuple(devices)), options
    )
