"""Greedy decoding of the benchmark's Llama: by xlatrain, by transformers and by a JAX twin."""

import itertools
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.hf_workloads import llama
from benchmarks.meters import host_seconds

_ROWS, _WIDTH = 8, 64
# No token is this one, so every row gets all its tokens, and every peer still looks for an end.
_NO_END = 2**20
_CHECKED_TOKENS = 8
_lengths_used = itertools.count(1)

# (ids, mask) -> the prompts with their answers. All are on the host.
Generate = Callable[[Tensor, Tensor], Tensor]


def tokens_a_second(way: str, layers: int, new_tokens: int, is_new_length: bool = False) -> float:
    """With `is_new_length`, the prompts are shorter than any that this process has answered."""
    generate = _warm(way, layers, new_tokens)
    prompts = _prompts(_WIDTH - new_tokens * next(_lengths_used) if is_new_length else _WIDTH)
    start = time.perf_counter()
    generate(*prompts)
    return _ROWS * new_tokens / (time.perf_counter() - start)


def host_milliseconds(layers: int, new_tokens: int, calls: int) -> float:
    generate, prompts = _warm("xlatrain", layers, new_tokens), _prompts(_WIDTH)
    start = host_seconds()
    for _ in range(calls):
        generate(*prompts)
    return 1000 * (host_seconds() - start) / calls


def _prompts(width: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(3, 4096, (_ROWS, width), generator=torch.Generator().manual_seed(0))
    return ids, (torch.arange(width) >= torch.arange(_ROWS)[:, None]).long()


@cache
def _warm(way: str, layers: int, new_tokens: int) -> Generate:
    """Compile by a first call, whose first tokens must be those of transformers on the CPU."""
    model, (ids, mask) = llama(layers).model().eval(), _prompts(_WIDTH)
    settings = {"eos_token_id": _NO_END, "pad_token_id": 0, "do_sample": False, "use_cache": True}
    checked = min(new_tokens, _CHECKED_TOKENS)
    expected = model.generate(ids, attention_mask=mask, max_new_tokens=checked, **settings)
    generate = _WAYS[way](model, settings | {"max_new_tokens": new_tokens})
    if not generate(ids, mask)[:, : _WIDTH + checked].equal(expected):
        raise RuntimeError(f"{way} gives other tokens than transformers does on the CPU")
    return generate


def _xlatrain(model: Any, settings: dict[str, Any]) -> Generate:
    import torch_xla

    import xlatrain

    model.to(torch_xla.device())
    return lambda ids, mask: xlatrain.generate(model, ids, attention_mask=mask, **settings)


def _transformers(model: Any, settings: dict[str, Any]) -> Generate:
    import torch_xla

    model.to(device := torch_xla.device())

    def generate(ids: Tensor, mask: Tensor) -> Tensor:
        return model.generate(ids.to(device), attention_mask=mask.to(device), **settings).cpu()

    return generate


def _jax(model: Any, settings: dict[str, Any]) -> Generate:
    import jax
    import numpy as np

    from benchmarks.twins import decoding

    weights = jax.device_put({name: w.numpy() for name, w in model.state_dict().items()})
    program = jax.jit(partial(decoding.generate, model.config, settings["max_new_tokens"]))

    def generate(ids: Tensor, mask: Tensor) -> Tensor:
        text = program(weights, ids.int().numpy(), mask.bool().numpy(), settings["eos_token_id"])
        return torch.tensor(np.asarray(text)).long()

    return generate


_WAYS = {"xlatrain": _xlatrain, "transformers": _transformers, "JAX": _jax}
