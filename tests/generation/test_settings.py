"""Settings, inputs and results against transformers', and what makes a new program."""

import gc
import math
import weakref

import pytest
import torch
import transformers
from decoding import VOCABULARY, assert_same, causal, on_backend, prompts
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

import xlatrain
from xlatrain import InputError
from xlatrain.generation.live import decoder_and_state
from xlatrain.generation.sampling import Shaping, chances, draw
from xlatrain.generation.settings import read_settings


def _greedy_settings(generate):
    model, inputs = causal("llama", num_hidden_layers=1), prompts()
    plain = assert_same(generate, model, inputs, max_new_tokens=16, eos_token_id=None)
    # Every row ends early, so the result is short.
    ends = plain[:, 9].tolist()
    assert assert_same(generate, model, inputs, max_length=16, eos_token_id=ends).shape[1] <= 10
    assert_same(generate, model, inputs, max_new_tokens=16, eos_token_id=ends, min_new_tokens=5)
    assert_same(generate, model, inputs, max_new_tokens=16, eos_token_id=ends, min_length=11)
    assert_same(generate, model, prompts(side="right"), max_new_tokens=16, eos_token_id=None)
    assert_same(generate, model, {"inputs": inputs["input_ids"]}, max_new_tokens=16)
    assert_same(generate, model, inputs, eos_token_id=None)

    whole = prompts((7, 7, 7, 7))
    model.generation_config.update(repetition_penalty=1.7, max_new_tokens=16, suppress_tokens=[4])
    penalized = assert_same(generate, model, whole)
    config = transformers.GenerationConfig(repetition_penalty=0.6)
    assert not assert_same(generate, model, whole, generation_config=config).equal(penalized)


def test_greedy_settings_and_their_defaults(backend):
    on_backend(backend, _greedy_settings)


def _sampling(generate):
    model, rows = causal("llama", num_hidden_layers=1), 2000
    inputs = prompts((5,))
    sampling = {"do_sample": True, "eos_token_id": None, "max_new_tokens": 2}
    sampling |= {"temperature": 2.0, "top_k": 12, "top_p": 0.9, "min_p": 0.15}
    sampling |= {"repetition_penalty": 1.3}

    def chances_after(tokens):
        more = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **sampling | more)
        return output.scores[0].softmax(-1)

    first, tokens = chances_after(inputs["input_ids"])[0], torch.arange(VOCABULARY)[:, None]
    longer = torch.cat([inputs["input_ids"].expand(VOCABULARY, -1), tokens], 1)
    expected = rows * first[:, None] * chances_after(longer)
    assert 10 < (expected > 0).sum() < 144

    def sample(**seed):
        return generate(model, **inputs, **sampling, num_return_sequences=rows, **seed)

    found = sample(seed=1)
    pairs = found[:, 5] * VOCABULARY + found[:, 6]
    counts = pairs.bincount(minlength=VOCABULARY**2).view_as(expected)
    assert not counts[expected == 0].any()
    chi_square = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    cells = (expected > 0).sum()
    assert abs(chi_square - cells) < 4 * (2 * cells) ** 0.5

    assert sample(seed=1).equal(found)
    assert not sample(seed=2).equal(found)
    torch.manual_seed(3)
    once, twice = sample(), sample()
    torch.manual_seed(3)
    assert sample().equal(once)
    assert not twice.equal(once)


def test_samples_have_transformers_distribution_and_follow_the_seed(backend):
    on_backend(backend, _sampling)


def _groups(generate):
    model, inputs = causal("llama", num_hidden_layers=1, num_key_value_heads=2), prompts((7, 2, 4))
    sampling = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 6, "seed": 0}
    together = generate(model, **inputs, **sampling, temperature=3.0)
    assert generate(model, **inputs, **sampling, temperature=3.0, batch_size=4).equal(together)
    before = generate.runtime.compiles()[0]
    greedy = model.generate(**inputs, max_new_tokens=6).repeat_interleave(2, 0)
    assert generate(model, **inputs, **sampling, top_k=1).equal(greedy)
    assert generate.runtime.compiles()[0] == before
    model.lm_head.weight.data.fill_(math.nan)
    with pytest.raises(InputError, match="logits are NaN"):
        generate(model, **inputs, **sampling)


@pytest.mark.slow
def test_each_prompt_gets_its_own_samples_in_any_batch(backend):
    on_backend(backend, _groups)


