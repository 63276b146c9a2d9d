"""The `webdataset` data set: labelled pictures in tar shards, on a disk or in an object store."""

import json
import random
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from xlatrain.data.holdout import hold_out
from xlatrain.data.io import stores
from xlatrain.data.sources.streams.stream import Shard, ShardGroups, Source, Stream
from xlatrain.data.sources.vision.folders import DEFAULT_SIZE
from xlatrain.data.sources.vision.images import decode, pixels, square, suffixes
from xlatrain.data.sources.vision.loading import with_image_options
from xlatrain.data.sources.vision.transformed import Transformed
from xlatrain.data.splits import Splits
from xlatrain.errors import InputError
from xlatrain.recipe.schema import WHOLE, Data
from xlatrain.seeding import derive

# A reader mixes this many shards, through a buffer of this many pictures that are not yet decoded.
_SHARDS_AT_ONCE, _SHUFFLE_BUFFER = 4, 1000
_LABEL_FIELDS = ("cls", "cls.txt", "label", "json")

# A sample's files by their extensions, and its `__key__` and `__url__`.
Sample = dict[str, Any]


def load_shards(section: Data, seed: int) -> Splits:
    if len(section.fields) not in (0, 2):
        raise InputError("data.fields: give a picture's and a label's extension, as in [jpg, cls].")
    if section.folds or (section.val_fraction and section.val_fraction != WHOLE):
        raise InputError(
            "data.val_fraction and data.folds cannot split tar shards. Remove them, and name some "
            "shards for validation, as in val-0000.tar."
        )
    files = _find(section.root)
    # The image options are worked out on the first picture of each split, as for any other set.
    side = section.image_size or DEFAULT_SIZE
    firsts: list[Any] = [_Picture(_first(split[0]), tuple(section.fields), side) for split in files]
    splits = with_image_options(hold_out(Splits(*firsts), section, seed), section)
    train = Stream(_TarShards(files[0], splits.train), bool(section.shard))
    val = splits.val and Stream(_TarShards(files[-1], splits.val), bool(section.shard))
    return replace(splits, train=train, val=val, num_classes=None)


@dataclass(frozen=True, eq=False)
class _Picture(Dataset[tuple[torch.Tensor, int]]):
    """One sample as a data set, which reads it as `ImageFiles` reads a file."""

    sample: Sample
    fields: tuple[str, ...]
    side: int

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return pixels(square(self._image(self.side), self.side)), self._label()

    def original(self, index: int) -> tuple[Image.Image, int]:
        return self._image(None), self._label()

    def _image(self, at_least: int | None) -> Image.Image:
        usual = [name for name in self.sample if f".{name}".endswith(suffixes())]
        field = self._field(self.fields[:1] or usual, "picture")
        return decode(self._name(field), at_least, self.sample[field])

    def _label(self) -> int:
        field = self._field(self.fields[1:] or _LABEL_FIELDS, "label")
        try:
            label = json.loads(self.sample[field])
        except ValueError:
            label = None
        label = label.get("label", label.get("cls")) if isinstance(label, dict) else label
        if type(label) is not int or label < 0:
            raise InputError(f"{self._name(field)} must hold a class's number, from 0.")
        return label

    def _field(self, choices: Iterable[str], role: str) -> str:
        for field in choices:
            if field in self.sample:
                return field
        found = ", ".join(name for name in self.sample if not name.startswith("__"))
        raise InputError(
            f"{self._name('*')} has no {role}, only {found}. Add it, or set data.fields."
        )

    def _name(self, field: str) -> str:
        return f"{self.sample['__key__']}.{field} in {self.sample['__url__']}"


class _TarShards(Source):
    """`like` is the first sample as a data set, with any transform. The rest are read as it is."""

    def __init__(self, shards: list[str], like: Any) -> None:
        self._shards, self._like, self.files = shards, like, len(shards)

    def open(self, shard: Shard) -> Iterable[Sample]:
        if shard.epoch is None:
            return chain.from_iterable(map(_samples, self._shards[shard.index :: shard.count]))
        shuffled = random.Random(shard.seed).sample(self._shards, len(self._shards))
        mine = shuffled[shard.index :: shard.count]
        return ShardGroups(
            [
                partial(
                    _mixed, mine[at : at + _SHARDS_AT_ONCE], derive(shard.seed, shard.index, at)
                )
                for at in range(0, len(mine), _SHARDS_AT_ONCE)
            ]
        )

    def names(self) -> list[str]:
        first = self._like.source if isinstance(self._like, Transformed) else self._like
        return [*self._shards, first.sample["__key__"]]

    def decode(self, item: Sample) -> tuple[torch.Tensor, int]:
        like = self._like
        if isinstance(like, Transformed):
            return replace(like, source=replace(like.source, sample=item))[0]
        return replace(like, sample=item)[0]


def _find(root: str) -> list[list[str]]:
    """The training shards, followed by the validation shards if there are any."""
    found: stores.Files = {}
    for pattern in _library().shardlists.expand_urls(root):  # Such as {000..127}.
        files, is_folder = stores.list_files(pattern)
        found |= {name: "" for name in files if stores.suffix_of(name) in (".tar", ".tgz")}
    if not found:
        raise InputError(f"data.root: found no .tar shard at {stores.shown(root)}.")
    return list(map(list, stores.by_split(found, root if is_folder and pattern == root else None)))


def _first(shard: str) -> Sample:
    for sample in _samples(shard):
        return sample
    raise InputError(f"The shard {stores.shown(shard)} has no pictures. Remove it.")


def _mixed(shards: list[str], seed: int) -> Iterator[Sample]:
    in_turn = filter(None, chain.from_iterable(zip_longest(*map(_samples, shards))))
    return _library().shuffle(_SHUFFLE_BUFFER, initial=_SHUFFLE_BUFFER, seed=seed)(in_turn)


def _samples(shard: str) -> Iterator[Sample]:
    try:
        yield from _library().tariterators.group_by_keys(_members(shard))
    except InputError:
        raise
    except (tarfile.TarError, OSError, EOFError, ValueError, zlib.error) as error:
        reason = str(error.args[0] if error.args else type(error).__name__).partition("\n")[0]
        raise InputError(
            f"The shard {stores.shown(shard)} is corrupt ({reason[:200]}). Replace or remove it."
        ) from None


def _members(shard: str) -> Iterator[dict[str, Any]]:
    """Not webdataset's own loop over tarfile, which takes a damaged header for the end."""
    name = stores.shown(shard)
    with stores.open_file(shard) as file, tarfile.open(None, "r|*", file, tarinfo=_Header) as tar:
        while member := tar.next():
            content = tar.extractfile(member) if member.isreg() else None
            if content and not PurePosixPath(member.name).name.startswith((".", "__")):
                yield {"fname": member.name, "data": content.read(), "__url__": name}
            tar.members.clear()  # type: ignore[attr-defined]
        while rest := tar.fileobj.read(2**16):
            if any(rest):
                raise tarfile.ReadError("more follows its end")


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: Any, encoding: str, errors: str) -> Any:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError as error:
            if buf == bytes(tarfile.BLOCKSIZE):  # The mark of its end.
                raise
            raise tarfile.ReadError(str(error)) from None


def _library() -> Any:
    try:
        import webdataset
    except ImportError:
        raise InputError(
            "data: webdataset needs its library: pip install 'xlatrain[data]'"
        ) from None
    return webdataset
