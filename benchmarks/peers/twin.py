"""A transformers model's twin in JAX: one jitted step, whose state is donated."""

import itertools

import jax

from benchmarks.hf_workloads import HfWorkload
from benchmarks.meters import Lap
from benchmarks.twins.one_core import first_state, loss_of, make_step, weights_of


def train(workload: HfWorkload, steps: int, lap: Lap) -> None:
    model, batches = workload.model(), workload.batches()
    step = make_step(loss_of(model, "float32"))
    weights, frozen = jax.device_put([weights_of(model, trained) for trained in (True, False)])
    state = jax.jit(first_state)(weights)
    del model, weights

    def run(count: int) -> None:
        nonlocal state
        for batch in itertools.islice(batches, count):
            state, _ = step(state, frozen, {name: rows.numpy() for name, rows in batch.items()})
        jax.block_until_ready(state)

    run(1)
    while lap():
        run(steps)
