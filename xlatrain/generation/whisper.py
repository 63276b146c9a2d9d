"""What Whisper's own `generate` adds for a clip of up to 30 seconds, without timestamps."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from xlatrain.errors import InputError, first_line

# In a prefix, the place of a language that the model is to detect.
DETECTED = -1
SUPPORTED = ("language", "task", "forced_decoder_ids")
LACKING = (
    *("return_timestamps", "condition_on_prev_tokens", "force_unique_generate_call"),
    *("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
)


def sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Whisper samples exactly if the call gives a temperature above 0."""
    temperature = given.get("temperature")
    return {"do_sample": bool(temperature), "temperature": temperature}


def prefix(model: Any, values: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The tokens that a transcript starts with, and the languages among which to detect one."""
    config = SimpleNamespace(**{**values, "return_timestamps": False})
    if not isinstance(values.get("language"), str | None):
        raise InputError("language must be one language for the whole batch, or None to detect.")
    if (values.get("language") or values.get("task")) and not values.get("is_multilingual", True):
        raise InputError("This Whisper knows only English, so it takes no language or task.")
    # transformers' own rules, with the detection left to the device.
    stand_in = SimpleNamespace(device="cpu", detect_language=lambda **_: torch.tensor([DETECTED]))
    try:
        (tokens,) = (
            type(model)
            ._retrieve_init_tokens(stand_in, None, 1, config, model.config, 0, {})
            .tolist()
        )
    except (AttributeError, ValueError) as error:
        raise InputError(f"Whisper cannot start a transcript: {first_line(error)}") from None
    return tuple(tokens), tuple(config.lang_to_id.values()) if DETECTED in tokens else ()


def clip(model: Any, features: torch.Tensor) -> torch.Tensor:
    """Pad `[..., mel bins, frames]` to the length that the encoder takes."""
    bins, frames = model.config.num_mel_bins, 2 * model.config.max_source_positions
    if not features.is_floating_point() or features.shape[-2:-1] != (bins,):
        raise InputError(
            f"Whisper takes input_features with {bins} mel bins, as its processor makes them, and "
            f"not {features.dtype} of shape {list(features.shape)}."
        )
    if features.shape[-1] > frames:
        raise InputError(
            f"input_features has {features.shape[-1]} frames, and generating on the device takes "
            f"at most {frames}. Cut the recording into clips."
        )
    return F.pad(features, (0, frames - features.shape[-1]))
