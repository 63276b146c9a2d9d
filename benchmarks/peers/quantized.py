"""The memory of a LoRA step on Llama 3.1 8B, from its shapes, by XLA:CPU's count."""

from typing import Any

import torch

from benchmarks.quantized import AS_PLANNED, OF_A_CHIP, WITH_COPIES
from xlatrain.planning.cpu_counts import compile_on_cpu, count_on_cpu
from xlatrain.planning.planner import Planner, trace
from xlatrain.recipe.loading import make_recipe
from xlatrain.recipe.schema import Recipe
from xlatrain.tpu.specs import parse_slice

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096}
_LLAMA |= {"intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
_CHIP = parse_slice("v5e-1")


def planned_gibibytes(**keys: Any) -> float:
    return Planner(_recipe(**keys), on_cpu=True).plan(_CHIP).memory_bytes / 2**30


def gibibytes_beside_a_chip(**keys: Any) -> dict[str, float]:
    """One trace, counted as `xlatrain plan` does, and with XLA:CPU's fp32 copies of bf16 arrays."""
    source: Any = trace(_recipe(**keys), cores=1, target="jax").source
    planned, counts = compile_on_cpu(1, source), count_on_cpu(source)
    return {
        AS_PLANNED: planned.memory_bytes / 2**30,
        WITH_COPIES: (counts.argument_bytes + counts.temporary_bytes) / 2**30,
        OF_A_CHIP: _CHIP.spec.memory_bytes_per_core / 2**30,
    }


def _recipe(dtype: str, layers: int, tokens: int, remat: bool, **sizes: Any) -> Recipe:
    rows = torch.zeros(4, tokens, dtype=torch.int64)
    args = _LLAMA | {"num_hidden_layers": layers} | sizes
    return make_recipe(
        model={"name": "hf_causal_lm", "args": args, "lora": {"r": 16}, "frozen_dtype": dtype},
        data={"name": {"input_ids": rows, "labels": rows}},
        **{"optimizer": "adamw", "precision": "bf16", "batch_size": 1, "remat": remat},
    )
