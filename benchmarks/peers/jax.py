"""The MLP in JAX, as the limit: the data is on the device, and a whole lap is one `lax.scan`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torch import nn

from benchmarks.meters import Lap
from benchmarks.workloads import LR, MOMENTUM, Workload

Layers = list[tuple[jax.Array, jax.Array]]
State = tuple[Layers, Layers]


def train(workload: Workload, steps: int, lap: Lap) -> None:
    layers = [
        (jnp.array(layer.weight.detach().numpy().T), jnp.array(layer.bias.detach().numpy()))
        for layer in workload.model().children()
        if isinstance(layer, nn.Linear)
    ]
    state = layers, jax.tree.map(jnp.zeros_like, layers)
    images, labels = workload.data()
    size = workload.batch_size
    inputs = jnp.array(images.flatten(1).unflatten(0, (-1, size)).numpy())
    targets = jnp.array(labels.view(-1, size).int().numpy())
    order = jnp.arange(steps) % len(targets)

    state = jax.block_until_ready(_run(state, inputs, targets, order))
    while lap():
        state = jax.block_until_ready(_run(state, inputs, targets, order))


@partial(jax.jit, donate_argnums=0)
def _run(state: State, inputs: jax.Array, targets: jax.Array, order: jax.Array) -> State:
    def step(state: State, batch: jax.Array) -> tuple[State, Any]:
        layers, velocity = state
        gradients = jax.grad(_loss)(layers, inputs[batch], targets[batch])
        velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
        return (jax.tree.map(lambda w, v: w - LR * v, layers, velocity), velocity), None

    return jax.lax.scan(step, state, order)[0]


def _loss(layers: Layers, x: jax.Array, labels: jax.Array) -> jax.Array:
    *hidden, (head, head_bias) = layers
    for weight, bias in hidden:
        x = jax.nn.relu(x @ weight + bias)
    scores = jax.nn.log_softmax(x @ head + head_bias)
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()
