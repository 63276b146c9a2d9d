"""transformers' gradient checkpointing recomputes, and a recomputed loss keeps its smoothing."""

import hf_cases
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from xlatrain import Trainer
from xlatrain.backends import load_backend
from xlatrain.compiled.context import step_context
from xlatrain.compiled.transforms.remat import recomputing
from xlatrain.hf.objective import OwnLoss
from xlatrain.hf.wrappers import without_caches
from xlatrain.recipe.loading import make_recipe

IDS = torch.randint(3, 20, (8, 6), generator=torch.Generator().manual_seed(0))


def llama(**keys):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(hf_cases.config(hf_cases.LLAMA, **keys))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_gradient_checkpointing_changes_no_weight_with_dropout(backend):
    def fit(is_recomputed):
        model, rows = llama(attention_dropout=0.5), [{"input_ids": r, "labels": r} for r in IDS]
        if is_recomputed:
            model.gradient_checkpointing_enable()
        keys = {"optimizer": {"name": "sgd", "lr": 1.0}, "batch_size": 4, "cores": 1}
        return Trainer(
            model=model, data={"name": rows}, backend=backend, capture=True, **keys
        ).fit()

    torch.testing.assert_close(fit(True).model.state_dict(), fit(False).model.state_dict())


def test_a_recomputed_loss_is_smoothed():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = llama()

        def forward(self, input_ids, labels):
            return self.inner(input_ids, labels=labels).loss

    model, plain = Wrapper(), llama()
    objective = OwnLoss(make_recipe(model=model, data=(IDS, IDS), loss={"label_smoothing": 0.3}))
    with step_context(load_backend("torch")), without_caches(model), recomputing([model.inner]):
        objective(model, {"input_ids": IDS, "labels": IDS})["loss"].backward()
    logits = plain(IDS).logits[:, :-1].transpose(1, 2)
    F.cross_entropy(logits, IDS[:, 1:], label_smoothing=0.3).backward()
    torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (model, plain)))
