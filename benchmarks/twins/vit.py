"""transformers' ViT for image classification, with only the norms' statistics in fp32."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.twins.layers import attention, linear
from benchmarks.twins.training import Arrays


@dataclass(frozen=True)
class ViT:
    """Called, it gives the loss."""

    # transformers' config.
    config: Any
    dtype: str = "bfloat16"

    def __call__(self, weights: Arrays, buffers: Arrays, batch: Arrays, _: Any) -> Any:
        def dense(x: jax.Array, name: str) -> jax.Array:
            matrix = weights[f"{name}.weight"].reshape(-1, x.shape[-1])
            return linear(x, matrix) + weights[f"{name}.bias"].astype(x.dtype)

        def norm(x: jax.Array, name: str) -> jax.Array:
            x = jax.nn.standardize(x.astype("float32"), epsilon=self.config.layer_norm_eps)
            return (x * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(self.dtype)

        patches = self._patches(batch["pixel_values"].astype(self.dtype))
        x = dense(patches, "vit.embeddings.patch_embeddings.projection")
        x = jnp.concatenate([weights["vit.embeddings.cls_token"].repeat(len(x), 0), x], 1)
        x = (x + weights["vit.embeddings.position_embeddings"]).astype(self.dtype)
        by_head = *x.shape[:2], self.config.num_attention_heads, -1
        for layer in (f"vit.layers.{i}" for i in range(self.config.num_hidden_layers)):
            h = norm(x, f"{layer}.layernorm_before")
            q, k, v = (dense(h, f"{layer}.attention.{n}_proj").reshape(by_head) for n in "qkv")
            attended = attention(q * q.shape[-1] ** -0.5, k, v).reshape(x.shape)
            x += dense(attended, f"{layer}.attention.o_proj")
            h = dense(norm(x, f"{layer}.layernorm_after"), f"{layer}.mlp.fc1")
            x += dense(jax.nn.gelu(h, approximate=False), f"{layer}.mlp.fc2")
        logits = dense(norm(x[:, 0], "vit.layernorm"), "classifier").astype("float32")
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return losses.mean(), buffers

    def _patches(self, images: jax.Array) -> jax.Array:
        rows, channels, side, _ = images.shape
        size, across = self.config.patch_size, side // self.config.patch_size
        grid = images.reshape(rows, channels, across, size, across, size)
        return grid.transpose(0, 2, 4, 1, 3, 5).reshape(rows, across**2, -1)
