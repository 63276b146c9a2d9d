"""Generation's settings, read as transformers' `generate` reads them."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from xlatrain.errors import InputError
from xlatrain.generation import whisper
from xlatrain.generation.models import is_whisper, most_positions
from xlatrain.hf.library import transformers
from xlatrain.hf.wrappers import without_peft

_DEFAULT_NEW_TOKENS = 20
# The least and the greatest value of each.
_COUNTS = {
    **dict.fromkeys(("max_new_tokens", "max_length", "num_return_sequences"), (1, math.inf)),
    **dict.fromkeys(("min_new_tokens", "min_length", "top_k"), (0, math.inf)),
}
_NUMBERS = {
    **dict.fromkeys(("temperature", "repetition_penalty"), (0, math.inf)),
    **dict.fromkeys(("top_p", "min_p"), (0, 1)),
}
_TOKENS = (
    *("eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
)
SUPPORTED = ("do_sample", *_COUNTS, *_NUMBERS, *_TOKENS)
# These say how transformers runs, or who wrote the file, and change no token.
_WITHOUT_EFFECT = (
    *("use_cache", "cache_implementation", "max_cache_len", "prefill_chunk_size", "synced_gpus"),
    *("compile_config", "disable_compile", "transformers_version"),
    # These act only on beams, which are refused by their own name.
    *("length_penalty", "early_stopping", "renormalize_logits"),
)
# Values that mean "off", beside None, False and transformers' defaults.
_OFF = {"guidance_scale": 1, "penalty_alpha": 0}


@dataclass(frozen=True)
class Settings:
    """The settings of a call, checked. Those with transformers' names have its meaning."""

    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int
    do_sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    num_return_sequences: int
    ends: tuple[int, ...]
    pad: int | None
    bos: int | None
    forced_first: tuple[int, ...]
    forced_last: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    # The tokens that an encoder-decoder's text starts with. A causal model has none.
    prefix: tuple[int, ...] = ()
    # Where the prefix has `whisper.DETECTED`, the likeliest of these is taken.
    languages: tuple[int, ...] = ()

    def new_tokens(self, length: int, positions: int | None) -> tuple[int, int]:
        """The least and the most tokens to add to a text of `length`, within `positions`."""
        least = self.min_length - length if self.min_new_tokens is None else self.min_new_tokens
        most = self.max_new_tokens or _DEFAULT_NEW_TOKENS
        if self.max_new_tokens is None and self.max_length is not None:
            most = self.max_length - length
        if most < 1:
            raise InputError(
                f"A prompt has {length} tokens, and max_length, which counts them too, is "
                f"{self.max_length}. Set max_new_tokens."
            )
        if positions is not None and length >= positions:
            raise InputError(
                f"A prompt has {length} tokens, and the model takes {positions} with its answer."
            )
        return least, min(most, positions - length) if positions else most

    def room(self, positions: int | None) -> int:
        """The most tokens that it adds to any text."""
        most = self.max_new_tokens or self.max_length or _DEFAULT_NEW_TOKENS
        return min(most, positions or most)


def read_settings(model: Any, given: Mapping[str, Any]) -> Settings:
    """Merge `given` over the model's `generation_config`, and that over transformers' defaults.

    `given` may have a `generation_config`, which comes between the two. Raises InputError.
    """
    inner, given = without_peft(model), dict(given)
    blank = transformers().GenerationConfig()
    defaults = blank._get_default_generation_params() | _OFF | {"max_length": None}
    stored: dict[str, Any] = {}
    for config in filter(None, (inner.generation_config, given.pop("generation_config", None))):
        if not isinstance(config, type(blank)):
            raise InputError(
                f"generation_config must be a GenerationConfig, not a {type(config).__name__}."
            )
        stored |= {name: value for name, value in vars(config).items() if value is not None}
    supported, known = {*SUPPORTED}, {name for name in vars(blank) if not name.startswith("_")}
    if is_whisper(model):
        supported, known = supported | {*whisper.SUPPORTED}, known | {*whisper.LACKING}
    # transformers itself passes over entries of a generation_config that it does not know.
    chosen = {name: value for name, value in stored.items() if name in known} | given
    _refuse_lacking(chosen, given, defaults, supported)

    values = dict.fromkeys(SUPPORTED) | defaults | stored | given
    if is_whisper(model):
        values |= whisper.sampling(given)
    settings = _checked(values)
    if is_whisper(model):
        prefix, languages = whisper.prefix(inner, values)
        most = settings.max_new_tokens or settings.max_length or _DEFAULT_NEW_TOKENS
        most = min(most, (most_positions(model) or 0) - len(prefix))
        return replace(settings, prefix=prefix, languages=languages, max_new_tokens=most)
    if inner.config.is_encoder_decoder:
        start = _tokens(values, "decoder_start_token_id") or _tokens(values, "bos_token_id")
        if len(start) != 1:
            raise InputError("An encoder-decoder needs one decoder_start_token_id to generate.")
        return replace(settings, prefix=start)
    return settings


