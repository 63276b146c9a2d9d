"""What a run tells the caller before its first step."""

from typing import Any

import torch

from xlatrain.compiled.state import PackedState
from xlatrain.data.loading.base import BatchSource
from xlatrain.data.sources.predicting import data_facts
from xlatrain.models.quantized_layers import count_parameters
from xlatrain.recipe.schema import Recipe
from xlatrain.reporting.wording import describe_bytes
from xlatrain.sharding.mesh import Mesh
from xlatrain.training.build import Inputs
from xlatrain.training.history import History
from xlatrain.training.step.executions import ExecutionPolicy
from xlatrain.trees import flatten
from xlatrain.worker.events import Started
from xlatrain.worker.identity import Worker

_CPU_CORES = {"torch_xla": "CPU XLA", "torch_tpu": "CPU TorchTPU", "torch": "CPU"}


def announce(
    worker: Worker,
    recipe: Recipe,
    inputs: Inputs,
    total_steps: int | None,
    mesh: Mesh | None,
    feed: BatchSource,
    history: History,
    state: PackedState,
) -> None:
    """Send the caller the `Started` event, and print what trains where."""
    hardware, weights = worker.hardware, list(inputs.cpu_model.parameters())
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    facts: dict[str, Any] = {
        "backend": hardware.backend,
        "device": hardware.device,
        "cores": hardware.cores,
        "global_batch_size": feed.share.global_batch_size,
        "total_steps": total_steps,
        "resumed_from_step": history.steps_read,
        "parameters": count_parameters(inputs.cpu_model),
        "trained_parameters": trained,
        "train_examples": feed.examples,
        "state_bytes": worker.backend.bytes_on_core(flatten(state)[1]),
        "classes": inputs.data.classes,
        "test_split": inputs.data.test_split,
        "model_facts": inputs.model_facts,
        "data_facts": data_facts(inputs.data, recipe.data) if worker.leads_host else None,
        "label_columns": inputs.data.label_columns,
    }
    worker.tell(Started(facts, history.records))
    examples = "a stream of" if feed.examples is None else f"{feed.examples:,}"
    where = " kept on the device" if feed.table else ""
    device = "TPU" if hardware.device == "tpu" else _CPU_CORES[hardware.backend]
    hosts = f" of {hardware.hosts} hosts" if hardware.hosts > 1 else ""
    worker.print(
        f"Training {trained:,} parameters on {hardware.cores} {device} "
        f"core{'s' * (hardware.cores > 1)}{hosts}, with {examples} examples{where}.\n"
        f"Global batch {facts['global_batch_size']:,}; steps per execution: "
        f"{ExecutionPolicy(recipe).describe(feed.capacity)}.\n"
        f"Compute in {recipe.precision}, all-reduce in {recipe.reduce_dtype}; weights, "
        "optimizer state, loss and metrics in fp32."
    )
    if frozen := [weight for weight in weights if not weight.requires_grad]:
        worker.print(_describe_frozen(frozen, facts["parameters"] - trained, recipe))
    if mesh:
        axes = " x ".join(f"{axis} {size}" for axis, size in mesh.axes)
        whole = describe_bytes(sum(tensor.nbytes for group in state for tensor in group))
        worker.print(
            f"{recipe.parallel} over a mesh of {axes}. Each core holds "
            f"{describe_bytes(facts['state_bytes'])} of the {whole} of weights and state."
        )
    for line in inputs.modes:
        worker.print(line)
    if history.steps_read:
        worker.print(f"Resuming from step {history.steps_read}.")


def _describe_frozen(weights: list[torch.nn.Parameter], count: int, recipe: Recipe) -> str:
    size = describe_bytes(sum(weight.nbytes for weight in weights))
    in_bf16 = sum(w.numel() for w in weights if w.dtype == torch.bfloat16)
    held = f"and held in {'bf16' if 2 * in_bf16 > count else 'fp32'}"
    if recipe.model.is_quantized:
        held = f"with their linear layers in {recipe.model.frozen_dtype}"
    return f"{count:,} more parameters are frozen, {held} ({size})."
