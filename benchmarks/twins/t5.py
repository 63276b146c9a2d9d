"""T5, unrolled. Its bias and its dropout rule splash out, so the scores are kept in bf16."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.twins.layers import IGNORED, cross_entropy, linear, rms_norm
from benchmarks.twins.training import Arrays

_HIDDEN = -1e9


@dataclass(frozen=True)
class T5:
    """Called, it gives the loss."""

    # transformers' config.
    config: Any
    dtype: str = "bfloat16"

    def __call__(self, weights: Arrays, buffers: Arrays, batch: Arrays, key: jax.Array) -> Any:
        config, draws, labels = self.config, count(), batch["labels"]

        def drop(x: jax.Array) -> jax.Array:
            keep = 1 - config.dropout_rate
            kept = jax.random.bernoulli(jax.random.fold_in(key, next(draws)), keep, x.shape)
            return jnp.where(kept, x / keep, 0)

        run = _Pass(config, weights, drop, self.dtype)
        padding = jnp.where(batch["attention_mask"], 0, _HIDDEN)[:, None, None].astype(self.dtype)
        encoded = run.stack("encoder", batch["input_ids"], padding)
        # The padding token, 0, also starts the decoder.
        shifted = jnp.pad(jnp.where(labels == IGNORED, 0, labels)[:, :-1], ((0, 0), (1, 0)))
        decoded = run.stack("decoder", shifted, padding, encoded)
        head = weights["shared.weight"]
        return cross_entropy(decoded * config.d_model**-0.5, head, labels), buffers


@dataclass(frozen=True)
class _Pass:
    """One forward pass."""

    config: Any
    weights: Arrays
    drop: Callable[[jax.Array], jax.Array]
    dtype: str

    def stack(self, name: str, ids: jax.Array, padding: jax.Array, encoded: Any = None) -> Any:
        x = self.drop(self.weights["shared.weight"][ids].astype(self.dtype))
        bias = self._position_bias(name, ids.shape[1])
        for block in range(self.config.num_layers):
            parts = (f"{name}.block.{block}.layer.{i}" for i in count())
            h = self._norm(x, part := next(parts))
            biases = (bias, padding) if encoded is None else (bias,)
            x += self.drop(self._attend(h, h, f"{part}.SelfAttention", *biases))
            if encoded is not None:
                h = self._norm(x, part := next(parts))
                x += self.drop(self._attend(h, encoded, f"{part}.EncDecAttention", padding))
            h = self._norm(x, part := next(parts))
            h = self.drop(jax.nn.relu(self._linear(h, f"{part}.DenseReluDense.wi")))
            x += self.drop(self._linear(h, f"{part}.DenseReluDense.wo"))
        return self.drop(self._norm(x, name, "final_layer_norm"))

    def _attend(self, x: jax.Array, source: jax.Array, name: str, *biases: jax.Array) -> jax.Array:
        q, k, v = (
            self._linear(rows, f"{name}.{part}").reshape(*rows.shape[:2], -1, self.config.d_kv)
            for rows, part in ((x, "q"), (source, "k"), (source, "v"))
        )
        shares = jax.nn.softmax(sum(biases, jnp.einsum("bqhd,bkhd->bhqk", q, k)))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", self.drop(shares), v)
        return self._linear(mixed.reshape(*x.shape[:2], -1), f"{name}.o")

    def _position_bias(self, name: str, length: int) -> jax.Array:
        """The decoder's also hides later tokens."""
        table = self.weights[f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        ahead = np.arange(length) - np.arange(length)[:, None]
        if name == "encoder":
            half = len(table) // 2
            buckets, hidden = self._buckets(abs(ahead), half) + half * (ahead > 0), 0
        else:
            buckets, hidden = (
                self._buckets(np.maximum(-ahead, 0), len(table)),
                (ahead > 0) * _HIDDEN,
            )
        # A product, as a gather's gradient is a slow scatter.
        bias = jnp.einsum("qkb,bh->hqk", jax.nn.one_hot(buckets, len(table)), table)
        return (bias + hidden).astype(self.dtype)

    def _buckets(self, distances: np.ndarray, number: int) -> np.ndarray:
        """Half of them hold one distance each, and the rest grow geometrically."""
        exact, farthest = number // 2, self.config.relative_attention_max_distance
        along = np.log2(np.maximum(distances, 1) / exact) / np.log2(farthest / exact)
        far = np.minimum(exact + (along * (number - exact)).astype(int), number - 1)
        return np.where(distances < exact, distances, far)

    def _linear(self, x: jax.Array, name: str) -> jax.Array:
        return linear(x, self.weights[f"{name}.weight"])

    def _norm(self, x: jax.Array, owner: str, name: str = "layer_norm") -> jax.Array:
        return rms_norm(x, self.weights[f"{owner}.{name}.weight"], self.config.layer_norm_epsilon)
