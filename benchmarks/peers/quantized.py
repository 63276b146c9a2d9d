"""The memory of a LoRA step on Llama 3.1 8B, as `xlatrain plan` counts it with no TPU compiler."""

from typing import Any

import torch

from xlatrain.planning.planner import Planner
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.specs import parse_slice

_LLAMA = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096}
_LLAMA |= {"intermediate_size": 14_336, "num_attention_heads": 32, "num_key_value_heads": 8}
_CHIP = parse_slice("v5e-1")


def step_gibibytes(dtype: str, layers: int, tokens: int, remat: bool, **sizes: Any) -> float:
    rows = torch.zeros(4, tokens, dtype=torch.int64)
    args = _LLAMA | {"num_hidden_layers": layers} | sizes
    recipe = make_recipe(
        model={"name": "hf_causal_lm", "args": args, "lora": {"r": 16}, "frozen_dtype": dtype},
        data={"name": {"input_ids": rows, "labels": rows}},
        **{"optimizer": "adamw", "precision": "bf16", "batch_size": 1, "remat": remat},
    )
    return Planner(recipe, on_cpu=True).plan(_CHIP).memory_bytes / 2**30


def chip_gibibytes() -> float:
    return _CHIP.spec.memory_bytes_per_core / 2**30
