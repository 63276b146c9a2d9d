"""Any loss gives what plain PyTorch gives on one large batch, on cores and with accumulation."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from reference import assert_same_weights, blobs, small_net, train
from runtimes import CORES
from torch import nn, optim
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from xlatrain import InputError, Trainer
from xlatrain.backends.fixes.reductions import histc

X, Y = blobs(64)
SPARSE = torch.where(X[:, 5] > 0.3, Y, -100)
VALUES = X[:, :3].exp()
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 5.0])
WHOLE = "does not add up over batches, so it is computed on each step's whole batch"
UNSLICED = "No call of the model could be split"
STEPS, BATCH, VALIDATED = 3, 16, 37
slow = partial(pytest.param, marks=pytest.mark.slow)


def of_loss(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


def assert_matches_pytorch(
    tmp_path, columns, loss=None, objective=None, model=None, tolerance=2e-5, **keys
):
    """The weights, each step's loss, and the validation loss."""
    model, plain = model or small_net(), objective or of_loss(loss)
    validation = tuple(column[:VALIDATED] for column in columns)
    result = Trainer(
        model=model,
        data=keys.pop("data", (columns, validation)),
        optimizer={"name": "sgd", "lr": 0.02},
        global_batch_size=BATCH,
        max_steps=STEPS,
        log_every=1,
        output_dir=tmp_path / f"run{len(list(tmp_path.iterdir()))}",
        **{"objective": objective} if objective else {"loss": loss},
        **{"cores": 2, "accumulate": 2, "capture": True} | keys,
    ).fit()

    sgd = partial(optim.SGD, lr=0.02)
    expected, losses = train(model, columns, STEPS, BATCH, sgd, objective=plain)
    assert_same_weights(result.model, expected, tolerance)
    assert [r["train_loss"] for r in result.history] == pytest.approx(losses, rel=1e-4, abs=1e-5)
    if loss:
        whole = plain(expected.eval(), validation).item()
        assert result.metrics["val_loss"] == pytest.approx(whole, rel=1e-4, abs=1e-5)
    return result, expected


def over_global_batches(objective, model, columns):
    batches = list(zip(*(column[:VALIDATED].split(BATCH) for column in columns), strict=True))
    return np.average([objective(model, b).item() for b in batches], weights=[16, 16, 5])


def masked_mean(output, target):
    each = F.cross_entropy(output, target, reduction="none")
    return each.sum() / (target != -100).sum().clamp(min=1)


def dice(output, target):
    chances, wanted = output.sigmoid(), (target > 2).float()
    return 1 - (2 * (chances * wanted).sum() + 1) / (chances.sum() + wanted.sum() + 1)


def pearson(output, target):
    output, target = output - output.mean(), target - target.mean()
    return 1 - (output * target).sum() / (output.norm() * target.norm())


def rmse(output, target):
    return F.mse_loss(output, target).sqrt()


def in_batch_negatives(model, batch):
    first, second = (F.normalize(model(view), dim=1) for view in batch)
    return F.cross_entropy(first @ second.T / 0.5, torch.arange(len(first), device=first.device))


ADDING_UP = {
    "cross entropy": (partial(F.cross_entropy, label_smoothing=0.1), SPARSE),
    "sum over a constant": (lambda o, t: F.mse_loss(o, t, reduction="sum") / 16, VALUES),
    "two tasks": (lambda o, t: F.cross_entropy(o, t) + 0.1 * o.square().mean(), Y),
    "masked mean": (masked_mean, SPARSE),
    "class weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS), SPARSE),
    "scaled": (lambda o, t: 0.5 * F.nll_loss(o.log_softmax(1), t).float(), SPARSE),
    "two heads": (lambda o, t: F.cross_entropy(o, t) + 0.4 * F.cross_entropy(2 * o, t), SPARSE),
    "stacked": (
        lambda o, t: torch.stack([F.cross_entropy(o * s, t) for s in (1, 2)]).mean(),
        SPARSE,
    ),
    "sum module": (nn.CrossEntropyLoss(reduction="sum"), SPARSE),
    "sum over its length": (lambda o, t: F.cross_entropy(o, t, reduction="sum") / len(t), SPARSE),
    "sum over features": (lambda o, t: (o - t).square().mean(0).sum(), VALUES),
    "mean over a mean": (
        lambda o, t: (o * (t > 1)).square().mean() / ((t > 1).float().mean() + 1e-9),
        VALUES,
    ),
}


