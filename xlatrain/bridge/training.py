"""`Trainer.train` with its steps on the cores.

To transformers, the cores look like one device whose batch is a *round*: a batch for each core.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from transformers.trainer_pt_utils import find_batch_size

from xlatrain.bridge.attributes import replaced
from xlatrain.bridge.neftune import width_of
from xlatrain.bridge.optimizer import unwrapped
from xlatrain.bridge.sampling import sample_batches
from xlatrain.bridge.session import Session, TrainingData
from xlatrain.bridge.trainers.base import Inputs
from xlatrain.data.loading.batches import groups
from xlatrain.errors import InputError
from xlatrain.trees import signature_of
from xlatrain.worker.events import Record
from xlatrain.worker.requests import Collated

Method = Callable[..., Any]
# The trainer's methods that `Training` stands in for. Each is given the original first.
_REPLACED = (
    *("get_train_dataloader", "get_total_train_batch_size", "get_batch_samples", "training_step"),
    *("floating_point_ops", "log", "_track_num_input_tokens", "_clip_grad_norm", "_get_grad_norm"),
    *("_prepare_for_training", "_maybe_log_save_evaluate", "_save_optimizer_and_scheduler"),
    *("_save_checkpoint", "_finalize_training"),
)


class Rounds:
    """The script's data loader, with its batches in lists of `width`. The last may be shorter."""

    def __init__(self, loader: Any, width: int) -> None:
        self.loader, self.width = loader, width
        self._drops_last = getattr(loader.batch_sampler, "drop_last", False)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.loader), self.width)
        return whole + bool(rest and not self._drops_last)

    def __iter__(self) -> Iterator[list[Inputs]]:
        rounds = groups(self.loader, self.width)
        return (one for one in rounds if len(one) == self.width or not self._drops_last)


