"""Llama. By default it has splash attention, recomputed layers in a scan, and a loss in chunks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, NamedSharding

from benchmarks.twins.layers import IGNORED, attention, cross_entropy, linear, rms_norm
from benchmarks.twins.training import ROWS, Arrays

_LAYER = "model.layers."
_OFFLOADED = ("input", "q", "k", "v", "o")


def stacked(weights: Arrays) -> Arrays:
    """Each weight of the layers as one array, under "layers"."""
    rest = {name: weight for name, weight in weights.items() if not name.startswith(_LAYER)}
    names = [name.removeprefix(f"{_LAYER}0.") for name in weights if name.startswith(f"{_LAYER}0.")]
    depth = (len(weights) - len(rest)) // len(names)
    layers = {n: jnp.stack([weights[f"{_LAYER}{i}.{n}"] for i in range(depth)]) for n in names}
    return rest | {"layers": layers}


@dataclass(frozen=True)
class Llama:
    """Called, it gives the loss. With `scans`, it takes `stacked` weights.

    Frozen weights come among the buffers.
    """

    # transformers' config.
    config: Any
    # That over which GSPMD splits the batch, if any.
    mesh: AbstractMesh | None = None
    dtype: str = "bfloat16"
    block: int = 1024
    loss_chunks: int = 8
    scans: bool = True
    recomputes: bool = True
    splashes: bool = True
    # LoRA's alpha / r, for the projections that have an adapter.
    lora_scale: float = 1.0
    # Keeps each layer's input and attention's projections on the host.
    offloads: bool = False
    embeds_by_product: bool = False
    # Runs the kernel as plain operations, for the CPU.
    interprets: bool = False

    def __call__(self, weights: Arrays, buffers: Arrays, batch: Arrays, _: Any) -> Any:
        weights = buffers | weights
        ids, table = batch["input_ids"], weights["model.embed_tokens.weight"]
        if self.embeds_by_product:
            x = jax.nn.one_hot(ids, len(table), dtype=self.dtype) @ table.astype(self.dtype)
        else:
            x = table[ids].astype(self.dtype)
        x = self._by_rows(x)
        policy = self.offloads and jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=(),
            names_which_can_be_offloaded=_OFFLOADED,
            offload_src="device",
            offload_dst="pinned_host",
        )
        layer = self._layer
        if self.recomputes:
            layer = jax.checkpoint(layer, prevent_cse=not self.scans, policy=policy or None)
        if self.scans:
            x, _ = jax.lax.scan(lambda x, own: (layer(x, own), None), x, weights["layers"])
        else:
            for prefix in (f"{_LAYER}{i}." for i in range(self.config.num_hidden_layers)):
                own = {
                    n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)
                }
                x = layer(x, own)
        x = rms_norm(x, weights["model.norm.weight"], self.config.rms_norm_eps)
        labels = jnp.pad(ids[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)
        head = weights.get("lm_head.weight", table)
        return cross_entropy(x, head, labels, self.loss_chunks), buffers

    def _layer(self, x: jax.Array, weights: Arrays) -> jax.Array:
        eps, width = self.config.rms_norm_eps, self.config.head_dim

        def project(x: jax.Array, name: str) -> jax.Array:
            owner = f"self_attn.{name}_proj"
            y = linear(x, weights[f"{owner}.weight"])
            if (down := weights.get(f"{owner}.lora_A.weight")) is not None:
                y += self.lora_scale * linear(linear(x, down), weights[f"{owner}.lora_B.weight"])
            return checkpoint_name(y, name)

        x = checkpoint_name(self._by_rows(x), "input")
        h = rms_norm(x, weights["input_layernorm.weight"], eps)
        q, k, v = (project(h, n).reshape(*x.shape[:2], -1, width) for n in "qkv")
        attended = self._attend(self._rotate(q, width**-0.5), self._rotate(k), v)
        x += project(attended.reshape(*x.shape[:2], -1), "o")
        h = rms_norm(x, weights["post_attention_layernorm.weight"], eps)
        gate, up = (
            self._by_rows(linear(h, weights[f"mlp.{n}_proj.weight"])) for n in ("gate", "up")
        )
        return self._by_rows(x + linear(jax.nn.silu(gate) * up, weights["mlp.down_proj.weight"]))

    def _rotate(self, x: jax.Array, scale: float = 1.0) -> jax.Array:
        _, tokens, _, width = x.shape
        rates = self.config.rope_parameters["rope_theta"] ** -(np.arange(0, width, 2) / width)
        angles = np.arange(tokens)[:, None, None] * rates
        # Tables, or XLA would compute them again for each head.
        cos, sin = ((scale * wave(angles)).astype("float32") for wave in (np.cos, np.sin))
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def _attend(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if not self.splashes:
            return attention(q, k, v, is_causal=True)
        _, tokens, heads, _ = q.shape
        sizes = splash.BlockSizes(*[min(self.block, tokens)] * 6, use_fused_bwd_kernel=True)
        mask = splash.MultiHeadMask([splash.CausalMask((tokens, tokens))] * heads)
        make = partial(splash.make_splash_mha_single_device, interpret=self.interprets)
        attend = jax.vmap(make(mask, block_sizes=sizes))
        if self.mesh:  # GSPMD cannot split a kernel by itself.
            specs = {"in_specs": ROWS, "out_specs": ROWS}
            attend = jax.shard_map(attend, mesh=self.mesh, check_vma=False, **specs)
        return attend(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)

    def _by_rows(self, x: jax.Array) -> jax.Array:
        return (
            jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, ROWS)) if self.mesh else x
        )
