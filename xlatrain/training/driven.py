"""A run that the caller drives: it sends each step's batches, and asks for what it needs.

`patch_transformers` works this way. The caller then decides when to evaluate, save and stop.
"""

import copy
import pickle
import secrets
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.connection import Listener
from typing import Any

import numpy as np
import torch

from xlatrain.compiled.asserts import raise_if_failed
from xlatrain.compiled.function import CompiledFunction
from xlatrain.compiled.state import NamedState, PackedState, TrainState
from xlatrain.data.loading.batches import Fetcher, FlatBatch
from xlatrain.data.loading.chunks import gather_chunks
from xlatrain.data.loading.padding import Padding
from xlatrain.data.loading.ragged import Sample
from xlatrain.data.splits import Collate
from xlatrain.generation.decoder import Decoder
from xlatrain.optim.schedules import Steps, Values
from xlatrain.runs.checkpoints import Checkpoint
from xlatrain.sharding.shards import Shards, join
from xlatrain.training.agreement import Proposal
from xlatrain.training.build import Inputs, build
from xlatrain.training.checkpoint.checkpointing import Start
from xlatrain.training.evaluation.answering.generator import decoder_for
from xlatrain.training.history import History
from xlatrain.training.lockstep import take_turns
from xlatrain.training.loop import Loop
from xlatrain.training.padding.finding import padding_for
from xlatrain.training.progress import Position
from xlatrain.training.step.batches import Batch, DeviceChunk
from xlatrain.training.step.compiler import StepCompiler
from xlatrain.training.step.forward import Forward
from xlatrain.trees import Named, flatten, map_tensors, signature_of
from xlatrain.worker import requests
from xlatrain.worker.all_gather import free_address
from xlatrain.worker.events import Listening, Record
from xlatrain.worker.identity import Worker
from xlatrain.worker.job import Job

_BEAT_SECONDS = 0.2


def map_fn(worker: Worker, job: Job) -> dict[str, Any]:
    if not job.takes_steps:
        _, inputs, forward, _, compiler = build(worker, job, None)
        model, state = _Model(worker, job, inputs, forward, compiler), inputs.initial_state()
        packed, caller = compiler.packing.upload(state), _Caller(worker)
        for request in caller:
            if isinstance(request, requests.Upload):
                packed = model.replaced(packed, request.tensors)
            caller.reply(model.answer(request, packed))
        return {}
    loop = DrivenLoop(worker, job)
    with worker.clock.during("host"):
        for execution in loop.executions(loop.chunks()):
            loop.train(execution)
    return loop.outcome()


