"""Image folders as people really have them."""

import io
import os
import pickle
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from datafiles import image_files, write_files, write_image_folder
from PIL import Image, ImageOps
from torch.utils.data import default_collate
from torchvision import datasets, transforms

from xlatrain.data.sources.load import load_data
from xlatrain.data.sources.vision.images import decode
from xlatrain.data.splits import Arrays
from xlatrain.errors import InputError
from xlatrain.recipe.schema import WHOLE, Data

GREYS = np.kron(np.array([[0, 80, 160], [240, 40, 200]], np.uint8), np.ones((8, 8), np.uint8))


def load(root, notice=print, **keys):
    return load_data(Data(name="image_folder", root=str(root), **keys), 0, notice=notice)


def whole(split):
    return default_collate([split[index] for index in range(len(split))])


def renamed(files, old, new):
    return {name.replace(old, new): data for name, data in files.items()}


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(("size", "sent"), [((16, 16), 16), ((50, 37), 24), ((30, 71), 24)])
def test_matches_torchvision(tmp_path, size, sent, cache):
    splits = load(write_image_folder(tmp_path, size=size), image_size=24, cache=cache)
    pipeline = [transforms.Resize(24), transforms.CenterCrop(24), transforms.ToTensor()]
    pipeline.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    expected = whole(datasets.ImageFolder(tmp_path / "val", transforms.Compose(pipeline)))
    batch = whole(pickle.loads(pickle.dumps(splits.val)))
    assert batch[0].shape[1:] == (3, sent, sent)
    torch.testing.assert_close(splits.prepare(batch, False), expected, atol=0.036, rtol=0)


def test_one_large_image_among_many_small_ones_keeps_its_detail(tmp_path):
    write_image_folder(tmp_path, train=400, size=(8, 8))
    assert load(tmp_path).train[0][0].shape == (3, 8, 8)
    large = next(iter(image_files(1, 0, size=(64, 64)).values()))
    write_files(tmp_path, {"train/fox/zz.png": large})
    assert load(tmp_path).train[0][0].shape == (3, 224, 224)


def test_clutter_changes_nothing(tmp_path):
    files = image_files()
    image = next(iter(files.values()))
    clutter = {"train/.ipynb_checkpoints/a.png": image, "__MACOSX/train/cat/a.png": b"x"}
    clutter |= {"train/cat/._a.png": b"x", "val/dog/Thumbs.db": b"x", "val/dog/notes.txt": b"x"}
    messy = write_files(tmp_path / "messy", renamed(files, ".png", ".PNG") | clutter)
    (messy / "train/aardvark").mkdir()
    (messy / "train/cat/loop").symlink_to(messy / "train")
    notices = []
    splits, clean = load(messy, notices.append), load(write_files(tmp_path / "clean", files))
    assert splits.classes == ["cat", "dog", "fox"]
    torch.testing.assert_close(whole(splits.train), whole(clean.train))
    torch.testing.assert_close(whole(splits.val), whole(clean.val))
    assert len(notices) == 2 and "aardvark" in notices[0] and "notes.txt" in notices[1]


@pytest.mark.parametrize("name", ["valid", "Validation", "TEST", "val/val"])
def test_other_names_for_val(tmp_path, name):
    files = renamed(renamed(image_files(), "val/", f"{name}/"), "train/", "Train/")
    write_files(tmp_path / "wrapper", files)
    assert len(load(tmp_path).val) == 6


def test_val_takes_its_labels_from_train(tmp_path):
    files = image_files(classes=("ant", "bär", "猫"))
    files = {name: data for name, data in files.items() if "val/ant" not in name}
    write_files(tmp_path, renamed(files, "val/bär", unicodedata.normalize("NFD", "val/Bär")))
    splits = load(tmp_path)
    assert splits.classes == ["ant", "bär", "猫"]
    assert whole(splits.val)[1].tolist() == [1, 1, 2, 2]


def test_class_folders_alone_even_if_one_holds_trains(tmp_path):
    root = write_image_folder(tmp_path, classes=("bus", "train"), val=0) / "train"
    notices = []
    assert load(root, notices.append).classes == ["bus", "train"]
    assert "val_fraction" in notices[0]
    splits = load(root, val_fraction=0.25, cache=True)
    both = torch.cat([splits.train.columns[0], splits.val.columns[0]])
    assert (len(splits.val), len(both), len(both.unique(dim=0))) == (3, 12, 12)


