"""`Trainer.evaluation_loop` with its prediction steps on the cores, a batch on each at a time."""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from transformers.trainer_pt_utils import find_batch_size

from xlatrain.bridge.attributes import replaced
from xlatrain.bridge.sampling import sample_batches
from xlatrain.bridge.seeds import script_seed
from xlatrain.bridge.session import Session
from xlatrain.bridge.trainers.base import Inputs, Prediction
from xlatrain.data.loading.batches import groups
from xlatrain.seeding import Purpose
from xlatrain.worker.requests import Collated, FindPadding, Predict


def evaluation_loop(
    original: Callable[..., Any],
    session: Session,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    ignore_keys: list[str] | None = None,
    metric_key_prefix: str = "eval",
) -> Any:
    """Run transformers' own loop, over batches whose results the cores have just computed."""
    trainer = session.trainer
    if (is_loss_only := prediction_loss_only) is None:
        is_loss_only = trainer.args.prediction_loss_only
    predictor = Predictor(session, dataloader, is_loss_only, ignore_keys, metric_key_prefix)
    found = original(trainer, predictor, description, is_loss_only, ignore_keys, metric_key_prefix)
    trainer.callback_handler.eval_dataloader = dataloader  # Reading ours would run the cores.
    return found


class Predictor(DataLoaderStateMixin):
    """A data loader that reads ahead, and has `prediction_step` return what the cores found."""

    def __init__(
        self,
        session: Session,
        loader: Any,
        is_loss_only: bool,
        ignore_keys: list[str] | None,
        name: str,
    ) -> None:
        self.session, self.is_loss_only, self._loader = session, is_loss_only, loader
        self._ignored = None if ignore_keys is None else tuple(ignore_keys)
        self.batches_done = 0
        self._name, self.gradient_state = name, GradientState()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Inputs]:
        session, state = self.session, self.gradient_state
        # transformers asks accelerate whether a batch is the last, and by then ours is past it.
        read = ((inputs, state.end_of_dataloader, state.remainder) for inputs in self._loader)
        for group in groups(read, session.hardware.replicas):
            found = session.support.predict(self, [inputs for inputs, _, _ in group])
            self.batches_done += len(group)
            for (inputs, is_last, remainder), prediction in zip(group, found, strict=True):
                self.begin()
                self.end_of_dataloader, self.remainder = is_last, remainder
                try:
                    with replaced(
                        session.trainer,
                        prediction_step=lambda *_, found=prediction, **__: found,
                        preprocess_logits_for_metrics=None,  # The cores have applied it.
                    ):
                        yield inputs
                finally:
                    self.end()
        session.flush()

    def predict(self, batches: list[Inputs], is_loss_only: bool) -> list[Prediction]:
        """Run the trainer's `prediction_step` on each batch, each on its own core."""
        session, options = self.session, (is_loss_only, self._ignored)
        padding = self._padding(options)
        requests = []
        for place, one in enumerate(batches, self.batches_done):
            batch = Collated(self._complete(one), find_batch_size(one) or 1)
            requests.append(Predict(batch, options, padding, self.seed(place)))
        replies = session.ask_some(requests)
        for _, metrics in replies:
            session.record("eval", {name: float(value) for name, value in metrics.items()})
        return [prediction for prediction, _ in replies]

    def seed(self, *position: int) -> int:
        return script_seed(Purpose.EVALUATION, self.session.trainer.state.global_step, *position)

    def _complete(self, inputs: Inputs) -> dict[str, Any]:
        return {"inputs": dict(inputs), **self.session.position()}

    def _padding(self, options: tuple[Any, ...]) -> Any:
        session, key = self.session, (self._name, options)
        if key not in session.paddings:
            size = session.trainer.args.eval_batch_size
            find = FindPadding(sample_batches(self._loader, size, self._complete), options)
            session.paddings[key] = session.ask_some([find] * session.hardware.replicas)[0]
        return session.paddings[key]
