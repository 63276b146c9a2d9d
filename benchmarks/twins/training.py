"""A twin's training step, lowered for the TPU compiler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import optax
from jax._src.interpreters.mlir import LoweringParameters
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from xlatrain.tpu.compiler import HloProgram

Arrays = dict[str, Any]
ROWS, WHOLE = PartitionSpec("data"), PartitionSpec()


@dataclass(frozen=True)
class Twin:
    """All that a step needs. Arrays are given as shapes, and the batch is one core's."""

    # (weights, buffers, batch, key) -> (loss, buffers).
    loss: Callable[..., tuple[jax.Array, Arrays]]
    weights: Arrays
    batch: Arrays
    optimizer: optax.GradientTransformation
    buffers: Arrays = field(default_factory=dict)


def mesh_of(cores: int) -> AbstractMesh:
    return AbstractMesh((cores,), ("data",))


def shapes_of(model: Any) -> Arrays:
    """Of a PyTorch model's weights, by name."""
    return {n: jax.ShapeDtypeStruct(w.shape, "float32") for n, w in model.named_parameters()}


def lower(twin: Twin, cores: int, parallel: str, platform: str = "tpu") -> HloProgram:
    """`parallel` is as in a recipe."""
    mesh = mesh_of(cores)
    state = twin.weights, twin.buffers, jax.eval_shape(twin.optimizer.init, twin.weights)
    places = jax.tree.map(
        lambda a: NamedSharding(mesh, _split(a.shape, cores) if parallel == "fsdp" else WHOLE),
        state,
    )

    def update(state: Any, batch: Arrays, seed: jax.Array) -> tuple[Any, jax.Array]:
        weights, buffers, moments = state
        key = jax.random.wrap_key_data(seed[0], impl="unsafe_rbg")  # The chip's own generator.
        gradient_of = jax.value_and_grad(twin.loss, has_aux=True)
        (loss, buffers), gradients = gradient_of(weights, buffers, batch, key)
        if parallel == "replicas":
            loss, gradients = jax.lax.pmean((loss, gradients), "data")
        changes, moments = twin.optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, changes), buffers, moments), loss

    if parallel == "replicas":
        specs = {"in_specs": (WHOLE, ROWS, ROWS), "out_specs": WHOLE}
        update = jax.shard_map(update, mesh=mesh, check_vma=False, **specs)

    def step(*arguments: Any) -> tuple[Any, jax.Array]:
        state, loss = update(*arguments)
        return jax.lax.with_sharding_constraint(state, places), loss

    def of_all_cores(rows: Any) -> jax.ShapeDtypeStruct:
        shape = cores * rows.shape[0], *rows.shape[1:]
        return jax.ShapeDtypeStruct(shape, rows.dtype, sharding=NamedSharding(mesh, ROWS))

    arguments = (
        jax.tree.map(lambda a, place: a.update(sharding=place), state, places),
        *jax.tree.map(of_all_cores, (twin.batch, jax.ShapeDtypeStruct((1, 4), "uint32"))),
    )
    traced = jax.jit(step, keep_unused=True).trace(*arguments)
    # Unless it is for export, jax 0.7.1 writes kernels in a form that libtpu 0.0.21 cannot read.
    lowered = traced.lower(
        lowering_platforms=(platform,), _private_parameters=LoweringParameters(for_export=True)
    )
    hlo = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    shardings = {
        number: str(array.sharding._to_xla_hlo_sharding(array.ndim))
        for number, array in enumerate(jax.tree.leaves(arguments))
    }
    return HloProgram(hlo, tuple(range(len(jax.tree.leaves(state)))), shardings)


def _split(shape: tuple[int, ...], cores: int) -> PartitionSpec:
    """Along the longest side of a matrix, or of each in a stack, that the cores divide."""
    sides = [axis for axis in range(len(shape))[-2:] if shape[axis] % cores == 0]
    if len(shape) < 2 or not sides:
        return WHOLE
    return PartitionSpec(*[None] * max(sides, key=shape.__getitem__), "data")