@pytest.mark.parametrize("name", [*list(ADDING_UP)[:3], *map(slow, list(ADDING_UP)[3:])])
def test_a_loss_that_adds_up_is_computed_on_each_core(name, tmp_path, capsys):
    loss, target = ADDING_UP[name]
    assert_matches_pytorch(tmp_path, (X, target), loss)
    assert WHOLE not in capsys.readouterr().out


@pytest.mark.parametrize("accumulate", [1, 2])
def test_rmse_on_every_back_end(where, accumulate, tmp_path, capsys):
    # Sorted, so that the mean of the batches' errors is far from the whole set's.
    order = VALUES[:, 0].argsort()
    assert_matches_pytorch(
        tmp_path, (X[order], VALUES[order]), rmse, accumulate=accumulate, **where
    )
    printed = capsys.readouterr().out
    assert (WHOLE in printed, UNSLICED in printed) == (where["cores"] * accumulate > 1, False)


NOT_ADDING_UP = {
    # No batch reaches the floor at first, so its values alone would pass the trial.
    "free bits": (lambda o, t: F.mse_loss(o, t) + o.square().mean().clamp(min=9), VALUES),
    "two denominators": (lambda o, t: F.cross_entropy(o, t) + o.square().mean(), SPARSE),
    # While the outputs are far from all targets, every batch has nearly the same error.
    "far targets": (rmse, 2000 + VALUES),
    # No pair is within this margin at first.
    "pairs": (lambda o, t: F.mse_loss(o, t) + (o @ o.T - 9).relu().sum(), VALUES),
    "dice": (dice, VALUES),
    "pearson": (pearson, VALUES),
    "a sum and a mean": (
        lambda o, t: 0.1 * F.mse_loss(o, t, reduction="sum") + F.l1_loss(o, t),
        VALUES,
    ),
    "hardest examples": (lambda o, t: (o - t).square().sum(1).topk(1).values.mean(), VALUES),
    "neighbours": (lambda o, t: (o - t.roll(1, 0)).square().mean(), VALUES),
    # Its value is 0 in any batch.
    "advantages": (lambda o, t: ((o - o.detach()).exp() * (t - t.mean())).mean(), VALUES),
}


@pytest.mark.parametrize("name", [*list(NOT_ADDING_UP)[:3], *map(slow, list(NOT_ADDING_UP)[3:])])
def test_any_other_loss_is_computed_on_the_whole_batch(name, tmp_path, capsys):
    loss, target = NOT_ADDING_UP[name]
    assert_matches_pytorch(tmp_path, (X, target), loss)
    assert WHOLE in capsys.readouterr().out


def test_a_rare_ignored_label_is_found_beyond_the_examples_that_are_tried(tmp_path, capsys):
    def loss(output, target):
        return F.cross_entropy(output, target) + output.square().mean()

    for row in 3, 40:  # The trial's examples cannot hold both, and be even.
        labels = Y.index_fill(0, torch.tensor([row]), -100)
        data = TensorDataset(X, labels), TensorDataset(X[:VALIDATED], labels[:VALIDATED])
        assert_matches_pytorch(tmp_path, (X, labels), loss, data=data, accumulate=1)
        assert WHOLE in capsys.readouterr().out


