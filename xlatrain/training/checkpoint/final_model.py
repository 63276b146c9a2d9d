"""The trained model as a state dict: for the run's final files, and for callbacks."""

import json
from functools import partial

import torch

from xlatrain.compiled.state import PackedState, Packing
from xlatrain.models.files import write_adapter_files, write_extras
from xlatrain.runs.folder import TRAINED, WEIGHTS
from xlatrain.runs.tensor_files import in_file_order
from xlatrain.runs.weights import BASE, STEP, save_weights
from xlatrain.sharding.deferred import Deferred, loaded
from xlatrain.sharding.shards import Shards, join
from xlatrain.training.build import Inputs
from xlatrain.training.history import Diverged
from xlatrain.training.state import state_dict_of
from xlatrain.trees import Named
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job


def stored_groups(inputs: Inputs) -> tuple[str, ...]:
    """The groups of parameters that files hold. An adapter's base stays in its own files."""
    return ("weights",) if inputs.base else ("weights", "frozen")


def require_finite(worker: Worker, weights: Named, step: int) -> None:
    """The last loss was computed before its update, so it can be finite when these are not."""

    def is_finite(weight: torch.Tensor | Shards) -> bool:
        parts = weight.held.values() if isinstance(weight, Shards) else [weight]
        return all(torch.isfinite(loaded(part)).all() for part in parts)

    mine = next((name for name, weight in weights.items() if not is_finite(weight)), None)
    # Only one process may hold the shard, and all must stop.
    if name := next(filter(None, worker.in_lockstep(mine)), None):
        raise Diverged(f"{name} became NaN or infinite by step {step}")


class ModelWriter:
    """Downloads a merged model, and joins its shards on the master."""

    def __init__(self, worker: Worker, job: Job, inputs: Inputs, packing: Packing) -> None:
        assert job.folder
        self._worker, self._inputs, self._packing = worker, inputs, packing
        self._folder, self._section = job.folder, job.recipe.model
        self._stored, self._writes = stored_groups(inputs), worker.downloads_state

    def save(self, model: PackedState, step: int) -> None:
        """Write the final weights; every core calls this."""
        cpu_model, data = self._inputs.cpu_model, self._inputs.data
        base, classes = self._inputs.base, data.classes
        if not self._writes:
            return
        with self._worker.long_phase("saving"):
            weights, name = in_file_order(self._deferred_state_dict(model, step)), WEIGHTS
            if not self._worker.is_master:
                for tensor in weights.values():
                    loaded(tensor)  # It sends this host's shards, as the master comes to them.
                return
            metadata = {STEP: str(step)} | ({"classes": json.dumps(classes)} if classes else {})
            if base:
                weights, name = {key: loaded(t) for key, t in weights.items()}, TRAINED
                metadata[BASE] = json.dumps(base.reference())
                write_adapter_files(cpu_model, weights, self._section, self._folder)
            whole = None if base else cpu_model
            write_extras(whole, data.tokenizer, classes, self._folder)
            save_weights(self._folder, name, weights, metadata, self._worker.link.beat)

    def state_dict(self, model: PackedState, step: int) -> Named | None:
        """Without an adapter's base. Only the master gets it, but every core calls this."""
        if not self._writes:
            return None
        weights = {name: loaded(t) for name, t in self._deferred_state_dict(model, step).items()}
        return weights if self._worker.is_master else None

    def _deferred_state_dict(self, model: PackedState, step: int) -> Named:
        """Reading a split tensor joins it on the master, so all hosts must read them in step."""

        def joined(mine: Shards) -> torch.Tensor:
            return join(self._worker.all_gather.to_master(mine.loaded()))

        named = self._packing.download(model.only(*self._stored, "buffers"), deferred=True)
        require_finite(self._worker, named.weights, step)
        values = named.weights | named.frozen | named.buffers
        for name, value in values.items():
            if isinstance(value, Shards):
                values[name] = Deferred(value.shape, value.dtype, partial(joined, value))
        return state_dict_of(self._inputs.cpu_model, values)