class DrivenLoop(Loop):
    """The loop, with its batches and its optimizer's settings from the caller."""

    def __init__(self, worker: Worker, job: Job) -> None:
        assert job.beginning
        self._beginning = job.beginning
        super().__init__(worker, job)
        self._model = _Model(worker, job, self._inputs, self._step.forward, self._step.compiler)
        # Each step's settings.
        self._settings: list[list[float]] = []
        self._optimizer.curves = {
            setting: partial(self._curve, column)
            for column, setting in enumerate(self._beginning.settings)
        }
        self._records_sent = 0

    def chunks(self) -> Iterator[DeviceChunk]:
        """Yield each step that the caller sends, and answer its other requests in between."""
        caller = _Caller(self._worker)
        for request in caller:
            if isinstance(request, requests.Train):
                yield self._chunk(request)
                self._log.flush_if_due(self._at.step)
                caller.reply(self._new_records())
            else:
                caller.reply(self._answer(request))
        for hook in self._hooks:
            hook.finish()

    def _start(self, checkpoint: Checkpoint | None) -> Start:
        (self._optimizer,) = self._step.update.optimizers
        self._feed.examples = self._beginning.examples
        state, step = super()._start(None).state, self._beginning.step
        slots = dict(state.optimizer)
        for name, entry in self._beginning.optimizer.items():
            held = self._optimizer.optimizer.state[self._optimizer.weights[name]]
            for key, value in entry.items():
                if (slot := f"{name}/{key}") in slots:
                    slots[slot] = torch.as_tensor(value, dtype=slots[slot].dtype)
                else:  # The optimizer is retraced, and keeps this itself.
                    held[key] = self._worker.backend.upload(value)
        history = History(self._worker, self._job.recipe.log_every, step)
        return Start(state._replace(optimizer=slots), Position(step), history)

    def _is_finished(self) -> bool:
        return False

    def _propose(self, chunk: DeviceChunk, row: int) -> Proposal:
        return super()._propose(chunk, row)._replace(requests=set())  # The caller stops and saves.

    def _curve(self, column: int, steps: Steps) -> Values:
        rows = np.maximum(steps - self._beginning.step, 0)
        return np.array([self._settings[row][column] for row in rows])

    def _chunk(self, request: requests.Train) -> DeviceChunk:
        self._settings.append(request.settings)
        self._at.epoch, self._step.seed = request.epoch, request.seed
        trees, padding = list(map(_as_batch, request.batches)), self._feed.padding
        if padding and (lengths := padding.bucket(trees)):
            trees = [padding.padded(tree, lengths) for tree in trees]
        batches = [FlatBatch(*flatten(tree), size=len(tree["indices"])) for tree in trees]
        (chunk,) = gather_chunks([batches], 1, batches[0].size, bool)
        on_device = DeviceChunk(replace(chunk, ends_epoch=False), self._feed, self._placement)
        on_device.parts = on_device.upload_parts()
        on_device.scalars = self._worker.backend.upload(self._step.scalars(self._at.step, 1))
        return on_device

    def _new_records(self) -> list[Record]:
        records = self._history.records[self._records_sent :]
        self._records_sent += len(records)
        return records

    def _answer(self, request: Any) -> Any:
        match request:
            case requests.Flush():
                self._log.flush()
                return self._new_records()
            case requests.FindPadding(sample, None):
                arguments = self._worker, self._job.recipe, self._inputs, self._step.update
                batches = self._step.forward.batches_in_step
                self._feed.padding = padding_for(*arguments, lambda: sample, batches)
                return self._feed.padding
            case requests.Upload(tensors):
                self._state = self._model.replaced(self._state, tensors)
                self._evaluated = None
                return None
            case requests.Download(of_optimizer=True):
                return self._optimizer_state() if self._worker.downloads_state else None
        with self._worker.clock.during("evaluating"):
            if self._evaluated is None:
                self._evaluated = self._merger.model(self._state, self._at.step, final=False)
            return self._model.answer(request, self._evaluated)

    def _optimizer_state(self) -> requests.OptimizerState | None:
        slots, held = self._model.download(self._state.only("optimizer")), self._optimizer
        if not self._worker.is_master:
            return None
        download = self._worker.backend.download
        return {
            name: {
                key: slots[f"{name}/{key}"] if f"{name}/{key}" in slots else download(value)
                for key, value in held.optimizer.state.get(weight, {}).items()
            }
            for name, weight in held.weights.items()
        }


