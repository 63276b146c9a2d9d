"""`Seq2SeqTrainer`, whose predictions may be generated."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from transformers import Seq2SeqTrainer

from xlatrain.bridge.arguments import TRAINING_ARGUMENTS, Fields, honoured
from xlatrain.bridge.attributes import replaced
from xlatrain.bridge.trainers.base import Inputs, Prediction, Support, overrides
from xlatrain.errors import InputError
from xlatrain.generation.generate import as_sequences, read_prompts
from xlatrain.generation.models import check_model
from xlatrain.generation.settings import Settings, read_settings
from xlatrain.hf.wrappers import without_peft
from xlatrain.worker.requests import Generate

if TYPE_CHECKING:
    from xlatrain.bridge.evaluation import Predictor

# Of a batch's columns, those that generating reads or has no use for, beside the main input.
_KNOWN = ("attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")


class Seq2Seq(Support):
    bookkeeping = ("_gen_kwargs",)
    fields: ClassVar[Fields] = {
        **TRAINING_ARGUMENTS,
        **honoured("""
            sortish_sampler predict_with_generate generation_max_length generation_num_beams
            generation_config
        """),
    }

    def faults(self, trainer: Any, for_training: bool) -> list[str]:
        faults, args = super().faults(trainer, for_training), trainer.args
        if not getattr(args, "predict_with_generate", False):
            return faults
        if overrides(trainer, "prediction_step"):
            faults.append("With predict_with_generate, it cannot have its own prediction_step.")
        given = {"max_length": args.generation_max_length, "num_beams": args.generation_num_beams}
        try:
            _settings(trainer.model, given | getattr(trainer, "_gen_kwargs", {}))
        except InputError as error:
            beams = " Set generation_num_beams=1." * ("num_beams" in str(error))
            faults.append(f"predict_with_generate=True: {error}{beams}")
        return faults

    def prediction_step(
        self, trainer: Any, model: Any, inputs: Inputs, is_loss_only: bool, ignored: Any
    ) -> Prediction:
        """Beside generated tokens, transformers gives the model's loss, and not `compute_loss`."""
        if not _generates(trainer, is_loss_only):
            return super().prediction_step(trainer, model, inputs, is_loss_only, ignored)
        with trainer.compute_loss_context_manager():
            outputs = model(**inputs)
        if trainer.label_smoother is not None:
            return trainer.label_smoother(outputs, inputs["labels"]).mean(), None, None
        return outputs["loss" if isinstance(outputs, dict) else 0].mean(), None, None

    def predict(self, predictor: "Predictor", batches: list[Inputs]) -> list[Prediction]:
        trainer = predictor.session.trainer
        if not _generates(trainer, predictor.is_loss_only):
            return super().predict(predictor, batches)
        losses = [None] * len(batches)
        if "labels" in batches[0]:
            losses = [loss for loss, _, _ in super().predict(predictor, batches)]
        found = zip(batches, _generate(predictor, batches), losses, strict=True)
        return [_as_its_own(trainer, inputs, tokens, loss) for inputs, tokens, loss in found]


def _generates(trainer: Any, is_loss_only: bool) -> bool:
    return not is_loss_only and getattr(trainer.args, "predict_with_generate", False)


def _settings(model: Any, given: dict[str, Any]) -> Settings:
    check_model(model)
    return read_settings(model, {name: value for name, value in given.items() if value is not None})


def _generate(predictor: "Predictor", batches: list[Inputs]) -> list[torch.Tensor]:
    """What `generate` would give for each batch."""
    trainer = predictor.session.trainer
    model, main = trainer.model, without_peft(trainer.model).main_input_name
    for name in batches[0].keys() - {main, *_KNOWN}:
        raise InputError(
            f"predict_with_generate gives the model only {main} and its mask, and would leave out "
            f"the batch's {name}. Remove that column."
        )
    settings, requests = _settings(model, getattr(trainer, "_gen_kwargs", {})), []
    for place, inputs in enumerate(batches, predictor.batches_done):
        prompts = read_prompts(model, inputs[main], inputs.get("attention_mask"), settings)
        rows = range(len(prompts.values))
        seeds = [predictor.seed(place, row) for row in rows]
        size = max(len(rows), trainer.args.eval_batch_size)
        requests.append(Generate(prompts, settings, seeds, size))
    replies = zip(requests, predictor.session.ask_some(requests), strict=True)
    return [as_sequences(model, asked.prompts, answers, settings) for asked, answers in replies]


def _as_its_own(trainer: Any, inputs: Inputs, tokens: torch.Tensor, loss: Any) -> Prediction:
    """Hand the cores' results to transformers' `prediction_step`, which pads them."""
    with (
        replaced(trainer.model, generate=lambda **_: tokens),
        replaced(trainer, label_smoother=None),  # The loss is smoothed already.
    ):
        found = Seq2SeqTrainer.prediction_step(trainer, lambda **_: (loss,), inputs, False)
    loss, padded, labels = found
    if padded is not None and trainer.preprocess_logits_for_metrics is not None:
        padded = trainer.preprocess_logits_for_metrics(padded, labels)
    return loss, padded, labels
