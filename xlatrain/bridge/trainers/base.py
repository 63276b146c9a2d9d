"""`transformers.Trainer` itself, and the places where another trainer class may differ from it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from xlatrain.bridge.arguments import TRAINING_ARGUMENTS, Fields, argument_faults, is_library
from xlatrain.errors import InputError

if TYPE_CHECKING:
    from xlatrain.bridge.evaluation import Predictor
    from xlatrain.bridge.session import Session

# A collated batch, as a trainer's methods get it.
Inputs = Mapping[str, Any]
# What `prediction_step` returns: the loss, the logits and the labels.
Prediction = tuple[Any, Any, Any]

_GRADIENT_METHODS = ("training_step", "_inner_training_loop", "_run_epoch", "_clip_grad_norm")
_GRADIENT_EVENTS = ("on_pre_optimizer_step", "on_optimizer_step")


def overrides(thing: object, name: str) -> bool:
    """Whether its method of this name is not transformers' or TRL's own."""
    owner = next((cls for cls in type(thing).__mro__ if name in vars(cls)), None)
    return name in vars(thing) or not (owner is None or is_library(owner))


class Support:
    """Tells the bridge about one trainer class."""

    fields: ClassVar[Fields] = TRAINING_ARGUMENTS
    # The trainer's attributes that the bridge keeps up to date, and the cores do not share.
    bookkeeping: tuple[str, ...] = ()

    def check(self, trainer: Any, for_training: bool) -> None:
        """Raises InputError, which names everything in the script that would not hold."""
        if faults := self.faults(trainer, for_training):
            lines = "".join(f"\n  {fault}" for fault in faults)
            raise InputError(f"patch_transformers cannot run this {type(trainer).__name__}:{lines}")

    def faults(self, trainer: Any, for_training: bool) -> list[str]:
        faults = argument_faults(trainer.args, self.fields)
        if trainer.args.device.type != "cpu":
            faults.append(
                f"Its arguments have opened {trainer.args.device}. Call patch_transformers before "
                "you make them. In a notebook, restart the kernel first."
            )
        if trainer.args.world_size > 1:
            faults.append("Start the script with plain `python`: xlatrain starts the cores.")
        if not for_training:
            return faults
        faults += [
            f"It has its own {name}, but the cores take the step. Move that into compute_loss."
            for name in _GRADIENT_METHODS
            if overrides(trainer, name)
        ]
        return faults + [
            f"{type(callback).__name__}.{event} would see no gradients, as they stay on the cores. "
            "Use on_step_end. The log has grad_norm."
            for callback in trainer.callback_handler.callbacks
            for event in _GRADIENT_EVENTS
            if overrides(callback, event)
        ]

    def installed(self, session: "Session") -> AbstractContextManager[None]:
        """Holds any changes to the script's trainer for as long as the session lasts."""
        return nullcontext()

    def compute_loss(self, trainer: Any, model: Any, inputs: Inputs, items: Any) -> Any:
        """On a core, with its copy of the trainer."""
        return trainer.compute_loss(model, inputs, num_items_in_batch=items)

    def prediction_step(
        self, trainer: Any, model: Any, inputs: Inputs, is_loss_only: bool, ignored: Any
    ) -> Prediction:
        """On a core, with its copy of the trainer."""
        return trainer.prediction_step(model, inputs, is_loss_only, ignore_keys=ignored)

    def predict(self, predictor: "Predictor", batches: list[Inputs]) -> list[Prediction]:
        """What `prediction_step` gives for each batch. There is at most one for each core."""
        return predictor.predict(batches, predictor.is_loss_only)