@pytest.mark.slow
def test_examples_of_other_lengths_do_not_count_as_ignored_labels(tmp_path, capsys):
    def objective(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output, batch[1]) + output.square().mean()

    def collate(examples):
        x, labels, tokens = zip(*examples, strict=True)
        return torch.stack(x), torch.stack(labels), pad_sequence(tokens, batch_first=True)

    rows = [(X[i], Y[i], torch.ones(1 + i % 16 // 15, dtype=torch.long)) for i in range(len(X))]
    data = {"name": lambda: rows, "collate_fn": collate}
    assert_matches_pytorch(tmp_path, (X, Y), objective=objective, data=data)
    assert WHOLE not in capsys.readouterr().out


@pytest.mark.slow
def test_a_loss_that_fails_on_one_large_example_is_tried_on_more(tmp_path, capsys):
    def loss(output, target):
        return F.binary_cross_entropy_with_logits(output.squeeze(), target)

    model = nn.Sequential(nn.AdaptiveAvgPool1d(6), nn.Linear(6, 1))
    columns = X.repeat_interleave(8400, 1), (Y > 0).float()
    assert_matches_pytorch(tmp_path, columns, loss, model=model, accumulate=1)
    assert WHOLE not in capsys.readouterr().out


def large(*layers):
    """With enough parameters for the trial to skip like layers."""
    model = nn.Sequential(*layers)
    model.unused = nn.Parameter(torch.zeros(30_000_001), requires_grad=False)
    return model


@pytest.mark.slow
def test_like_layers_that_change_the_shape_are_not_skipped(tmp_path):
    halving = [nn.Conv1d(1, 1, 2, stride=2) for _ in range(3)]
    model = large(nn.Unflatten(1, (1, 24)), *halving, nn.Flatten(), nn.Linear(3, 3))
    assert_matches_pytorch(tmp_path, (X.repeat(1, 4), VALUES), rmse, model=model, cores=1)


@pytest.mark.slow
def test_layers_that_the_trial_skips_are_shared_out_too():
    class Counting(nn.Linear):
        """Adds the size of its batch, by too little for the trial to see."""

        def forward(self, x):
            return torch.cat([super().forward(x)[:, 1:], x[:, :1] * 0 + 1e-9 * len(x)], 1)

    def objective(model, batch):
        output = model[2](model[1](model[0](batch[0])))
        return {"loss": rmse(output, batch[0]), "rows": 1e9 * output[:, -1].mean()}

    model = large(*(Counting(6, 6) for _ in range(3)))
    keys = {"batch_size": 4, "cores": 1, "accumulate": 2, "max_steps": 1}
    result = Trainer(model=model, data=(X, Y), objective=objective, **keys).fit()
    assert result.metrics["train_rows"] == pytest.approx(4)


def test_what_a_hook_collects_inside_the_model_is_of_the_whole_batch(tmp_path, capsys):
    def objective(model, batch):
        hidden = []
        with model[0].register_forward_hook(lambda _, __, output: hidden.append(output)):
            output = model(batch[0])
        return F.mse_loss(output, batch[1]) + torch.cat(hidden).mean(0).square().sum()

    assert_matches_pytorch(tmp_path, (X, VALUES), objective=objective, accumulate=1)
    assert UNSLICED not in capsys.readouterr().out


def test_in_batch_negatives_and_their_validation_over_global_batches(where, tmp_path):
    columns = X, X + 0.3 * X.roll(1, 1)
    result, expected = assert_matches_pytorch(
        tmp_path, columns, objective=in_batch_negatives, **where
    )
    validated = over_global_batches(in_batch_negatives, expected, columns)
    assert result.metrics["val_loss"] == pytest.approx(validated, rel=1e-4)


def test_a_summed_objective_is_added_up(tmp_path, capsys):
    def vae(model, batch):
        output = model(batch[0])
        return 0.1 * (
            F.mse_loss(output, batch[1], reduction="sum") - (1 + output - output.exp()).sum()
        )

    result, expected = assert_matches_pytorch(tmp_path, (X, VALUES), objective=vae)
    whole = vae(expected, (X[:VALIDATED], VALUES[:VALIDATED])).item()
    assert result.metrics["val_loss"] == pytest.approx(whole, rel=1e-4)
    assert WHOLE not in capsys.readouterr().out


class Towers(nn.Module):
    """It computes its own loss, one of its parts takes time first, and one leaves a term behind."""

    class Penalised(nn.Sequential):
        def forward(self, x):
            output = super().forward(x)
            self.penalty = output.square().mean()
            return output

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.recurrent = self.Penalised(nn.Linear(6, 6), nn.Tanh()), nn.RNN(2, 3)
        self.decoder, self.scale = nn.Bilinear(6, 6, 3), nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        code = self.encoder(x)
        first = self.decoder(code, code - code.mean(0))
        second = self.recurrent(x.view(-1, 3, 2).transpose(0, 1))[0][-1]
        labels = torch.arange(len(x), device=x.device)
        penalty, self.encoder.penalty = self.encoder.penalty, None
        return F.cross_entropy(self.scale * first @ second.T, labels) + penalty


def test_a_model_that_computes_its_own_loss(tmp_path, capsys):
    assert_matches_pytorch(tmp_path, (X, Y), objective=lambda m, b: m(b[0]), model=Towers())
    assert UNSLICED not in capsys.readouterr().out


@pytest.mark.slow
def test_clips_own_loss_compares_all_pairs_of_the_global_batch(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    tokens = {"vocab_size": 20, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 19}
    torch.manual_seed(0)
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(
            text_config=sizes | tokens,
            vision_config=sizes | {"image_size": 4, "patch_size": 2},
            projection_dim=4,
        )
    )
    ids = F.pad(torch.randint(2, 19, (64, 3)), (0, 1), value=19)

    def objective(model, batch):
        return model(input_ids=batch[0], pixel_values=batch[1], return_loss=True).loss

    columns, keys = (ids, torch.randn(64, 3, 4, 4)), {"accumulate": 1, "tolerance": 1e-3}
    assert_matches_pytorch(tmp_path, columns, objective=objective, model=clip, **keys)


TINY = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}


@pytest.mark.slow
def test_experts_are_balanced_over_the_global_batch(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    experts = {"num_local_experts": 4, "output_router_logits": True, "initializer_range": 0.3}
    config = transformers.MixtralConfig(
        num_hidden_layers=2, num_key_value_heads=2, **TINY, **experts
    )

    def objective(model, batch):
        return model(input_ids=batch[0], labels=batch[1], use_cache=False).loss

    ids, model = torch.randint(20, (64, 4)), transformers.MixtralForCausalLM(config)
    assert_matches_pytorch(tmp_path, (ids, ids), objective=objective, model=model, accumulate=1)
    printed = capsys.readouterr().out
    assert (WHOLE in printed, UNSLICED in printed) == (True, False)


@pytest.mark.slow
def test_a_token_whose_id_is_the_ignored_position_is_no_label(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(num_hidden_layers=1, **TINY, **dropout)

    def objective(model, batch):
        return model(batch[0], start_positions=batch[1], end_positions=batch[1] + 1).loss

    columns, model = (torch.randint(20, (64, 4)), Y), transformers.BertForQuestionAnswering(config)
    assert_matches_pytorch(tmp_path, columns, objective=objective, model=model, accumulate=1)
    assert WHOLE not in capsys.readouterr().out


@pytest.mark.slow
def test_outputs_too_many_to_compare_at_once_are_validated_in_blocks(capsys):
    def triplets(output, target):
        distances = (output[:, None] - output).square().sum(2)
        return (distances[:, :, None] - distances[:, None] + 1).relu().mean()

    data = (X, Y), blobs(2 * 640)  # 640 cubed is just under 2**28.
    result = Trainer(model=small_net(), data=data, loss=triplets, batch_size=32, max_steps=1).fit()

    with torch.no_grad():
        blocks = [triplets(result.model(x), None).item() for x in data[1][0].split(640)]
    assert result.metrics["val_loss"] == pytest.approx(np.mean(blocks), rel=1e-4)
    assert "val_loss is its mean over the largest blocks" in capsys.readouterr().out


def test_gradients_that_the_objective_takes_itself_are_the_whole_batchs(tmp_path):
    def objective(model, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            loss = rmse(model(x), batch[1])
            of_x, of_weight = torch.autograd.grad(loss, [x, model[0].weight], create_graph=True)
            return loss + of_x.norm() + of_weight.square().sum()

    data = {"name": lambda: (X, VALUES)}
    assert_matches_pytorch(tmp_path, (X, VALUES), objective=objective, data=data, accumulate=1)


def test_all_cores_draw_the_same_noise_for_the_loss_and_their_own_dropout(where):
    def objective(model, batch):
        noise = torch.randn_like(batch[0])
        output, is_kept = model[0](noise), model[1](torch.ones_like(noise)) != 0
        return {
            "loss": rmse(output, batch[0]),
            # Other cores computed most of these rows.
            "mismatch": (output - F.linear(noise, model[0].weight, model[0].bias)).abs().max(),
            "same_masks": (is_kept[0::2] == is_kept[1::2]).float().mean(),
        }

    model = nn.ModuleList([nn.Linear(6, 6), nn.Sequential(nn.PReLU(), nn.Dropout(0.5))])
    keys = {"global_batch_size": 32, "accumulate": 2, "max_steps": 4, "capture": True, **where}
    metrics = Trainer(model=model, data=(X, Y), objective=objective, **keys).fit().metrics
    assert metrics["train_mismatch"] < 1e-5
    assert metrics["train_same_masks"] == pytest.approx(0.5, abs=0.15)


def test_a_step_that_cannot_be_replayed_is_right_too(backend, tmp_path, capsys):
    def loss(output, target):
        return (output - target)[target > 1].square().mean()

    keys = {"backend": backend, "cores": min(CORES[backend], 2), "capture": "auto"}
    assert_matches_pytorch(tmp_path, (X, VALUES), loss, **keys)
    assert ("each core computes all of it" in capsys.readouterr().out) == (keys["cores"] > 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"parallel": "fsdp"}, {"parallel": "fsdp", "backend": "torch", "cores": 2}, {"remat": ["0"]}],
    ids=str,
)
def test_accumulation_beside_sharding_and_remat(keys, tmp_path):
    assert_matches_pytorch(tmp_path, (X, VALUES), dice, **keys)


@pytest.mark.parametrize("loss", [rmse, slow(partial(F.mse_loss, reduction="sum"))])
def test_a_users_own_step_gets_the_whole_batch(loss):
    def step(model, optimizers, batch):
        optimizers["all"].zero_grad()
        (value := 0.1 * loss(model(batch[0]), batch[1])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizers["all"].step()
        return value

    result = Trainer(
        model=small_net(),
        data=(X, VALUES),
        step=step,
        optimizers={"all": {"name": "sgd", "lr": 0.5}},
        global_batch_size=BATCH,
        max_steps=STEPS,
        cores=2,
    ).fit()

    sgd, objective = partial(optim.SGD, lr=0.5), of_loss(lambda o, t: 0.1 * loss(o, t))
    expected, losses = train(
        small_net(), (X, VALUES), STEPS, BATCH, sgd, clip=0.1, objective=objective
    )
    assert_same_weights(result.model, expected, tolerance=2e-5)
    assert result.metrics["train_loss"] == pytest.approx(np.mean(losses), rel=1e-4)


@pytest.mark.parametrize("says_so", ["weight", slow("whole_batch_loss")])
def test_the_user_can_ask_for_the_mean_of_the_cores_losses(says_so):
    def objective(model, batch):
        loss = rmse(model(batch[0].view(8, 6)), batch[1])
        return {"loss": loss, "weight": 8} if says_so == "weight" else loss

    keys = {
        "cores": 2,
        "batch_size": 8,
        "max_steps": STEPS,
        "optimizer": {"name": "sgd", "lr": 0.1},
    }
    keys |= {} if says_so == "weight" else {"whole_batch_loss": False}
    result = Trainer(model=small_net(), data=(X, VALUES), objective=objective, **keys).fit()

    def by_core(model, batch):
        return sum(rmse(model(batch[0][i::2]), batch[1][i::2]) for i in range(2)) / 2

    sgd = partial(optim.SGD, lr=0.1)
    expected, _ = train(small_net(), (X, VALUES), STEPS, BATCH, sgd, objective=by_core)
    assert_same_weights(result.model, expected)


def test_a_loss_that_takes_only_one_cores_batch_is_refused_with_its_line():
    def objective(model, batch):
        return rmse(model(batch[0].view(8, 6)), batch[1])

    with pytest.raises(InputError, match=r"(?s)view\(8, 6\).*whole_batch_loss: false"):
        Trainer(
            model=small_net(), data=(X, VALUES), objective=objective, cores=2, batch_size=8
        ).fit()


def test_batches_of_other_shapes_cannot_be_joined():
    def collate(examples):
        x, target = torch.utils.data.default_collate(examples)
        return x[:, None].repeat(1, 1 + int(x[0, 0] > 0), 1), target

    data = {"name": TensorDataset(X, VALUES), "collate_fn": collate}
    trainer = Trainer(
        model=small_net(), data=data, loss=lambda o, t: rmse(o.mean(1), t), cores=2, batch_size=4
    )
    with pytest.raises(InputError, match="Pad them to a fixed length"):
        trainer.fit()


# Losses are composed of errors for each value, reductions over the batch, and ways to join them.
ERRORS = [
    lambda o, t: (o - t).square(),
    lambda o, t: F.softplus(o) * t,
    lambda o, t: (o - o.mean(0) - t).square(),
]
REDUCTIONS = [
    lambda e, t: e.mean(),
    lambda e, t: e.sum() / 50,
    lambda e, t: e.sum() / len(e),
    lambda e, t: (e * (t > 1)).sum() / (t > 1).sum().clamp(min=1),
    lambda e, t: e.mean(0).square().mean() / 10,
    lambda e, t: e.flatten().logsumexp(0) / 10,
]
ONE_TERM = [lambda a: a, lambda a: 0.3 * a + 1, torch.sqrt, lambda a: a.clamp(max=3)]
TWO_TERMS = [lambda a, b: a + 0.1 * b, lambda a, b: a / (b + 1), torch.maximum]


def term(error, reduction):
    return lambda o, t: REDUCTIONS[reduction](ERRORS[error](o, t), t)


def composed(shape):
    kind, choice, *parts = shape
    if kind == "term":
        return term(choice, *parts)
    join, inner = (ONE_TERM if len(parts) == 1 else TWO_TERMS)[choice], list(map(composed, parts))
    return lambda o, t: join(*(part(o, t) for part in inner))


def index_of(choices):
    return st.integers(0, len(choices) - 1)


SHAPES = st.recursive(
    st.tuples(st.just("term"), index_of(ERRORS), index_of(REDUCTIONS)),
    lambda part: (
        st.tuples(st.just("one"), index_of(ONE_TERM), part)
        | st.tuples(st.just("two"), index_of(TWO_TERMS), part, part)
    ),
    max_leaves=3,
)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("examples", [4, slow(25)])
def test_a_loss_composed_at_random(examples, tmp_path):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(SHAPES, st.sampled_from([(2, 2), (4, 1), (1, 2)]))
    def check(shape, parts):
        assert_matches_pytorch(
            tmp_path, (X, VALUES), composed(shape), cores=parts[0], accumulate=parts[1]
        )

    check()


@pytest.mark.parametrize("bounds", [(4, 0, 4), (3, -2, 5), (9, 1, 4)])
def test_a_histogram_of_whole_numbers_counts_as_that_of_floats_does(bounds):
    values = torch.arange(-4, 8, dtype=torch.int32).repeat_interleave(torch.arange(12))
    assert histc(values, *bounds).tolist() == torch.histc(values.float(), *bounds).tolist()
