"""A GPT as plain as the one whose steps were published: whole scores, whole logits, unrolled."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.twins.layers import rms_norm
from benchmarks.twins.training import Arrays

_HEAD, _EPS = 128, 1e-6


def shapes(width: int, depth: int, vocabulary: int = 32_000) -> Arrays:
    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, "float32")

    block = {
        "attention": [array(width), array(width, 3 * width), array(width, width)],
        "mlp": [array(width), array(width, 4 * width), array(4 * width, width)],
    }
    return {"table": array(vocabulary, width), "blocks": [block] * depth, "norm": array(width)}


def loss(weights: Arrays, buffers: Arrays, batch: Arrays, _: Any) -> Any:
    """A row has one token more than the model sees."""
    ids, downcast = batch["input_ids"], jax.tree.map(lambda w: w.astype("bfloat16"), weights)
    x = weights["table"][ids[:, :-1]].astype("bfloat16")
    for block in downcast["blocks"]:
        scale, inward, outward = block["attention"]
        x += _attend(*jnp.split(rms_norm(x, scale, _EPS) @ inward, 3, -1)) @ outward
        scale, inward, outward = block["mlp"]
        x += jax.nn.gelu(rms_norm(x, scale, _EPS) @ inward) @ outward
    logits = rms_norm(x, downcast["norm"], _EPS) @ downcast["table"].T
    scores = jax.nn.log_softmax(logits.astype("float32"))
    return -jnp.take_along_axis(scores, ids[:, 1:, None], -1).mean(), buffers


def _attend(*inputs: jax.Array) -> jax.Array:
    q, k, v = (x.reshape(*x.shape[:2], -1, _HEAD) for x in inputs)
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * _HEAD**-0.5
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e9)
    shares = jax.nn.softmax(scores.astype("float32")).astype(v.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(inputs[0].shape)
