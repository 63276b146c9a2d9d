"""Greedy tokens against transformers', for each architecture; and the models that are refused."""

import decoding
import hf_cases
import peft
import pytest
import torch
import transformers
from decoding import assert_same, causal, lively, on_backend, prompts

import xlatrain
from xlatrain import InputError
from xlatrain.generation.models import TESTED

QUICK = ("llama", "gemma3_text")
OTHERS = [kind for kind in hf_cases.CAUSAL if kind not in QUICK]
SMALL = hf_cases.CAUSAL["phi"]


def _stop_at_different_times(generate, model):
    """Windows of 4 are shorter than the prompts, and the text outgrows the prompts' bucket."""
    inputs = prompts()
    endless = model.generate(**inputs, max_new_tokens=30, eos_token_id=None, pad_token_id=0)[:, 7:]
    assert len(endless.unique()) > 3
    rarest = sorted(endless.unique().tolist(), key=lambda t: int((endless == t).any(1).sum()))[:2]
    assert_same(generate, model, inputs, max_new_tokens=30, eos_token_id=rarest, pad_token_id=0)


def _each(generate, kinds):
    for kind in kinds:
        # transformers cannot generate while a mixture of experts computes its balancing loss.
        _stop_at_different_times(generate, causal(kind, output_router_logits=False))


def test_every_architecture_that_skips_the_trial_is_tested_here():
    assert {*hf_cases.CAUSAL, "t5", "bart", "whisper"} == TESTED


def test_popular_architectures(backend):
    on_backend(backend, _each, QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_other_architectures(backend, part):
    if backend == "torch" and part:
        pytest.skip("The other runtimes trace them all.")
    on_backend(backend, _each, OTHERS[part::4])


def _lora(generate):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(causal("qwen3"), config).eval()
    adapted = assert_same(generate, model, prompts(), max_new_tokens=8)
    with model.disable_adapter():
        assert not assert_same(generate, model, prompts(), max_new_tokens=8).equal(adapted)
    before = generate.runtime.compiles()[0]
    assert generate(model, **prompts(), max_new_tokens=8).equal(adapted)
    assert generate.runtime.compiles()[0] == before


def test_lora_is_left_unmerged_and_can_be_switched_off(backend):
    on_backend(backend, _lora)


def seq2seq(sizes, **more):
    torch.manual_seed(0)
    config = hf_cases.config(sizes, **more)
    return lively(transformers.AutoModelForSeq2SeqLM.from_config(config))


def _seq2seq(generate, sizes, settings):
    model = seq2seq(sizes, decoder_start_token_id=0, pad_token_id=0)
    found = assert_same(generate, model, prompts(side="right"), max_new_tokens=12, **settings)
    assert len(found.unique()) > 3


def test_t5(backend):
    on_backend(backend, _seq2seq, hf_cases.T5 | {"num_layers": 2}, {"repetition_penalty": 1.5})


@pytest.mark.slow
def test_bart_with_its_forced_first_and_last_tokens(backend):
    sizes = hf_cases.BART | {"max_position_embeddings": 20}
    settings = {"forced_bos_token_id": 5, "forced_eos_token_id": 1, "min_length": 6}
    on_backend(backend, _seq2seq, sizes, settings | {"begin_suppress_tokens": [*range(6, 20)]})


def whisper():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "num_mel_bins": 4}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 30}
    sizes |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    tokens = {"pad_token_id": 20, "bos_token_id": 20, "eos_token_id": 20}
    tokens |= {"decoder_start_token_id": 21}
    config = transformers.WhisperConfig(
        **sizes, **tokens, max_source_positions=10, max_target_positions=16
    )
    model = lively(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=16,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": 22 + i for i, code in enumerate(("en", "fr", "de", "es", "it"))},
        task_to_id={"translate": 27, "transcribe": 28},
        no_timestamps_token_id=29,
        forced_decoder_ids=[[1, None], [2, 28]],
        suppress_tokens=[2, 7, *range(21, 30)],
        begin_suppress_tokens=[*range(10), 20],
        return_timestamps=False,
    )
    return model


def _whisper(generate):
    model = whisper()
    clips = {"input_features": 3 * torch.randn(8, 4, 20)}
    assert len(model.detect_language(clips["input_features"]).unique()) > 1
    detected = assert_same(generate, model, clips)
    french = assert_same(generate, model, clips, language="french", task="translate")
    assert not detected.equal(french)
    assert_same(generate, model, clips, eos_token_id=int(detected[0, 3]), max_new_tokens=9)
    with pytest.raises(InputError, match="has 40 frames"):
        generate(model, torch.zeros(1, 4, 40))
    with pytest.raises(InputError, match="does not support return_timestamps"):
        generate(model, **clips, return_timestamps=True)


def test_whisper_detects_the_language_and_follows_its_forced_and_suppressed_tokens(backend):
    on_backend(backend, _whisper)


def _trials(generate):
    _stop_at_different_times(generate, causal("starcoder2", **hf_cases.CAUSAL["mistral"]))
    # Its local layers take their window from the end of the cache, wherever the token is.
    local = {"attention_types": [[["global", "local"], 1]], "window_size": 8}
    with pytest.raises(InputError, match=r"GPTNeoForCausalLM cannot be decoded.*in a trial"):
        generate(causal("gpt_neo", **SMALL, **local), **prompts())
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(InputError, match=r"LlamaForCausalLM cannot be decoded.*on the host"):
        generate(causal("llama", rope_parameters=rope), **prompts())


@pytest.mark.slow
def test_other_models_are_decoded_only_if_they_pass_a_trial(backend):
    on_backend(backend, _trials)


def _variants(generate):
    _stop_at_different_times(
        generate, causal("llama", num_attention_heads=4, num_key_value_heads=2)
    )
    _stop_at_different_times(generate, causal("falcon", alibi=True))
    balancing, plain = causal("mixtral"), causal("mixtral", output_router_logits=False)
    assert generate(balancing, **prompts()).equal(plain.generate(**prompts()))
    factors = {"short_factor": [1.0, 2.0, 3.0, 4.0], "long_factor": [5.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = causal("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    assert_same(generate, model, prompts(), max_new_tokens=9)
    with pytest.raises(InputError, match="frequencies change after 16 tokens"):
        generate(model, **prompts(), max_new_tokens=12)


@pytest.mark.slow
def test_several_groups_alibi_longrope_and_a_balancing_loss(backend):
    on_backend(backend, _variants)


def test_models_of_other_kinds_are_refused_by_name():
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    models = {
        "MambaForCausalLM cannot be decoded.*its cache": causal("mamba", **SMALL),
        "PromptTuningConfig adapter": peft.get_peft_model(causal("llama"), prompt_tuning),
        "language-model head.*not a LlamaModel": causal("llama").model,
        "not a Linear": torch.nn.Linear(decoding.VOCABULARY, 2),
    }
    for message, model in models.items():
        with pytest.raises(InputError, match=message):
            xlatrain.generate(model, **prompts(), backend="torch")