def test_an_unlabelled_test_folder_is_left_out(tmp_path):
    files = image_files(val=0)
    write_files(tmp_path, files | {"test/1.png": next(iter(files.values()))})
    assert load(tmp_path).val is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val/cat": "val/cow"}, "such as 'cow'"),
        ({"train/": "seg_train/", "val/": "seg_test/"}, "looks like a split"),
        ({"cat/": "", "dog/": "", "fox/": ""}, "looks like a split"),
        ({"dog/": "cat/", "fox/": "cat/"}, "two or more"),
    ],
)
def test_layouts_that_would_mislabel(tmp_path, changes, message):
    files = image_files()
    for old, new in changes.items():
        files = renamed(files, old, new)
    with pytest.raises(InputError, match=message):
        load(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("RGBA", "png"), ("P", "gif"), ("CMYK", "jpg"), ("RGB", "bmp")],
)
def test_colour_modes(tmp_path, mode, suffix):
    Image.fromarray(GREYS).convert(mode).save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(np.asarray(decode(path), int), np.dstack([GREYS] * 3), atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, suffix):
    Image.fromarray(GREYS.astype(np.uint16) * 257).save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(decode(path), np.dstack([GREYS] * 3))


def test_a_drawing_held_in_the_alpha_channel_is_kept(tmp_path):
    Image.fromarray(np.dstack([GREYS * 0] * 3 + [255 - GREYS])).save(tmp_path / "a.png")
    assert np.array_equal(decode(tmp_path / "a.png"), np.dstack([GREYS] * 3))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GREYS).save(path := tmp_path / f"a.{suffix}", exif=exif)
    with path.open("rb") as file:
        expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    assert expected.size == ((24, 16) if orientation < 5 else (16, 24))
    assert np.array_equal(ImageOps.exif_transpose(decode(path)), expected)


def encoded(kind, **options):
    Image.fromarray(GREYS).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png_with(kind, data, flipped_bits=0):
    checksum = struct.pack(">I", zlib.crc32(kind + data) ^ flipped_bits)
    png = encoded("PNG")
    return png[:33] + struct.pack(">I", len(data)) + kind + data + checksum + png[33:]


def jpeg_with(exif, **options):
    jpeg = encoded("JPEG", **options)
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif) + 8) + b"Exif\0\0" + exif + jpeg[2:]


def tags(*entries):
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + packed + bytes(4)