def _programs(generate):
    reference, runtime = causal("gpt2"), generate.runtime
    model = causal("gpt2").to(runtime.device()).train()

    def compiles(inputs, batch_size=64, **settings):
        before = runtime.compiles()[0]
        found = generate(model, **inputs, **settings, pad_token_id=0, batch_size=batch_size)
        count = runtime.compiles()[0] - before
        assert found.equal(reference.generate(**inputs, **settings, pad_token_id=0))
        return count

    assert compiles(prompts((3, 1, 2)), max_new_tokens=3) == 2
    assert not any(compiles(prompts((n, 1, 2, 1)), max_new_tokens=n // 2) for n in (2, 17, 32))
    assert compiles(prompts((33, 1, 2)), max_new_tokens=3) == 2
    assert compiles(prompts([64] * 11), batch_size=4, max_new_tokens=16) == 0

    for each in (model, reference):
        for weight in each.parameters():
            weight.data.mul_(-1.5)
    assert compiles(prompts(), max_new_tokens=9) <= 1  # A lazy runtime compiles that product.
    assert model.training
    for each in (model, reference):
        each.transformer.ln_f.register_forward_hook(lambda _, __, output: -output)
    assert compiles(prompts(), max_new_tokens=9) > 0

    kept = weakref.ref(model)
    model = each = None
    gc.collect()
    assert kept() is None


def test_new_lengths_and_weights_need_few_programs(backend):
    on_backend(backend, _programs)


def _positions(generate, error, message):
    model = causal("gpt2", n_positions=12)
    decoder, state = decoder_and_state(model, generate.runtime)
    settings = read_settings(model, {"max_new_tokens": 8, "eos_token_id": None})
    lists = [[3, 4], [5] * 9, [6] * 11]
    for prompt, answer in zip(lists, decoder(state, lists, settings, [0] * 3, 4), strict=True):
        most = min(8, 12 - len(prompt))
        alone = model.generate(torch.tensor([prompt]), max_new_tokens=most, eos_token_id=None)
        assert answer == (alone[0, len(prompt) :].tolist(), False)
    with pytest.raises(InputError, match="has 12 tokens, and the model takes 12"):
        decoder(state, [[3] * 12], settings, [0])
    with pytest.raises(error, match=message):
        generate(model, **prompts(), max_new_tokens=8, eos_token_id=None)


def test_learned_positions_end_a_text(backend):
    ours = InputError, "index 12 is outside an embedding of 12 rows"
    pytorchs = IndexError, "index out of range"
    on_backend(backend, _positions, *(pytorchs if backend == "torch" else ours))


@torch.no_grad()
def _in_bf16(generate, dtype):
    model, inputs = causal("llama").to(dtype), prompts()
    autocast = torch.autocast(generate.runtime.device().type, torch.bfloat16, dtype.itemsize > 2)
    with torch.inference_mode(), autocast:
        found = generate(model, **inputs, max_new_tokens=12, eos_token_id=None)
    mask = torch.cat([inputs["attention_mask"], torch.ones(4, 12).long()], 1)
    logits = model.float()(found, mask, position_ids=(mask.cumsum(1) - 1) * mask).logits[:, 6:-1]
    regret = logits.amax(-1) - logits.gather(2, found[:, 7:, None])[..., 0]
    assert regret.max() < 0.2 * logits.std()


@pytest.mark.slow
def test_in_bf16_each_token_is_the_likeliest_but_for_rounding(backend):
    for weights in (torch.bfloat16, torch.float32):
        on_backend(backend, _in_bf16, weights)


@examples(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 999),
    temperature=st.floats(0.05, 5),
    top_k=st.integers(1, 400),
    top_p=st.floats(0, 0.999),
    min_p=st.floats(0, 1),
)
def test_the_distribution_is_that_of_transformers_warpers(seed, temperature, top_k, top_p, min_p):
    scores = 3 * torch.randn(4, 300, generator=torch.Generator().manual_seed(seed))
    scores[:, ::7] = -math.inf
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    numbers = torch.tensor([temperature, top_k, top_p, min_p])
    weights = chances(scores, Shaping(None, *numbers))
    expected = warpers(None, scores).softmax(-1)
    torch.testing.assert_close(weights / weights.sum(-1, keepdim=True), expected)
    for uniform in (2**-24, 0.5, 1):
        assert expected.gather(1, draw(weights, torch.full((4, 1), uniform))).all()


def test_bad_settings_and_inputs_are_refused_by_name():
    model, ids = causal("llama"), prompts()["input_ids"]
    refused = {
        "not support num_beams, no_repeat_ngram_size": {"num_beams": 4, "no_repeat_ngram_size": 2},
        "not support streamer": {"streamer": object()},
        "not support return_dict_in_generate": {"return_dict_in_generate": True},
        "not support token_type_ids": {"token_type_ids": ids},
        "not support cache_implementation": {"cache_implementation": "quantized"},
        "Did you mean temperature": {"temprature": 0.5},
        "temperature must be above 0": {"do_sample": True, "temperature": 0},
        "top_p must be a number from 0 to 1, not 90": {"top_p": 90},
        "max_new_tokens must be a whole number of at least 1": {"max_new_tokens": 0},
        "top_k must be a whole number": {"top_k": 0.5},
        "eos_token_id must be a token's id": {"eos_token_id": "</s>"},
        "greedy answers are all the same": {"num_return_sequences": 2},
        "has 7 tokens, and max_length": {"max_length": 7},
        "must be a GenerationConfig": {"generation_config": {"top_k": 3}},
        "batch_size must be": {"batch_size": 0},
        "input_ids must be a tensor, not list": {"inputs": [[3]]},
        r"of shape \[4, 0\]": {"inputs": ids[:, :0]},
        "Prompt 1 is only padding": {"inputs": ids * torch.tensor([[1], [0], [1], [1]])},
        "has the token 99": {"inputs": torch.tensor([[99]])},
        "attention_mask must have the shape": {"attention_mask": ids[:2]},
    }
    for message, keywords in refused.items():
        with pytest.raises(InputError, match=message):
            xlatrain.generate(model, **{"inputs": ids, "backend": "torch"} | keywords)

    model.generation_config.update(num_beams=4, typical_p=0.5, cache_implementation="hybrid")
    model.generation_config.update(length_penalty=2.0, early_stopping=True)  # As BART's has.
    model.generation_config.a_note_of_the_authors = "transformers ignores this"
    with pytest.raises(InputError, match=r"give num_beams=1, typical_p=1\.0"):
        read_settings(model, {})
    assert not read_settings(model, {"num_beams": 1, "typical_p": 1.0, "use_cache": True}).do_sample
