"""Loads a built-in set of images by its name, and applies the recipe's image options."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from xlatrain.data.holdout import hold_out
from xlatrain.data.io.files import Report
from xlatrain.data.loading.collating import with_collate
from xlatrain.data.sources.vision import cifar, mnist
from xlatrain.data.sources.vision.coordinates import rows_of_classes
from xlatrain.data.sources.vision.folders import DEFAULT_SIZE, load_folder
from xlatrain.data.sources.vision.pictures import Pictures
from xlatrain.data.sources.vision.prepare import PrepareImages
from xlatrain.data.sources.vision.transformed import with_transform
from xlatrain.data.splits import Arrays, Collate, Splits, refuse_keys, validation_name
from xlatrain.errors import InputError
from xlatrain.models import timm_models
from xlatrain.recipe.lookup import resolve, suggest
from xlatrain.recipe.names import is_timm
from xlatrain.recipe.schema import Data, LabelType, Model, Normalize

# Every built-in set of images, with the usual statistics of its pixels on a scale of 0 to 1.
STATISTICS = {
    "digits": Normalize(mean=[0.3053], std=[0.376]),
    "mnist": Normalize(mean=[0.1307], std=[0.3081]),
    "fashion_mnist": Normalize(mean=[0.286], std=[0.353]),
    "cifar10": Normalize(mean=[0.4914, 0.4822, 0.4465], std=[0.247, 0.2435, 0.2616]),
    "cifar100": Normalize(mean=[0.5071, 0.4865, 0.4409], std=[0.2673, 0.2564, 0.2762]),
    "image_folder": Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
}
STATISTICS["webdataset"] = STATISTICS["image_folder"]
_LARGEST_DIGIT_VALUE = 16


def load_images(
    section: Data, seed: int, progress: Report, notice: Report, label_type: LabelType
) -> Splits:
    return with_image_options(_read(section, seed, progress, notice, label_type), section)


def with_image_options(splits: Splits, section: Data) -> Splits:
    """A built-in data set's images, as `section` wants them transformed and prepared."""
    size = section.image_size or (
        DEFAULT_SIZE if section.name in ("image_folder", "webdataset") else None
    )
    image = splits.train[0][0]
    channels, side, _ = image.shape
    splits = replace(splits, read_pictures=partial(Pictures, channels=channels, side=side))
    if section.transform is not None:
        splits, size = with_transform(splits, section, size)
        image = splits.train[0][0]
    splits = replace(splits, input_shape=tuple(image.shape), num_classes=len(splits.classes or ()))
    if section.collate_fn is not None:
        splits = with_collate(splits, Collate.shared(resolve(section.collate_fn)))
    if image.dtype != torch.uint8:  # The user's transform has scaled it already.
        return with_explicit_options(splits, section)
    normalize = STATISTICS[section.name] if section.normalize is True else section.normalize
    return _with(splits, PrepareImages.of(section, size, normalize or None))


def _read(
    section: Data, seed: int, progress: Report, notice: Report, label_type: LabelType
) -> Splits:
    name = section.name
    if name not in STATISTICS:
        raise InputError(f"data.name: there is no data set '{name}'.{suggest(name, STATISTICS)}")
    refuse_keys(section, ("args",), f"is for your own function, and {name} takes none")
    if name == "image_folder":
        return load_folder(section, seed, progress, notice, label_type)
    if name == "digits":
        refuse_keys(section, ("url",), "does not apply to digits, which needs no download")
        if section.val_fraction is None and not section.folds:
            section, seed = section.model_copy(update={"val_fraction": 0.2}), 0
        return hold_out(_load_digits(), section, seed)
    validation_name(["test"], (), section)  # Any other is refused before the download.
    load = mnist.load_mnist if name in mnist.EDITIONS else cifar.load_cifar
    splits = load(name, Path(section.root).expanduser(), section.url, progress)
    return hold_out(replace(splits, test_split=f"the test split of {name}"), section, seed)


def with_explicit_options(splits: Splits, section: Data) -> Splits:
    """Prepares the images with only the options that the recipe sets."""
    normalize = section.normalize if isinstance(section.normalize, Normalize) else None
    prepare = PrepareImages.of(section, section.image_size, normalize)
    return splits if replace(prepare, invariant=()) == PrepareImages() else _with(splits, prepare)


def with_models_statistics(splits: Splits, section: Data, model: Model | None) -> Splits:
    """Where the recipe asks for the usual statistics, a pretrained timm model's are used."""
    prepare, shape = splits.prepare, splits.input_shape
    if not (model and model.pretrained and is_timm(model.name) and section.normalize is True):
        return splits
    if not (isinstance(prepare, PrepareImages) and prepare.normalize and shape):
        return splits
    own = timm_models.statistics(model, channels=shape[0])
    return replace(splits, prepare=replace(prepare, normalize=own or prepare.normalize))


def _with(splits: Splits, prepare: PrepareImages) -> Splits:
    shape = None if splits.input_shape is None else prepare.output_shape(splits.input_shape)
    if prepare.moves_at_random or (prepare.size and not splits.read_pictures):
        prepare = replace(prepare, invariant=(*prepare.invariant, *rows_of_classes(splits)))
    elif splits.read_pictures:  # Its labels are for the pictures at any size.
        prepare = replace(prepare, invariant=("1",))
    return replace(splits, prepare=prepare, input_shape=shape)


def _load_digits() -> Splits:
    """scikit-learn's 1,797 handwritten digits, which need no download."""
    import sklearn.datasets  # Slow to import, and no other source needs it.

    digits = sklearn.datasets.load_digits()
    images = (
        torch.from_numpy(digits.images * (255 / _LARGEST_DIGIT_VALUE)).round().byte().unsqueeze(1)
    )
    labels = torch.from_numpy(digits.target).long()
    return Splits(Arrays((images, labels)), classes=[str(digit) for digit in range(10)])
