"""The twin of a small transformers model, as one would write it for one core.

It is unrolled, and recomputes nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks.hf_workloads import CLIP_NORM, LR, HfWorkload
from benchmarks.twins.llama import Llama
from benchmarks.twins.t5 import T5
from benchmarks.twins.training import Arrays
from benchmarks.twins.vit import ViT
from xlatrain.tpu.compiler import HloProgram

OPTIMIZER = optax.chain(optax.clip_by_global_norm(CLIP_NORM), optax.adam(LR))
# The trained weights, the optimizer's state and the random key.
State = tuple[Arrays, Any, jax.Array]


def loss_of(model: Any, dtype: str) -> Callable[..., Any]:
    config = model.config
    if config.model_type != "llama":
        return {"t5": T5, "vit": ViT}[config.model_type](config, dtype)
    adapter = getattr(model, "active_peft_config", None)
    scale = adapter.lora_alpha / adapter.r if adapter else 1.0
    plain: dict[str, Any] = {"scans": False, "recomputes": False, "splashes": False}
    return Llama(config, dtype=dtype, loss_chunks=1, lora_scale=scale, **plain)


def plain_name(name: str) -> str:
    """A weight's name without what peft adds to it."""
    return name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".default", "")


def weights_of(model: Any, trained: bool) -> Arrays:
    chosen = ((n, w) for n, w in model.named_parameters() if w.requires_grad == trained)
    return {plain_name(name): weight.detach().numpy() for name, weight in chosen}


def first_state(weights: Arrays) -> State:
    return weights, OPTIMIZER.init(weights), jax.random.key(0, impl="unsafe_rbg")


def make_step(loss: Callable[..., Any]) -> Any:
    """(state, frozen weights, batch) -> (state, loss), with the state donated."""

    def step(state: State, frozen: Arrays, batch: Arrays) -> tuple[State, jax.Array]:
        weights, moments, key = state
        key, own = jax.random.split(key)
        (value, _), gradients = jax.value_and_grad(loss, has_aux=True)(weights, frozen, batch, own)
        changes, moments = OPTIMIZER.update(gradients, moments)
        return (optax.apply_updates(weights, changes), moments, key), value

    # With XNNPACK, jaxlib 0.7.1 goes on multiplying by the old values of weights that it updates.
    options = {"xla_cpu_use_xnnpack": False}
    return jax.jit(step, donate_argnums=0, keep_unused=True, compiler_options=options)


def export(workload: HfWorkload, dtype: str) -> HloProgram:
    """The step, from shapes alone. Frozen matrices are held in bf16, as xlatrain does on a TPU."""
    model = workload.model()
    state = jax.eval_shape(first_state, weights_of(model, trained=True))
    frozen = {
        name: jax.ShapeDtypeStruct(weight.shape, "bfloat16" if weight.ndim > 1 else "float32")
        for name, weight in weights_of(model, trained=False).items()
    }
    batch = {name: rows.numpy() for name, rows in next(workload.batches()).items()}
    lowered = make_step(loss_of(model, dtype)).lower(state, frozen, batch)
    hlo = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    return HloProgram(hlo)  # It says itself what is donated.
