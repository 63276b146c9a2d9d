"""What the device draws is distributed as torchvision's draws are."""

from types import SimpleNamespace

import pytest
import torch
from devices import on_device
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import v2

from xlatrain.data.sources.vision.boxes import Boxes, crop_boxes, cut_box, erased_boxes
from xlatrain.data.sources.vision.prepare import PrepareImages, resized_crops
from xlatrain.recipe.schema import Data
from xlatrain.training.objectives.mixing import Mixer

DRAWS = 1500
# The narrow one often finds no box that fits.
SHAPES = [(32, 32), (8, 60)]


def draw_boxes():
    import torch_xla

    torch_xla.manual_seed(0)
    found = {}
    for shape in SHAPES:
        images = torch.zeros(DRAWS, 1, *shape, device=torch_xla.device())
        found["crop", shape] = torch.stack(crop_boxes(images, 0.08), 1).cpu()
        found["erase", shape] = torch.stack(erased_boxes(images, 0.5), 1).cpu()
    return found


@pytest.fixture(scope="module")
def drawn():
    return on_device(draw_boxes)


def assert_alike(ours, theirs):
    theirs = torch.as_tensor(theirs, dtype=torch.float32)
    for measure in (*(lambda b, i=i: b[:, i] for i in range(4)), lambda b: b[:, 2] * b[:, 3]):
        assert ks_2samp(measure(ours), measure(theirs), method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_resized_crops_are_drawn_as_torchvisions(drawn, shape):
    torch.manual_seed(0)
    image, draw = torch.zeros(1, *shape), transforms.RandomResizedCrop.get_params
    assert_alike(
        drawn["crop", shape], [draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(DRAWS)]
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_erasing_is_drawn_as_torchvisions(drawn, shape):
    torch.manual_seed(0)
    erase, boxes = transforms.RandomErasing(0.5), []
    for _ in range(DRAWS):
        if len(pixels := (erase(torch.ones(1, *shape))[0] == 0).nonzero()):
            boxes.append([*pixels[0], *(pixels[-1] - pixels[0] + 1)])
    ours = drawn["erase", shape]
    ours = ours[ours[:, 2] > 0]
    assert len(ours) == pytest.approx(len(boxes), abs=0.06 * DRAWS)
    assert_alike(ours, boxes)


def test_cutmix_is_drawn_as_torchvisions():
    torch.manual_seed(0)
    images, cutmix = torch.zeros(2, 1, 24, 32), v2.CutMix(alpha=1.0, num_classes=2)
    corners = (cutmix.make_params([images])["box"] for _ in range(DRAWS))
    ours = torch.stack([torch.cat(cut_box(images, share)) for share in torch.rand(DRAWS)])
    assert_alike(ours, [(y, x, y2 - y, x2 - x) for x, y, x2, y2 in corners])


@pytest.mark.parametrize("keys", [{"cutmix": 0.5}, {"mixup": 0.5}, {"cutmix": 0.5, "mixup": 0.5}])
def test_a_mixed_image_has_the_share_that_its_label_gets(keys):
    torch.manual_seed(0)
    images, labels = torch.eye(2)[0].view(2, 1, 1, 1).expand(2, 1, 16, 16), torch.arange(2)
    mix = Mixer(Data(name="digits", **keys), SimpleNamespace(upload=lambda tensor: tensor))
    kinds = {"cutmix": v2.CutMix, "mixup": v2.MixUp}
    theirs = v2.RandomChoice([kinds[key](alpha=0.5, num_classes=2) for key in keys])
    shares = []
    for _ in range(600):
        (mixed,), *_, share = mix([images], labels)
        assert abs(mixed[0].mean() - share) < 1e-5
        shares.append((share, theirs(images, labels)[1][0].max()))
    assert ks_2samp(*torch.tensor(shares).T, method="asymp").pvalue > 1e-3


def test_a_box_is_resized_as_torchvision_resizes_it():
    images = torch.rand(3, 3, 20, 30, generator=torch.Generator().manual_seed(0))
    boxes = [(0, 0, 20, 30), (3, 25, 4, 5), (1, 2, 19, 7)]
    ours = resized_crops(images, Boxes(*torch.tensor(boxes).float().T.contiguous()), 12, 12)
    for image, box, found in zip(images, boxes, ours, strict=True):
        wanted = v2.functional.resized_crop(image, *box, [12, 12])
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)


def test_validation_is_neither_cropped_nor_erased():
    batch = (torch.rand(8, 3, 16, 16) + 1,)
    prepare = PrepareImages(resized_crop=0.1, erase=1.0)
    assert prepare(batch, False)[0].equal(batch[0])
    assert (prepare(batch, True)[0] == 0).flatten(1).any(1).all()