BROKEN_METADATA = {
    "no header": (png_with(b"eXIf", tags((274, 3, 1, b"\1"))[6:]), 0),
    "bad checksum": (png_with(b"eXIf", tags(), flipped_bits=1), 0),
    "huge comment": (png_with(b"zTXt", b"note\0\0" + zlib.compress(bytes(2**21))), 0),
    "garbage": (jpeg_with(b"garbage here", dpi=(72, 72)), 0),
    "empty": (jpeg_with(b""), 0),
    "resolution as one letter": (jpeg_with(tags((282, 2, 2, b"7"), (296, 3, 1, b"\2"))), 0),
    "turned, with a mistyped tag": (jpeg_with(tags((274, 3, 1, b"\6"), (282, 2, 3, b"72"))), -1),
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("fault", BROKEN_METADATA)
def test_sound_pixels_are_read_whatever_the_metadata(tmp_path, fault):
    content, turns = BROKEN_METADATA[fault]
    (path := tmp_path / "picture").write_bytes(content)
    np.testing.assert_allclose(np.array(decode(path), int)[..., 0], np.rot90(GREYS, turns), atol=2)


def test_every_format_that_pillow_decodes_is_found_and_read(tmp_path):
    kinds = ("avif", "jp2", "tga", "pcx", "qoi", "sgi", "dds", "mpo")
    for label in "ab":
        (tmp_path / label).mkdir()
        for kind in (*kinds, "eps", "pdf"):
            Image.fromarray(GREYS).convert("RGB").save(tmp_path / label / f"picture.{kind}")
    images, _ = whole(load(tmp_path, image_size=16).train)
    assert len(images) == 2 * len(kinds)
    assert (images.float() - torch.tensor(GREYS[:, 4:20])).abs().mean((1, 2, 3)).max() < 2


def test_tiny_imagenet_takes_its_validation_classes_from_its_annotations(tmp_path):
    files, lines = {}, []
    for number, (name, content) in enumerate(image_files().items()):
        split, label, _ = name.split("/")
        if split == "val":
            lines.append(f"val_{number}.JPEG\t{label}\t0\t0\t63\t63\n")
        files[f"{split}/{label * (split == 'train')}/images/{split}_{number}.JPEG"] = content
    write_files(tmp_path, files)
    with pytest.raises(InputError, match="all its images in 'images', which is not a class"):
        load(tmp_path)
    (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    clean = write_image_folder(tmp_path / "val/.clean")
    torch.testing.assert_close(whole(load(tmp_path).val), whole(load(clean).val))


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("kept", [0, 300])
def test_a_corrupt_image_is_named(tmp_path, cache, kept):
    files = image_files()
    write_files(tmp_path, files | {"train/dog/bad.png": next(iter(files.values()))[:kept]})
    with pytest.raises(InputError, match=r"dog/bad\.png"):
        whole(load(tmp_path, image_size=8, cache=cache).train)
    assert not list(tmp_path.rglob("*.uint8"))


@pytest.mark.parametrize(("count", "named"), [(3, 3), (100, 100), (130, 100)])
def test_caching_names_the_corrupt_images_together(tmp_path, count, named):
    bad = {f"train/dog/bad-{number}.png": b"no picture" for number in range(count)}
    write_files(tmp_path, image_files() | bad)
    with pytest.raises(InputError) as caught:
        load(tmp_path, image_size=8, cache=True)
    assert sum(name in str(caught.value) for name in bad) == named
    assert ("More images" in str(caught.value)) == (count > named)
    assert not list(tmp_path.rglob("*.uint8"))


def test_a_folder_that_is_scored_whole_is_cached_once(tmp_path):
    write_image_folder(tmp_path, val=0)
    section = Data(name="image_folder", root=str(tmp_path), cache=True)
    splits = load_data(section.model_copy(update={"val_fraction": WHOLE}), 0)
    torch.testing.assert_close(whole(splits.val), whole(load(tmp_path).train))
    assert len(list(tmp_path.rglob("*.uint8"))) == 1


def test_the_cache_is_reused_until_a_file_changes(tmp_path):
    def caches():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("train-*.uint8")}

    first = load(write_image_folder(tmp_path), cache=True).train
    made = caches()
    assert type(first) is Arrays
    load(tmp_path, cache=True)
    assert caches() == made
    Image.new("RGB", (16, 16)).save(min((tmp_path / "train/cat").iterdir()))
    assert not load(tmp_path, cache=True).train[0][0].any()
    assert first[0][0].any()
    assert len(caches()) == 1
    os.truncate(next(iter(caches())), 100)
    torch.testing.assert_close(whole(load(tmp_path, cache=True).train), whole(load(tmp_path).train))


def test_a_read_only_root_is_cached_elsewhere(tmp_path, monkeypatch):
    root = write_image_folder(tmp_path / "root")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # Modes do not stop the superuser.
    assert len(load(root, cache=True).train) == 12
    assert len(list((tmp_path / "cache").rglob("*.uint8"))) == 2
    assert sorted(path.name for path in root.iterdir()) == ["train", "val"]


def test_a_transform_sees_the_whole_image_and_is_resized_after(tmp_path):
    seen = set()

    def mirror(image):
        seen.add(image.size)
        return ImageOps.mirror(image)

    write_image_folder(tmp_path, size=(32, 64))
    images, _ = whole(load(tmp_path, image_size=16, transform=mirror).val)
    assert seen == {(64, 32)}
    assert torch.equal(images, whole(load(tmp_path, image_size=16).val)[0].flip(-1))


def cropped_in_training(image, training):
    return transforms.RandomResizedCrop(12)(image) if training else image


def finer_in_validation(image, training):
    return image.resize((12, 12) if training else (20, 20))


@pytest.mark.parametrize(
    ("transform", "train", "val"),
    [
        (transforms.Resize((10, 30)), (10, 30), (10, 30)),
        (transforms.Resize((300, 300)), (300, 300), (300, 300)),
        (transforms.Resize(12), (12, 12), (12, 12)),
        (cropped_in_training, (12, 12), (12, 12)),
        (finer_in_validation, (12, 12), (20, 20)),
        (ImageOps.mirror, (224, 224), (224, 224)),
    ],
)
def test_the_size_that_a_transform_gives_is_kept(tmp_path, transform, train, val):
    splits = load(write_image_folder(tmp_path, size=(32, 48)), transform=transform)
    assert splits.input_shape == (3, *train)
    assert splits.prepare(whole(splits.train), True)[0].shape[2:] == train
    assert splits.prepare(whole(splits.val), False)[0].shape[2:] == val
