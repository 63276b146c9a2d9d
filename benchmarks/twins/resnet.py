"""torchvision's bottleneck ResNets, channels last, with only the statistics in fp32."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.twins.layers import linear
from benchmarks.twins.training import Arrays

_MOMENTUM, _EPS = 0.1, 1e-5


def channels_last(weights: Arrays) -> Arrays:
    return {n: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for n, w in weights.items()}


def loss(weights: Arrays, buffers: Arrays, batch: Arrays, _: Any, dtype: str = "bfloat16") -> Any:
    """Of bytes, with `channels_last` weights. It also gives the new running statistics."""
    buffers = dict(buffers)

    def unit(x: jax.Array, convolution: str, norm: str, stride: int = 1) -> jax.Array:
        kernel = weights[f"{convolution}.weight"].astype(dtype)
        margins, axes = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride, stride), margins, None, None, axes)
        wide = x.astype("float32")
        mean = wide.mean((0, 1, 2))
        variance = jnp.maximum((wide**2).mean((0, 1, 2)) - mean**2, 0)
        for name, new in ((f"{norm}.running_mean", mean), (f"{norm}.running_var", variance)):
            buffers[name] += _MOMENTUM * (new - buffers[name])
        scale = weights[f"{norm}.weight"] * jax.lax.rsqrt(variance + _EPS)
        return ((wide - mean) * scale + weights[f"{norm}.bias"]).astype(dtype)

    x = jax.nn.relu(unit((batch["images"] / 255).astype(dtype), "conv1", "bn1", 2))
    margins = (0, 0), (1, 1), (1, 1), (0, 0)
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), margins)
    for block in sorted(n.removesuffix(".conv3.weight") for n in weights if ".conv3." in n):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        h = jax.nn.relu(unit(x, f"{block}.conv1", f"{block}.bn1"))
        h = jax.nn.relu(unit(h, f"{block}.conv2", f"{block}.bn2", stride))
        if block.endswith(".0"):
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = jax.nn.relu(x + unit(h, f"{block}.conv3", f"{block}.bn3"))
    logits = linear(x.mean((1, 2)), weights["fc.weight"]).astype("float32") + weights["fc.bias"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean(), buffers
