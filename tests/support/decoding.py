"""Comparing `xlatrain.generate` with transformers' own, in a process that has a device."""

import hf_cases
import torch
import transformers
from devices import on_device

import xlatrain
from xlatrain.backends import load_backend

VOCABULARY = len(hf_cases.IDS)


def on_backend(backend, function, *arguments):
    """`function(generate, *arguments)`, where `generate` is xlatrain's on that back end."""
    return on_device(_with_generate, backend, function, *arguments)


def _with_generate(backend, function, *arguments):
    def generate(*args, **kwargs):
        return xlatrain.generate(*args, backend=backend, **kwargs)

    generate.runtime = load_backend(backend)
    generate.runtime.device()
    return function(generate, *arguments)


def prompts(lengths=(7, 1, 4, 6), side="left", seed=0):
    tokens = torch.randint(
        3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed)
    )
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def lively(model):
    """Redraw the weights, so that each token depends on its context and few of them repeat."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)
            weight.data.normal_(std=0.3 if is_table else 0.5, generator=generator)
    return model.eval()


def causal(kind, **sizes):
    torch.manual_seed(0)
    config = hf_cases.config(hf_cases.CAUSAL.get(kind, {}), model_type=kind, **sizes)
    return lively(transformers.AutoModelForCausalLM.from_config(config))


def assert_same(generate, model, inputs, **settings):
    """Give the tokens, which must be transformers' own."""
    expected = model.generate(**inputs, **settings)
    found = generate(model, **inputs, **settings)
    assert found.tolist() == expected.tolist(), (model.config.model_type, settings)
    assert found.dtype == expected.dtype
    return found
