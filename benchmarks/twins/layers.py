"""What the transformers share. Weights are laid out as PyTorch's, and cast where they are used."""

import jax
import jax.numpy as jnp
import optax

IGNORED = -100


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Over rows, or XLA:CPU would transpose the output's gradient to find the weight's."""
    return (x.reshape(-1, x.shape[-1]) @ weight.astype(x.dtype).T).reshape(*x.shape[:-1], -1)


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype("float32")
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps) * scale).astype(
        x.dtype
    )


def attention(q: jax.Array, k: jax.Array, v: jax.Array, is_causal: bool = False) -> jax.Array:
    """Of [rows, tokens, heads, width], with `q` scaled already, and grouped heads not repeated.

    `jax.nn.dot_product_attention` is slower on the CPU, as it transposes the scores.
    """
    rows, tokens, groups, width = k.shape
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    grouped = q.swapaxes(1, 2).reshape(rows, groups, -1, tokens, width)
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", grouped, k).astype("float32")
    if is_causal:
        scores = jnp.where(jnp.tri(tokens, dtype=bool), scores, -1e30)
    mixed = jnp.einsum("bhgqk,bhkd->bhgqd", jax.nn.softmax(scores).astype(v.dtype), v)
    return mixed.reshape(rows, -1, tokens, width).swapaxes(1, 2)


def cross_entropy(x: jax.Array, head: jax.Array, labels: jax.Array, chunks: int = 1) -> jax.Array:
    """The mean over the labels that count. Only one chunk of positions has logits at a time."""

    def total(x: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
        logits = linear(x, head).astype("float32")
        losses = optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, len(head)))
        return losses.sum()  # An ignored label's one-hot row is all zeros.

    head, count = head.astype(x.dtype), (labels != IGNORED).sum()
    if chunks == 1:
        return total(x, head, labels) / count
    parts = (jnp.stack(jnp.split(rows, chunks, axis=1)) for rows in (x, labels))
    each = jax.checkpoint(lambda part: total(part[0], head, part[1]), prevent_cse=False)
    return jax.lax.map(each, tuple(parts)).sum() / count
