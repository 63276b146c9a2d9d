"""Hugging Face's models through the splash kernel, in its interpret mode, and the lean form."""

import pytest
import reference
import torch
import transformers
from harness import summary
from hf_cases import LLAMA, T5, config

from xlatrain import Trainer

pytest.importorskip("torch_xla")
pytestmark = pytest.mark.slow

LENGTH, STEPS, BATCH = 40, 3, 8
GROUPED = LLAMA | {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
GROUPED |= {"num_hidden_layers": 2, "initializer_range": 0.3}
BY_HEADS = {"model.layers.*.self_attn.q_proj": ["model", None]}
MODES = {
    "replicas, looped": {"cores": 2, "steps_per_execution": 3, "remat": True},
    "fsdp": {"cores": 8, "parallel": "fsdp", "remat": True, "remat_keeps": "products"},
    "2 x 4": {"cores": 8, "parallel": "fsdp", "mesh": {"model": 4}, "sharding": BY_HEADS},
}


def rows(count, kind):
    draw = torch.Generator().manual_seed(count)
    ids = torch.randint(3, 20, (count, LENGTH), generator=draw)
    places, cut = torch.arange(LENGTH), torch.randint(1, LENGTH - 2, (count, 1), generator=draw)
    if kind == "packed":
        more = {"position_ids": torch.where(places < cut, places, places - cut)}
    else:
        more = {"attention_mask": (places >= cut).long()}
    return {"input_ids": ids, "labels": ids.clone(), **more}


def matches_plain_pytorch(model, kind, capsys, **keys):
    train, val = rows(24, kind), rows(11, kind)
    optimizer = {"name": "sgd", "lr": 0.1}
    keys |= {"max_steps": STEPS, "global_batch_size": BATCH, "capture": True}
    result = Trainer(model=model, data=(train, val), optimizer=optimizer, **keys).fit()
    assert "without its kernel" not in "".join(capsys.readouterr())

    def loss(model, columns):
        return model(**dict(zip(train, columns, strict=True)), use_cache=False).loss

    sgd = lambda weights: torch.optim.SGD(weights, 0.1)  # noqa: E731
    expected, _ = reference.train(model, tuple(train.values()), STEPS, BATCH, sgd, objective=loss)
    reference.assert_same_weights(result.model, expected)
    assert result.metrics["val_loss"] == pytest.approx(
        loss(expected.eval(), val.values()).item(), abs=1e-4
    )
    assert summary(result.run_dir)["replayed"]


def causal_model(**sizes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config(GROUPED | sizes))


@pytest.mark.parametrize("mode", MODES)
def test_packed_documents_train_as_in_pytorch(mode, capsys):
    matches_plain_pytorch(causal_model(), "packed", capsys, attention="splash", **MODES[mode])


def test_a_sliding_window_with_left_padding_trains_as_in_pytorch(capsys):
    model = causal_model(model_type="mistral", sliding_window=7)
    matches_plain_pytorch(model, "padded", capsys, attention="splash")


@pytest.mark.parametrize("keeps", ["inputs", "products"])
def test_t5s_learned_bias_trains_as_in_pytorch_in_the_lean_form(keeps, capsys):
    torch.manual_seed(0)
    sizes = config(T5, num_layers=2, decoder_start_token_id=0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(sizes)
    matches_plain_pytorch(model, "padded", capsys, attention="lean", remat=True, remat_keeps=keeps)
