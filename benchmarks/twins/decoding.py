"""Greedy decoding of Llama in one program: the prompts, then a `while_loop` over a cache."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.twins.layers import linear, rms_norm
from benchmarks.twins.training import Arrays

# Each layer's keys and values, as [rows, groups, slots, width].
Cache = list[tuple[jax.Array, jax.Array]]


def generate(
    config: Any, new_tokens: int, weights: Arrays, ids: jax.Array, mask: jax.Array, end: jax.Array
) -> jax.Array:
    """Prompts are padded on the left. A row that has given `end` goes on with that token."""
    rows, width = ids.shape
    room = ((0, 0), (0, new_tokens))
    mask = jnp.pad(mask, room, constant_values=True)
    positions = mask.cumsum(1) - 1

    def goes_on(carry: Any) -> jax.Array:
        slot, _, has_ended, _ = carry
        return (slot < width + new_tokens - 1) & ~has_ended.all()

    def one_token(carry: Any) -> Any:
        slot, text, has_ended, cache = carry
        token, position = (jax.lax.dynamic_slice_in_dim(x, slot, 1, 1) for x in (text, positions))
        sees = (mask & (jnp.arange(mask.shape[1]) <= slot))[:, None]
        chosen, cache = _next(config, weights, token, position, sees, cache, slot)
        chosen = jnp.where(has_ended, end, chosen)
        return slot + 1, text.at[:, slot + 1].set(chosen), chosen == end, cache

    sees = mask[:, None, :width] & jnp.tri(width, dtype=bool)
    first, cache = _next(config, weights, ids, positions[:, :width], sees, None, 0)
    cache = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), *room, (0, 0))), cache)
    text = jnp.concatenate([ids, first[:, None], jnp.full((rows, new_tokens - 1), end)], 1)
    return jax.lax.while_loop(goes_on, one_token, (width, text, first == end, cache))[1]


def _next(
    config: Any,
    weights: Arrays,
    ids: jax.Array,
    positions: jax.Array,
    sees: jax.Array,
    cache: Cache | None,
    slot: Any,
) -> tuple[jax.Array, Cache]:
    """The likeliest token after `ids`, and the cache with them in it."""
    eps, width, groups = config.rms_norm_eps, config.head_dim, config.num_key_value_heads
    rates = config.rope_parameters["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = positions[:, :, None, None] * rates.astype("float32")
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    x, written = weights["model.embed_tokens.weight"][ids], []
    for i in range(config.num_hidden_layers):
        prefix = f"model.layers.{i}."
        own = {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}
        h = rms_norm(x, own["input_layernorm.weight"], eps)
        q, k, v = (
            linear(h, own[f"self_attn.{n}_proj.weight"]).reshape(*ids.shape, -1, width)
            for n in "qkv"
        )
        q = rotate(q).reshape(*ids.shape, groups, -1, width) * width**-0.5
        k, v = rotate(k).swapaxes(1, 2), v.swapaxes(1, 2)
        if cache is not None:
            pairs = zip(cache[i], (k, v), strict=True)
            k, v = (jax.lax.dynamic_update_slice_in_dim(old, new, slot, 2) for old, new in pairs)
        written.append((k, v))
        scores = jnp.where(sees[:, None, None], jnp.einsum("bqghd,bgkd->bghqk", q, k), -1e30)
        attended = jnp.einsum("bghqk,bgkd->bqghd", jax.nn.softmax(scores), v)
        x += linear(attended.reshape(*ids.shape, -1), own["self_attn.o_proj.weight"])
        h = rms_norm(x, own["post_attention_layernorm.weight"], eps)
        gate, up = (linear(h, own[f"mlp.{n}_proj.weight"]) for n in ("gate", "up"))
        x += linear(jax.nn.silu(gate) * up, own["mlp.down_proj.weight"])
    x = rms_norm(x[:, -1], weights["model.norm.weight"], eps)
    return linear(x, weights["lm_head.weight"]).argmax(-1), written