class _Model:
    """Answers the requests that need no optimizer."""

    def __init__(
        self, worker: Worker, job: Job, inputs: Inputs, forward: Forward, compiler: StepCompiler
    ) -> None:
        assert forward.objective
        self._worker, self._forward, self._compiler = worker, forward, compiler
        self._objective: Any = forward.objective.users_code
        self._recipe, self._inputs, self._packing = job.recipe, inputs, compiler.packing
        self._functions: dict[tuple[Any, ...], CompiledFunction] = {}

    def answer(self, request: Any, state: PackedState) -> Any:
        match request:
            case requests.FindPadding(sample, tuple(options)):
                return self._find_padding(sample, options)
            case requests.Predict() | requests.Generate() | requests.Idle():
                return self._in_turn(state.of_model(), request)
            case requests.Download() if self._worker.downloads_state:
                tensors = self.download(state.only("weights", "buffers"))
                return tensors if self._worker.is_master else None
            case requests.Inspect():
                return self._worker.backend.download(self._objective.changes())
            case requests.Assign(pickled):
                if is_retraced := self._forward.python_state.may_change:
                    self._objective.assign(pickle.loads(pickled))
                return is_retraced
        return None

    def download(self, state: PackedState, to_all: bool = False) -> Named:
        """Split tensors are joined on the master alone, unless they go `to_all`."""
        gather = self._worker.all_gather if to_all else self._worker.all_gather.to_master
        with self._worker.long_phase("saving"):
            return {
                # A view would be sent with all of its storage.
                name: join(gather(value)) if isinstance(value, Shards) else value.clone()
                for group in self._packing.download(state)
                for name, value in group.items()
            }

    def replaced(self, state: PackedState, tensors: Named) -> PackedState:
        held = self.download(state.of_model(), to_all=True)
        held |= {name: tensor.to(held[name].dtype) for name, tensor in tensors.items()}
        groups = self._packing.unpack(state.of_model())
        named = TrainState(*({name: held[name] for name in group} for group in groups))
        return state.updated(self._packing.upload(named))

    @cached_property
    def _decoder(self) -> Decoder:
        return decoder_for(self._worker, self._forward, self._compiler)

    def _find_padding(self, sample: Sample, options: tuple[Any, ...]) -> Padding | None:
        objective = copy.deepcopy(self._objective)  # The trial must leave no trace in this core's.

        def keep(model: torch.nn.Module, _: Any, batch: Batch) -> Any:
            return objective.predict(model, batch["examples"], *options)

        return padding_for(self._worker, self._recipe, self._inputs, None, lambda: sample, 1, keep)

    def _in_turn(self, state: PackedState, request: Any) -> Any:
        """Run the model for `request`, and for other cores that need this one's shards."""
        own, reply = [] if isinstance(request, requests.Idle) else [request], None
        for asked, is_mine in take_turns(self._worker, own, _program_of):
            run = self._predict if isinstance(asked, requests.Predict) else self._generate
            found = run(state, asked)
            reply = found if is_mine else reply
        return reply

    def _generate(self, state: PackedState, request: Any) -> Any:
        prompts, worker = request.prompts, self._worker
        width = max(worker.in_lockstep(prompts.values.shape[1]))
        with worker.patiently("generating"):
            return self._decoder(
                state, prompts, request.settings, request.seeds, request.rows, width
            )

    def _predict(self, state: PackedState, request: requests.Predict) -> Any:
        batch, options, padding = _as_batch(request.batch), request.options, request.padding
        if options not in self._functions:
            predict = partial(_predicted, self._forward, self._objective.predict, options)
            self._functions[options] = self._compiler.function("Evaluation", predict)
        added = None
        if padding and (needed := padding.lengths(batch)):
            lengths = padding.holding(self._worker.in_lockstep(needed))
            batch, added = padding.padded(batch, lengths), padding.added(batch, lengths)
        on_device = self._packing.placement.upload_batches(batch, 0, request.batch.rows, False)
        _, result = self._functions[options](signature_of(batch), request.seed, state, on_device)
        asserts, output = self._worker.backend.download(result)
        raise_if_failed(asserts)
        return map_tensors(torch.clone, padding.unpadded(output, added) if added else output)


def _program_of(request: requests.Predict | requests.Generate) -> Hashable:
    """Equal for requests that one program answers, once they are padded alike."""
    if isinstance(request, requests.Generate):
        return request.settings, request.rows, request.prompts.positions
    batch, padding = _as_batch(request.batch), request.padding
    can_pad = padding and padding.lengths(batch)
    return request.options, padding.form(batch) if can_pad else signature_of(batch)


def _predicted(
    forward: Forward,
    predict: Callable[..., Any],
    options: tuple[Any, ...],
    state: NamedState,
    batch: Batch,
) -> tuple[NamedState, Any]:
    with forward.generating(state, len(batch["indices"])) as asserts:
        output = predict(forward.model.module, forward.examples(batch, None), *options)
        return state.only(), forward.model.placement.pin_whole((dict(asserts), output))


def _as_batch(batch: requests.Collated) -> Batch:
    fetcher = Fetcher(None, Collate.shared(lambda _: batch.examples), seed=0)
    return fetcher.batch(0, list(range(batch.rows)), []).tree


class _Caller:
    """This worker's own line to the caller. Cores on threads would share a `Link`'s answers."""

    def __init__(self, worker: Worker) -> None:
        self._worker, address, key = worker, str(free_address()), secrets.token_bytes(32)
        with Listener(address, authkey=key) as listener:
            worker.link.send(Listening(worker.ordinal, address, key))
            self._connection = listener.accept()

    def __iter__(self) -> Iterator[Any]:
        """Yield requests until the caller sends None."""
        worker = self._worker
        while True:
            with worker.clock.waiting_for("data"):
                while not self._connection.poll(_BEAT_SECONDS):
                    if worker.is_master:  # The script may take its time.
                        worker.tick()
                request = requests.receive(self._connection)
            if request is None:
                return
            yield request
            worker.tick()
            if not isinstance(request, requests.Train):
                worker.all_gather(None)  # Or an idle master would hide a core that hangs.

    def reply(self, value: Any) -> None:
        requests.send(self._connection, value)
