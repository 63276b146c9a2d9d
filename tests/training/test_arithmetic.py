"""Sampling, packing and schedules, for any sizes."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import global_batches
from torch.utils._pytree import tree_leaves

from xlatrain.backends.fixes.convolution import conv2d
from xlatrain.compiled.transforms.optimizer_settings import Setting
from xlatrain.data.loading.sampling import evaluation_indices, training_indices
from xlatrain.optim.schedules import build_schedule
from xlatrain.recipe.loading import make_recipe
from xlatrain.trees import flatten

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@quick
@given(st.integers(0, 200), st.integers(1, 8), st.integers(1, 3), st.integers(1, 5))
def test_each_steps_examples_do_not_depend_on_how_they_are_shared(spare, cores, rounds, size):
    batch = cores * rounds * size
    examples = batch + spare
    expected = global_batches(examples, batch)
    for epoch in range(2):
        shares = [
            training_indices(examples, epoch, 42, i, cores, rounds, size) for i in range(cores)
        ]
        steps = torch.stack(shares, dim=1).flatten(1)
        assert len(steps) == examples // batch
        for step in steps:
            assert sorted(step.tolist()) == sorted(next(expected).tolist())


@quick
@given(st.integers(0, 200), st.none() | st.integers(1, 250), st.integers(1, 16), st.integers(1, 9))
def test_validation_sees_each_example_at_most_once_and_misses_none(examples, most, cores, size):
    batches = [b for i in range(cores) for b in evaluation_indices(examples, most, i, cores, size)]
    seen = [index for batch in batches for index in batch.tolist()]
    assert len(seen) == len(set(seen)) == min(examples, most or examples)
    assert set(seen) <= set(range(examples))
    assert sum(len(batch) != size for batch in batches) <= 1


def curves(schedule, total, **group):
    section = make_recipe(model="mlp", data="digits", schedule=schedule).schedule
    built = build_schedule(section, [{"lr": 0.5, **group}], total, None, print)
    return {setting: curve(np.arange(total)) for setting, curve in built.items()}


@quick
@given(st.integers(4, 120))
def test_one_cycle_is_torchs(total):
    optimizer = torch.optim.Adam([torch.zeros(1)])
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=total)
    ours = curves("one_cycle", total, betas=(0.9, 0.999))
    for step in range(total):
        for setting in (Setting(0, "lr"), Setting(0, "betas", 0)):
            assert np.isclose(ours[setting][step], setting.get(optimizer.param_groups))
        optimizer.step()
        scheduler.step()


@quick
@given(st.sampled_from(["cosine", "linear", "one_cycle"]), st.integers(1, 60), st.integers(0, 80))
def test_a_schedule_rises_to_its_peak_and_then_falls(name, total, warmup):
    rates = curves({"name": name, "warmup_steps": warmup}, total)[Setting(0, "lr")]
    assert ((rates > 0) & (rates <= 0.5)).all()
    assert (np.diff(rates[:warmup]) > 0).all()
    assert (np.diff(rates[warmup:]) < 0).all()
    if 0 < warmup <= total:
        assert rates[warmup - 1] == 0.5


@quick
@given(st.integers(1, 4), st.integers(2, 5), st.integers(1, 2), st.integers(0, 3), st.booleans())
def test_a_convolution_as_a_product_equals_pytorchs(side, kernel, stride, padding, has_bias):
    assume(side + 2 * padding >= kernel)
    torch.manual_seed(0)
    tensors = [torch.randn(2, 3, side, side + 1), torch.randn(4, 3, kernel, kernel + 1)]
    tensors += [torch.randn(4)] * has_bias
    ours, theirs = (
        function(*tensors, stride=(stride, 1), padding=padding) for function in (conv2d, F.conv2d)
    )
    torch.testing.assert_close(ours, theirs)


@quick
@given(
    st.recursive(
        st.integers(0, 9).map(torch.tensor) | st.none() | st.text(max_size=2),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )
)
def test_a_tree_is_split_in_order_and_put_together_again(tree):
    skeleton, tensors = flatten(tree)
    assert tensors == [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    assert skeleton.fill(tensors) == tree
