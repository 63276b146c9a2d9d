"""New pictures are scored as the validation images were."""

from pathlib import Path

import pytest
import torch
import torchvision.transforms.functional as TF
from datafiles import write_image_folder
from PIL import Image, ImageOps
from torchvision.datasets import ImageFolder

from xlatrain import InputError, Trainer
from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.predicting import load_inputs
from xlatrain.recipe.schema import Data


def inverted(image, training):
    return image.rotate(90) if training else ImageOps.invert(image)


def as_floats(image):
    return TF.to_tensor(image.resize((8, 8))) - 0.5


def read(inputs, **keys):
    """What `predict` would feed, and the validation images."""
    section = Data(**{"name": "image_folder", "root": "images", "image_size": 12} | keys)
    splits = load_data(section, 0)
    fed = load_inputs(inputs, section, splits, print).train
    return [torch.stack([data[i][0] for i in range(len(data))]) for data in (fed, splits.val)]


@pytest.fixture
def paths():
    return sorted(write_image_folder("images", size=(16, 24)).glob("val/*/*"))


@pytest.mark.slow
def test_files_are_scored_in_order_on_all_cores(paths):
    data = {"name": "image_folder", "root": "images", "image_size": 16, "transform": inverted}
    trainer = Trainer(model="mlp", data=data, batch_size=2, cores=4, epochs=1)
    model = trainer.fit().model

    images = [TF.to_tensor(TF.center_crop(Image.open(path), 16)) for path in paths]
    seen = TF.normalize(1 - torch.stack(images), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(trainer.predict(paths), model(seen).detach())
    for unordered in (Path("images/val"), Path("images").rglob("*.png")):
        with pytest.raises(InputError, match="which row is which"):
            trainer.predict(unordered)


@pytest.mark.parametrize("transform", [None, inverted, as_floats])
@pytest.mark.parametrize("cache", [False, True])
def test_every_form_of_a_picture_is_read_as_in_validation(paths, transform, cache):
    opened = [Image.open(path).copy() for path in paths]
    forms = [paths, tuple(map(str, paths)), opened, ImageFolder("images/val")]
    if transform:
        forms.append(torch.stack([TF.pil_to_tensor(image) for image in opened]))
    for inputs in forms:
        assert torch.equal(*read(inputs, transform=transform, cache=cache))


def test_a_photo_is_turned_upright_and_made_like_the_data_set():
    upright, exif = Image.linear_gradient("L").resize((8, 8)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90).convert("RGB").save("photo.png", exif=exif)
    with Image.open("photo.png") as photo:
        fed, _ = read(["photo.png", photo], name="digits")
    assert fed.equal(TF.pil_to_tensor(upright).expand(2, 1, 8, 8))


@pytest.mark.parametrize(
    ("second", "message"), [("gone.png", "Cannot read the image gone.png"), (3, "example 1 is int")]
)
def test_a_bad_picture_is_named(paths, second, message):
    with pytest.raises(InputError, match=message):
        read([paths[0], second])


def test_two_data_sets_are_refused(paths):
    images = torch.zeros(3, 3, 12, 12)
    with pytest.raises(InputError, match="two data sets"):
        read(((images,), (images,)))