class Training:
    """Stands in for those of a trainer's methods that touch a batch or a gradient."""

    def __init__(self, session: Session) -> None:
        self._session, self._trainer = session, session.trainer
        session.support.check(self._trainer, for_training=True)
        self._exits = ExitStack()
        # The step that is being gathered: its rounds, and its count of labels.
        self._rounds: list[list[Inputs]] = []
        self._items: torch.Tensor | None = None
        self._grad_norm: float | None = None
        self._flops: dict[Any, int] = {}
        self._signal: int | None = None
        self._saved_step: int | None = None
        # The optimizer whose `step` is replaced.
        self._optimizer: Any = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer, session = self._trainer, self._session
        methods = {
            name: partial(getattr(self, name.removeprefix("_")), getattr(trainer, name))
            for name in _REPLACED
        }
        session.hidden |= methods.keys()
        with replaced(trainer, **methods), self._stopping_on_signals(), self._exits:
            try:
                yield
            finally:
                self._end()

    def get_train_dataloader(self, original: Method) -> Rounds:
        """Under spmd and fsdp the cores share one batch, which is that much larger."""
        hardware, trainer = self._session.hardware, self._trainer
        self._batch_size = size = trainer._train_batch_size * hardware.cores // hardware.replicas
        with replaced(trainer, _train_batch_size=size):
            loader = original()
        if hardware.is_spmd and getattr(loader, "total_batch_size", loader.batch_size) != size:
            raise InputError(
                "Under spmd and fsdp, get_train_dataloader makes the batch of all cores. Give its "
                "DataLoader batch_size=self._train_batch_size."
            )
        return Rounds(loader, hardware.replicas)

    def get_total_train_batch_size(self, original: Method, args: Any) -> int:
        return original(args) * self._session.hardware.cores

    def prepare_for_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        trainer, session = self._trainer, self._session
        session.close()
        model, loader = original(*args, **kwargs)
        trainer.callback_handler.train_dataloader = loader.loader
        data = trainer.train_dataset
        sample = partial(sample_batches, loader, self._batch_size, self._as_a_step)
        examples = len(data) if hasattr(data, "__len__") else None
        session.training = TrainingData(examples, sample, self._on_record)
        return model, loader

    def get_batch_samples(
        self, original: Method, rounds: Iterator[list[Inputs]], count: int, device: torch.device
    ) -> tuple[list[list[Inputs]], torch.Tensor | None]:
        width = self._session.hardware.replicas
        batches, items = original(chain.from_iterable(rounds), count * width, device)
        return list(groups(batches, width)), items

    def training_step(
        self, _: Method, model: Any, batches: list[Inputs], items: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Keep the round for the optimizer's step. Its loss comes back with that step's record."""
        if not model.training:
            model.train()
        self._rounds.append(list(map(self._trainer._prepare_inputs, batches)))
        self._items = items
        return torch.zeros(())

    def floating_point_ops(self, original: Method, batches: list[Inputs]) -> int:
        total = 0
        for inputs in batches:  # transformers would count the parameters again for each.
            if (shapes := signature_of(dict(inputs)).tensors) not in self._flops:
                self._flops[shapes] = original(inputs)
            total += self._flops[shapes]
        return total

    def track_num_input_tokens(self, original: Method, batches: list[Inputs]) -> None:
        for inputs in batches:
            original(inputs)

    def clip_grad_norm(self, *_: Any, **__: Any) -> None:
        """The cores clip, and their records have the norm."""

    def get_grad_norm(self, *_: Any, **__: Any) -> None:
        """The last call before the optimizer's step. A callback may have made a new optimizer."""
        if self._optimizer is not (optimizer := self._trainer.optimizer):
            self._optimizer, step = optimizer, partial(self._step)
            vars(step)["_wrapped_by_lr_sched"] = True  # Or a new scheduler would wrap it.
            self._exits.enter_context(replaced(optimizer, step=step))

    def maybe_log_save_evaluate(
        self, original: Method, loss: torch.Tensor, _: Any, model: Any, *args: Any, **kwargs: Any
    ) -> None:
        trainer, control = self._trainer, self._trainer.control
        if control.should_log or control.should_evaluate or control.should_save or self._signal:
            self._session.flush()
        original(loss, self._grad_norm, model, *args, **kwargs)
        if self._signal:
            if trainer.args.save_strategy != "no":
                # A kill may follow, and would spoil a checkpoint that is being written again.
                if (step := trainer.state.global_step) != self._saved_step:
                    trainer._save_checkpoint(model, trainer._trial)
                print(f"Saved step {step}. To resume, call train(resume_from_checkpoint=True).")
            raise _as_exception(self._signal)

    def log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logged = self._session.logged
            logs.update(
                {name: fmean(values) for name, values in logged.items() if name not in logs}
            )
            logged.clear()
        original(logs, *args, **kwargs)

    def save_optimizer_and_scheduler(self, original: Method, *args: Any, **kwargs: Any) -> None:
        mirror = self._session.optimizer_mirror
        with mirror.reading() if mirror else nullcontext():
            original(*args, **kwargs)

    def save_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._saved_step = self._trainer.state.global_step

    def finalize_training(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        self._end()
        return original(*args, **kwargs)

    def _end(self) -> None:
        try:
            self._session.close()
        finally:
            self._session.training = None

    def _step(self) -> None:
        """In place of the optimizer's `step`: launch the whole step on the cores."""
        trainer, session = self._trainer, self._session
        batches, self._rounds = self._weighed(self._rounds, self._items), []
        width = session.hardware.replicas
        session.train([batches[core::width] for core in range(width)], int(trainer.state.epoch))
        # Or a scheduler would warn that it was stepped first.
        trainer.optimizer._opt_called = unwrapped(trainer.optimizer)._opt_called = True

    def _as_a_step(self, inputs: Inputs) -> Any:
        """A batch as the cores would get it, if it were all of a step."""
        items = self._trainer._get_num_items_in_batch([inputs], self._trainer.args.device)
        return self._weighed([[inputs]], items)[0].examples

    def _weighed(self, rounds: list[list[Inputs]], items: torch.Tensor | None) -> list[Collated]:
        """The step's batches, each with what makes the cores' mean equal one device's loss.

        A round's loss is the mean of its batches' losses, weighed by their `share` of its rows. A
        mean over labels is weighed by its part of the `round_count` of them. A loss that divides by
        `num_items_in_batch` is given its share of that, which cancels the weight.

        A short step is filled up with batches that weigh nothing.
        """
        trainer, width = self._trainer, self._session.hardware.replicas
        step = {
            **self._session.position(),
            "rounds": float(len(rounds)),
            "scale": float(len(rounds) if self._adds_up_rounds(items) else 1),
        }
        weighed: list[Collated] = []
        for batches in rounds:
            rows = [find_batch_size(inputs) or 1 for inputs in batches]
            labels = torch.cat(list(map(self._labels, batches)))
            counts = {
                "round_count": float(len(labels) or sum(rows)),
                "round_by_class": self._by_class(labels),
            }
            for inputs, size in zip(batches, rows, strict=True):
                share = size / sum(rows)
                numbers = {
                    "share": share,
                    "width": width_of(inputs),
                    "num_items_in_batch": None if items is None else float(items) * share,
                }
                weighed.append(Collated({"inputs": dict(inputs)} | step | counts | numbers, size))
            weighed += [_weightless(weighed[0])] * (width - len(batches))
        missing = trainer.args.gradient_accumulation_steps * width - len(weighed)
        return weighed + [_weightless(weighed[0])] * missing

    def _adds_up_rounds(self, items: torch.Tensor | None) -> bool:
        """Whether transformers adds the rounds' losses up, where otherwise it takes their mean."""
        trainer = self._trainer
        if trainer.loss_is_scaled_for_ga is not None:
            return trainer.loss_is_scaled_for_ga
        is_given_items = trainer.model_accepts_loss_kwargs and items is not None
        return is_given_items or trainer.compute_loss_func is not None

    def _labels(self, inputs: Inputs) -> torch.Tensor:
        """Those that a cross entropy would count."""
        labels = inputs.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return torch.zeros(0, dtype=torch.int64)
        labels = labels[..., 1:] if self._trainer._loss_shifts_labels else labels
        return labels[labels >= 0].long()

    def _by_class(self, labels: torch.Tensor) -> torch.Tensor:
        classes = getattr(getattr(self._trainer.model, "config", None), "num_labels", None) or 1
        return labels.bincount(minlength=classes)[:classes].float()

    def _on_record(self, record: Record) -> None:
        metrics = {name.removeprefix("train_"): value for name, value in record.items()}
        self._trainer._tr_loss += metrics.get("loss", 0.0)
        self._grad_norm = metrics.get("grad_norm")
        rounds = self._trainer.args.gradient_accumulation_steps
        self._session.record("train", metrics, rounds * self._session.hardware.replicas)

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """The first signal stops the run after its step, with a checkpoint. Ctrl-C again: now."""

        def stop(number: int, _: Any) -> None:
            if self._grad_norm is None or (self._signal and number == signal.SIGINT):
                raise _as_exception(number)
            self._signal = number

        numbers = [signal.SIGINT]
        if not callable(signal.getsignal(signal.SIGTERM)):  # The script's own handler stays.
            numbers.append(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        previous = {number: signal.signal(number, stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)


def _weightless(batch: Collated) -> Collated:
    return Collated(batch.examples | {"share": 0.0}, batch.rows)


def _as_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
