"""What the transformers share. Weights are laid out as PyTorch's, and cast where they are used."""

import jax
import jax.numpy as jnp
import optax

IGNORED = -100


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype))


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    wide = x.astype("float32")
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps) * scale).astype(
        x.dtype
    )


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
