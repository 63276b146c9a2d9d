"""Masks move with their images, and what cannot be moved is refused."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms import v2

from xlatrain import Trainer
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.vision.prepare import PrepareImages
from xlatrain.errors import InputError
from xlatrain.recipe.schema import Data
from xlatrain.training.objectives.mixing import Mixer

IMAGES = torch.randn(16, 1, 8, 8, generator=torch.Generator().manual_seed(0))
MASKS, LABELS = (IMAGES[:, 0] > 0).long(), torch.arange(16) % 3
SIDES = st.integers(5, 24)
MOVES = st.sampled_from([{}, {"crop": 0.1}, {"crop": 0.9}, {"resized_crop": 0.1}])


def grid(height, width):
    """Images whose two channels hold each pixel's row and column, from 1."""
    places = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack(places).expand(8, -1, -1, -1) + 1


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(SIDES, SIDES, st.none() | SIDES, MOVES, st.booleans())
def test_each_pixel_of_a_mask_is_from_where_the_images_is(height, width, size, moves, flip):
    torch.manual_seed(0)
    places, prepare = grid(height, width), PrepareImages(size, flip=flip, **moves)
    images, parts = prepare((places.float(), {"mask": places, "label": LABELS[:8]}), True)
    assert parts["mask"].dtype == torch.int64 and parts["label"].equal(LABELS[:8])
    # Half a pixel to the nearest one, and at the edge, what antialiasing takes from further in.
    shrinking = max(height, width) / (size or max(height, width))
    assert (images - parts["mask"]).abs().max() <= 0.501 + 0.2 * shrinking * (shrinking > 1)


@pytest.mark.parametrize(("shape", "size"), [((9, 14), 20), ((32, 32), 8), ((21, 12), 7)])
def test_a_mask_is_resized_as_torchvision_resizes_it(shape, size):
    masks = grid(*shape)[:, 0] * 1000 + grid(*shape)[:, 1]
    resize = v2.Resize(size, v2.InterpolationMode.NEAREST_EXACT)
    expected = v2.CenterCrop(size)(resize(tv_tensors.Image(masks.float()))).long()
    _, found = PrepareImages(size)((torch.zeros(8, 3, *shape), masks), False)
    assert found.equal(expected)


def test_a_map_of_another_resolution_keeps_it():
    doubled = MASKS.repeat_interleave(2, 1).repeat_interleave(2, 2)
    images, moved = PrepareImages(crop=0.3, flip=True)((IMAGES, doubled), True)
    assert moved[:, ::2, 1::2].equal((images[:, 0] > 0).long())


def prepared(*parts, **keys):
    splits = load_data(Data(name=list(zip(IMAGES, *parts, strict=True)), **keys), seed=0)
    return splits.prepare(default_collate([splits.train[row] for row in range(16)]), True)


UNMOVABLE = {
    "box": torch.rand(16, 4),
    "boxes": torch.randint(8, (16, 4, 4)),
    "listed point": [[1.5, 2.5]] * 16,
    "channels last": MASKS[..., None],
    "flattened": MASKS.flatten(1),
}


@pytest.mark.parametrize("keys", [{"flip": True}, {"crop": 0.2}, {"image_size": 12}], ids=str)
@pytest.mark.parametrize("target", UNMOVABLE.values(), ids=UNMOVABLE)
def test_what_may_be_coordinates_is_refused_unless_it_is_invariant(target, keys):
    with pytest.raises(InputError, match=r"cannot move part 1 .* data.invariant: \["):
        prepared(target, **keys)
    kept = prepared(target, invariant=["1"], **keys)[1]
    torch.testing.assert_close(kept, prepared(target, erase=0.1)[1])


def test_labels_of_every_kind_are_left_alone():
    flags = F.one_hot(LABELS) | F.one_hot(LABELS.flip(0))
    labels = LABELS, torch.rand(16, 1), flags, torch.randn(16, 4).softmax(1)
    torch.testing.assert_close(list(prepared(*labels, flip=True)[1:]), list(labels))


@pytest.mark.parametrize("is_soft", [False, True])
def test_cutmix_cuts_the_mask_with_the_image(is_soft):
    torch.manual_seed(0)
    mix = Mixer(Data(name="digits", cutmix=1.0), SimpleNamespace(upload=lambda tensor: tensor))
    encode = (lambda m: F.one_hot(m, 2).movedim(-1, 1).float()) if is_soft else (lambda m: m)
    for _ in range(10):
        (images,), own, other, _ = mix([IMAGES], encode(MASKS))
        assert own.equal(encode((images[:, 0] > 0).long())) and other.equal(own)


class Signs(nn.Module):
    """Scores each pixel by its sign, as the masks do."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, images):
        return torch.cat([-images, images], 1) * self.gain


def shaken(batch, training):
    return tree_map(lambda part: part.roll(3, -2), batch) if training else batch


def test_a_run_trains_on_true_labels_and_moves_its_outputs_back(backend):
    moves = {"flip": True, "crop": 0.25, "device_transform": shaken, "cutmix": 1.0}
    data = {"name": (IMAGES, MASKS), **moves}
    trainer = Trainer(
        model=Signs(), data=data, batch_size=8, epochs=2, capture=True, backend=backend
    )
    result = trainer.fit()
    assert result.metrics["train_accuracy"] == 1
    torch.testing.assert_close(trainer.predict(IMAGES, passes=3), result.model(IMAGES).detach())


class Corners(Signs):
    def forward(self, images):
        return images[:, 0, 0, :4] * self.gain


@pytest.mark.slow
def test_outputs_that_may_be_points_are_not_averaged_over_passes():
    keys = {"model": Corners(), "batch_size": 16}
    result = Trainer(data=(IMAGES, torch.rand(16, 4)), loss="mse", **keys).fit()
    with pytest.raises(InputError, match=r"shape \[4\] may hold boxes or key points"):
        Trainer.load(result.run_dir, data={"flip": True}, **keys).predict(IMAGES, passes=2)


@pytest.mark.slow
def test_outputs_of_resized_crops_are_moved_back_on_a_mesh():
    places = grid(12, 12).float()
    data = {"name": (places, places[:, 0].long() % 4), "resized_crop": 0.3, "flip": True}
    trainer = Trainer(model=Signs(), data=data, batch_size=4, cores=2, parallel="spmd")
    expected = trainer.fit().model(places).detach()
    gaps = (trainer.predict(places, passes=4) - expected).abs()
    assert 0 < gaps.max() < 0.5  # The nearest pixel is half a pixel away at most.
