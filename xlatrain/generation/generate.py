"""`xlatrain.generate`: transformers' `generate`, with the whole loop on the device."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from xlatrain.backends import load_backend, loaded_runtime
from xlatrain.backends.protocols import Backend
from xlatrain.errors import InputError
from xlatrain.generation import whisper
from xlatrain.generation.batches import Prompts
from xlatrain.generation.decoder import Answer
from xlatrain.generation.live import decoder_and_state
from xlatrain.generation.models import check_model, is_whisper, most_positions
from xlatrain.generation.settings import Settings, read_settings
from xlatrain.hf.wrappers import without_peft
from xlatrain.seeding import derive

_ROWS_STEP = 8


def generate(
    model: nn.Module,
    inputs: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    seed: int | None = None,
    batch_size: int = 64,
    backend: Literal["auto", "torch_xla", "torch_tpu", "torch"] = "auto",
    **settings: Any,
) -> Tensor:
    """Give what `model.generate(inputs, attention_mask=attention_mask, **settings)` would.

    `inputs` may also be named `input_ids`, or for Whisper `input_features`. The model and the
    inputs may be on the CPU or the device, and the result is where the inputs are. At most
    `batch_size` answers are decoded at once. Sampling follows `seed`, or else `torch.manual_seed`.
    `backend` is by default the runtime that this process has loaded, or else PyTorch's own CPU.
    A setting or a model that cannot be decoded on the device raises InputError.
    """
    check_model(model)
    name = without_peft(model).main_input_name
    inputs = settings.pop(name, None) if inputs is None else inputs
    chosen = read_settings(model, settings)
    if not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
    if not isinstance(seed, int | None):
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    if inputs is None and chosen.bos is not None and not chosen.prefix:
        inputs = torch.tensor([[chosen.bos]])
    if not isinstance(inputs, Tensor):
        raise InputError(
            f"{name} must be a tensor, not {type(inputs).__name__}. Give the tokenizer "
            'return_tensors="pt", and pass on its result as **inputs.'
        )
    prompts = read_prompts(model, inputs.cpu(), attention_mask, chosen)
    if seed is None:
        seed = int(torch.randint(2**62, ())) if chosen.do_sample else 0
    runtime = load_backend(loaded_runtime() if backend == "auto" else backend)
    # Tensors made in inference mode would skip the runtimes' fixed kernels.
    with torch.inference_mode(False), torch.no_grad():
        answers = _decode(model, prompts, chosen, seed, batch_size, runtime)
    return as_sequences(model, prompts, answers, chosen).to(inputs.device)


def read_prompts(model: Any, inputs: Tensor, mask: Tensor | None, settings: Settings) -> Prompts:
    positions = most_positions(model)
    if is_whisper(model):
        if inputs.ndim != 3 or not len(inputs):
            raise InputError(
                f"input_features must be [clips, mel bins, frames], not {list(inputs.shape)}."
            )
        return Prompts(whisper.clip(without_peft(model), inputs), None, [], positions)
    if inputs.ndim != 2 or inputs.is_floating_point() or not inputs.numel():
        raise InputError(
            "input_ids must be whole numbers of shape [prompts, tokens], with at least one of "
            f"each, and not {inputs.dtype} of shape {list(inputs.shape)}."
        )
    if mask is None:
        pad = None if settings.pad in settings.ends else settings.pad
        mask = torch.ones_like(inputs) if pad is None else inputs.ne(pad)
    if getattr(mask, "shape", None) != inputs.shape:
        raise InputError(f"attention_mask must have the shape of input_ids, {list(inputs.shape)}.")
    mask = mask.cpu() != 0
    if not (has_tokens := mask.any(1)).all():
        raise InputError(f"Prompt {int(has_tokens.int().argmin())} is only padding.")
    # As under transformers, a length that was asked for may pass the model's own.
    is_asked_for = settings.max_new_tokens or settings.max_length
    lengths = [inputs.shape[1]] * len(inputs)
    return Prompts(inputs.long(), mask, lengths, None if is_asked_for else positions)


def _decode(
    model: nn.Module, prompts: Prompts, settings: Settings, seed: int, most: int, backend: Backend
) -> list[Answer]:
    decoder, state = decoder_and_state(model, backend)
    count, answers = len(prompts.values), []
    rounded = min(1 << (count - 1).bit_length(), -(-count // _ROWS_STEP) * _ROWS_STEP)
    rows = min(rounded, max(most // settings.num_return_sequences, 1))
    for start in range(0, count, rows):
        part = slice(start, start + rows)
        mask = None if prompts.mask is None else prompts.mask[part]
        batch = Prompts(prompts.values[part], mask, prompts.lengths[part], prompts.positions)
        seeds = [derive(seed, number) for number in range(count)[part]]
        answers += decoder(state, batch, settings, seeds, rows)
    return answers


def as_sequences(model: Any, prompts: Prompts, answers: list[Answer], settings: Settings) -> Tensor:
    """The answers as transformers gives them. Whisper's have no prefix and no end token."""
    is_bare = is_whisper(model)
    rows = [tokens[: len(tokens) - (is_bare and has_ended)] for tokens, has_ended in answers]
    longest = max(map(len, rows))
    new = torch.tensor([row + [settings.pad] * (longest - len(row)) for row in rows]).long()
    if is_bare:
        return new
    if settings.prefix:
        return torch.cat([torch.tensor(settings.prefix).expand(len(new), -1), new], 1)
    return torch.cat([prompts.values.repeat_interleave(settings.num_return_sequences, 0), new], 1)