def _refuse_lacking(
    chosen: dict[str, Any], given: dict[str, Any], defaults: dict[str, Any], supported: set[str]
) -> None:
    def is_on(name: str, value: Any) -> bool:
        if name in _WITHOUT_EFFECT:
            return name == "cache_implementation" and value == "quantized"
        if isinstance(value, Real | str):
            return value is not False and value != defaults.get(name)
        return value is not None and not (isinstance(value, list | tuple) and not value)

    lacking = [name for name, v in chosen.items() if name not in supported and is_on(name, v)]
    if not lacking:
        return
    message = f"Generating on the device does not support {', '.join(lacking)}."
    if stored := [name for name in lacking if name not in given]:
        off = ", ".join(f"{name}={defaults.get(name)}" for name in stored)
        message += f" The generation_config sets {', '.join(stored)}: to do without, give {off}."
    elif near := difflib.get_close_matches(lacking[0], sorted(supported), 1, 0.85):
        message += f" Did you mean {near[0]}?"
    raise InputError(message)


def _checked(values: dict[str, Any]) -> Settings:
    for name, (least, most) in (_COUNTS | _NUMBERS).items():
        value, kind = values[name], Integral if name in _COUNTS else Real
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if value is not None and not (is_number and least <= value <= most and value < math.inf):
            what = "a whole number" if name in _COUNTS else "a number"
            span = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise InputError(f"{name} must be {what} {span}, not {value!r}.")
    if (do_sample := values["do_sample"]) not in (None, True, False):
        raise InputError(f"do_sample must be true or false, not {do_sample!r}.")
    if do_sample and values["temperature"] == 0:
        raise InputError("temperature must be above 0. For greedy decoding, set do_sample=False.")
    if values["repetition_penalty"] == 0:
        raise InputError("repetition_penalty must be above 0. A penalty of 1 is none.")
    if (copies := values["num_return_sequences"] or 1) > 1 and not do_sample:
        raise InputError(
            f"num_return_sequences is {copies}, but greedy answers are all the same. Set "
            "do_sample=True."
        )
    ends = _tokens(values, "eos_token_id")
    return Settings(
        max_new_tokens=values["max_new_tokens"],
        max_length=values["max_length"],
        min_new_tokens=values["min_new_tokens"],
        min_length=values["min_length"] or 0,
        do_sample=bool(do_sample),
        temperature=float(values["temperature"] or 1),
        top_k=values["top_k"] or 0,
        top_p=float(1 if values["top_p"] is None else values["top_p"]),
        min_p=float(values["min_p"] or 0),
        repetition_penalty=float(values["repetition_penalty"] or 1),
        num_return_sequences=copies,
        ends=ends,
        pad=next(iter(_tokens(values, "pad_token_id") + ends), None),
        bos=next(iter(_tokens(values, "bos_token_id")), None),
        forced_first=_tokens(values, "forced_bos_token_id"),
        forced_last=_tokens(values, "forced_eos_token_id"),
        suppressed=_tokens(values, "suppress_tokens"),
        suppressed_first=_tokens(values, "begin_suppress_tokens"),
    )


def _tokens(values: dict[str, Any], name: str) -> tuple[int, ...]:
    if (value := values[name]) is None:
        return ()
    value = value.tolist() if hasattr(value, "tolist") else value
    tokens = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(token, Integral) and not isinstance(token, bool) for token in tokens):
        raise InputError(f"{name} must be a token's id or a list of them, not {value!r}.")
    return tuple(map(int, tokens))
