"""JAX's splash attention kernel as HLO, which PyTorch/XLA can call.

JAX only writes the kernel, and does so in a process of its own. So it cannot take the chips, its
settings are not the user's, and every core gets the same bytes.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from xlatrain.tpu.compiler import ENVIRONMENT

# A block is whole lanes, and at most as long as MaxText's default.
_LANES, _LONGEST_BLOCK = 128, 512
# A kernel's trial compares so many queries, as plain attention over all of them might not fit.
SAMPLED_QUERIES = 61
# As a share of a head's length. Rounding to bf16 makes a tenth of it, and a TPU rounds fp32 too.
TOLERANCE = 0.04
_MOST_SECONDS = 600


@dataclass(frozen=True)
class Splash:
    """One kernel. It takes queries, keys and values, and the segment id of each query and key.

    A query attends to the keys with its own id. The sizes are those on one core.
    """

    rows: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    dtype: str
    is_causal: bool
    # A causal query sees so many keys at most, its own among them.
    window: int | None
    # Under SPMD, how many cores split the rows, and how many the heads.
    parts: tuple[int, int]
    # As plain operations, which any device can run.
    is_interpreted: bool


class Lowered(NamedTuple):
    """Serialized HLO modules."""

    # The inputs -> the output, and what else `backward` needs.
    forward: bytes
    # The output's gradient, the inputs, and those -> the gradients of the queries, keys and values.
    backward: bytes
    # A seed -> how far one core's output and gradients are from plain attention's, at most.
    trial: bytes


def block_size(length: int) -> int:
    """The shortest block that covers `length` in the fewest blocks."""
    blocks = -(-length // _LONGEST_BLOCK)
    return -(-length // (blocks * _LANES)) * _LANES


def padded_length(length: int) -> int:
    return length + -length % block_size(length)


@cache
def lower(splash: Splash) -> Lowered | str:
    """The kernel, or the reason why it cannot be written."""
    # -P keeps a file such as jax.py in the working folder from hiding the real one.
    command = [sys.executable, "-P", "-c", f"import {__name__} as splash; splash._serve()"]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "JAX_ENABLE_X64": "0",
        "JAX_USE_SHARDY_PARTITIONER": "0",  # torch_xla uses GSPMD.
        "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",  # Keeps paths out of the program.
        "XLA_FLAGS": "",  # Those are for torch_xla's XLA, and JAX's ends at one that it lacks.
    }
    try:
        done = subprocess.run(
            command,
            input=pickle.dumps(splash),
            capture_output=True,
            env=os.environ | ENVIRONMENT | settings,
            timeout=_MOST_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"jax could not be run ({type(error).__name__})"
    if done.returncode:
        return f"jax ended with status {done.returncode}"
    return pickle.loads(done.stdout)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever JAX prints must not get into the answer.
    answer: Lowered | str
    try:
        answer = _lower(pickle.load(sys.stdin.buffer))
    except ImportError as error:
        answer = f"jax cannot be imported ({error})"
    except Exception as error:
        answer = f"jax could not write it ({repr(error)[:200]})"
    with answers:
        pickle.dump(answer, answers)
    os._exit(0)


def _lower(splash: Splash) -> Lowered:
    import jax
    from jax._src import cloud_tpu_init
    from jax.sharding import AbstractMesh, AxisType, PartitionSpec

    # On a TPU host it would ask its device, the CPU, for libtpu's age, and refuse it as too old.
    cloud_tpu_init.running_in_cloud_tpu_vm = False
    on_all_cores = on_one_core = _kernel(splash)
    if splash.parts != (1, 1):
        # GSPMD cannot split a kernel: by itself it would give every core the whole batch.
        tensor, ids = PartitionSpec("rows", "heads"), PartitionSpec("rows")
        on_all_cores = jax.shard_map(
            on_one_core,
            mesh=AbstractMesh(splash.parts, ("rows", "heads"), axis_types=(AxisType.Auto,) * 2),
            in_specs=(tensor, tensor, tensor, ids, ids),
            out_specs=tensor,
            check_vma=False,
        )
    layouts = []

    def forward(*inputs: Any) -> Any:
        output, pull = jax.vjp(lambda *floats: on_all_cores(*floats, *inputs[3:]), *inputs[:3])
        needed, tree = jax.tree.flatten(pull)
        # The inputs are not handed back, so that `remat` need not keep them.
        given = list({id(array): array for array in (*inputs, *needed)}.values())
        layouts.append((tree, [list(map(id, given)).index(id(array)) for array in needed]))
        return output, *given[len(inputs) :]

    def backward(gradient: Any, *given: Any) -> Any:
        tree, places = layouts[-1]
        return jax.tree.unflatten(tree, [given[place] for place in places])(gradient)

    def trial(seed: Any) -> Any:
        return _trial(splash, on_one_core, seed)

    inputs = _inputs(splash, *splash.parts)
    forward_hlo, (output, *kept) = _as_hlo(splash, forward, inputs)
    backward_hlo, _ = _as_hlo(splash, backward, [output, *inputs, *kept])
    trial_hlo, _ = _as_hlo(splash, trial, [jax.ShapeDtypeStruct((), "int32")])
    return Lowered(forward_hlo, backward_hlo, trial_hlo)


def _kernel(splash: Splash) -> Callable[..., Any]:
    import jax
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    shape = splash.queries, splash.keys
    if splash.window is not None:
        mask = library.LocalMask(shape, (splash.window - 1, 0), 0)
    else:
        mask = library.CausalMask(shape) if splash.is_causal else library.FullMask(shape)
    queries, keys = map(block_size, shape)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * splash.heads),
        # For the forward pass, for the keys' and values' gradients, and for the queries'.
        block_sizes=library.BlockSizes(queries, keys, keys, queries, keys, keys, queries, keys),
        interpret=splash.is_interpreted,
    )
    # Before 0.7, the values' width must be whole lanes.
    more = -splash.width % _LANES if jax.__version_info__ < (0, 7) else 0

    def attend(query: Any, key: Any, value: Any, *ids: Any) -> Any:
        if more:
            value = jax.numpy.pad(value, ((0, 0), (0, 0), (0, more)))
        return kernel(query, key, value, library.SegmentIds(*ids))[..., : splash.width]

    return jax.vmap(attend)


def _inputs(splash: Splash, row_parts: int = 1, head_parts: int = 1) -> list[Any]:
    from jax import ShapeDtypeStruct as Shaped

    rows = splash.rows * row_parts
    query = Shaped((rows, splash.heads * head_parts, splash.queries, splash.width), splash.dtype)
    key = Shaped((rows, splash.key_heads * head_parts, splash.keys, splash.width), splash.dtype)
    return [query, key, key, *(Shaped((rows, n), "int32") for n in (splash.queries, splash.keys))]


def _as_hlo(splash: Splash, function: Callable[..., Any], inputs: Any) -> tuple[bytes, list[Any]]:
    """The module, and the shapes of its results."""
    import jax
    from jax._src.interpreters.mlir import LoweringParameters

    traced = jax.jit(function, keep_unused=True).trace(*inputs)
    lowered = traced.lower(
        lowering_platforms=("cpu" if splash.is_interpreted else "tpu",),
        # Or jax 0.7.1 writes Mosaic's version 8, and libtpu 0.0.21 reads only up to 7.
        _private_parameters=LoweringParameters(for_export=True),
    )
    outputs = [jax.ShapeDtypeStruct(o.shape, o.dtype) for o in jax.tree.leaves(lowered.out_info)]
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto(), outputs


def _trial(splash: Splash, kernel: Callable[..., Any], seed: Any) -> Any:
    """Run the kernel on noise, in documents of uneven lengths from which some keys are missing."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    shapes = [shaped.shape for shaped in _inputs(splash)[:3]]
    places = np.linspace(0, splash.queries - 1, SAMPLED_QUERIES).astype(np.int32)
    shapes.append((splash.rows, splash.heads, len(places), splash.width))
    seeds = jax.random.split(jax.random.key(seed), len(shapes))
    query, key, value, gradient = (
        jax.random.uniform(s, shape, minval=-2, maxval=2).astype(splash.dtype)
        for s, shape in zip(seeds, shapes, strict=True)
    )
    query *= splash.width**-0.5

    def documents(length: int) -> Any:
        shares = jnp.arange(length) / length
        return (shares * (1.3 + jnp.arange(splash.rows)[:, None] % 3)).astype("int32")

    key_places = jnp.arange(splash.keys)
    query_ids = documents(splash.queries)
    key_ids = jnp.where(key_places % 7 == 3, -1, documents(splash.keys))
    mask = query_ids[:, places, None] == key_ids[:, None, :]
    if splash.is_causal:
        distance = places[:, None] - key_places
        mask &= (distance >= 0) & (distance < (splash.window or splash.keys))
    has_keys = mask.any(-1)[:, None, :, None]

    def ours(*inputs: Any) -> Any:
        return kernel(*inputs, query_ids, key_ids)[:, :, places] * has_keys

    def plain(*inputs: Any) -> Any:
        q, k, v = (tensor.astype("float32") for tensor in inputs)
        q = q[:, :, places].reshape(splash.rows, splash.key_heads, -1, len(places), splash.width)
        scores = jnp.einsum("bhgqd,bhkd->bhgqk", q, k)
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e30))
        output = jnp.einsum("bhgqk,bhkd->bhgqd", weights, v).reshape(gradient.shape)
        return (output * has_keys).astype(splash.dtype)

    def results(attend: Callable[..., Any]) -> list[Any]:
        output, pull = jax.vjp(attend, query, key, value)
        return [tensor.astype("float32") for tensor in (output, *pull(gradient))]

    def error(found: Any, right: Any) -> Any:
        """That of the worst head. A gradient may be all zeros, as where a query has one key."""
        size = jnp.maximum(jnp.square(right).sum((2, 3)), 1)
        return jnp.sqrt(jnp.square(found - right).sum((2, 3)) / size)

    errors = jnp.concatenate(list(map(error, results(ours), results(plain))), axis=1)
    return (jnp.where(jnp.isnan(errors), jnp.inf, errors).max(),)
