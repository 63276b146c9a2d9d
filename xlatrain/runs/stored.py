"""One checkpoint's folder: tensors in safetensors files, and a manifest with their checksums.

Stores have no rename, so a checkpoint exists from the moment its manifest does. Each save gives
its files new names. Saving a step again thus touches nothing that the old manifest lists.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast

from xlatrain.errors import RunError
from xlatrain.runs.folder import Heartbeat, RunFolder, refuse_newer

if TYPE_CHECKING:
    from torch import Tensor

    from xlatrain.sharding.shards import Shards

FORMAT = 3
MANIFEST = "manifest.json"
# Bounds the spare memory and scratch disk that saving and loading need. A tensor is never split.
FILE_BYTES = 128 * 2**20


class Damaged(Exception):
    """A checkpoint's files are missing, or do not match their checksums."""


class FileChecksum(TypedDict):
    size: int
    sha256: str


class Manifest(TypedDict):
    """What manifest.json holds, beside a checksum of itself."""

    format: int
    step: int
    best_step: int | None
    files: dict[str, FileChecksum]
    meta: dict[str, Any]
    # The names of the blocks of older records, and the newer records. Format 1 has all of them in
    # meta["history"].
    blocks: NotRequired[list[str]]
    records: NotRequired[list[dict[str, Any]]]
    # Tensors that are stored in shards: the `Index` of runs/sharded.py.
    sharded: NotRequired[dict[str, dict[str, Any]]]


@dataclass(frozen=True)
class Team:
    """The hosts that write a checkpoint together. Host 0 also writes all that is not sharded."""

    all_gather: Callable[[Any], list[Any]] = lambda value: [value]
    host: int = 0


def write(
    folder: RunFolder,
    directory: str,
    tensors: Mapping[str, Tensor | Shards],
    manifest: Manifest,
    progress: Heartbeat,
    team: Team,
) -> None:
    """Write the tensor files, add them to the manifest's `files`, and then write that."""
    from xlatrain.runs.tensor_files import write_one_by_one
    from xlatrain.sharding.shards import Shards

    mine = {n: t for n, t in tensors.items() if team.host == 0 and not isinstance(t, Shards)}
    attempt, files = secrets.token_hex(4), {}
    try:
        if sharded := {n: t for n, t in tensors.items() if isinstance(t, Shards)}:
            from xlatrain.runs.sharded import shards_to_write

            shards, manifest["sharded"] = shards_to_write(sharded, team.all_gather, team.host)
            mine |= shards
        for index, group in enumerate(_by_file(mine) if mine or team.host == 0 else ()):
            name = f"tensors-{attempt}-{index:03}.safetensors"
            with folder.writing(_join(directory, name), progress) as draft:
                write_one_by_one(draft, group, {}, progress)
                files[name] = _file_checksum(draft, progress)
        manifest["files"] = {n: f for theirs in team.all_gather(files) for n, f in theirs.items()}
    except RunError:
        with suppress(RunError, Damaged):  # Give a full disk its space back.
            sweep(folder, directory)
        raise
    if team.host > 0:
        return
    # Not strict JSON: a best score of infinity must come back as it was.
    content = json.loads(json.dumps(manifest))
    text = json.dumps({"checksum": _checksum(content), **content})
    folder.write_text(_join(directory, MANIFEST), text + "\n")


def read_manifest(folder: RunFolder, directory: str) -> Manifest | None:
    """The checked manifest, or None if the checkpoint was never finished."""
    try:
        content = folder.read_json(_join(directory, MANIFEST))
    except FileNotFoundError:
        return None
    except ValueError:
        raise Damaged(f"{MANIFEST} is not JSON") from None
    if not isinstance(content, dict):
        raise Damaged(f"{MANIFEST} is not a manifest")
    refuse_newer(content.get("format"), FORMAT, folder.locate(directory))
    if content.pop("checksum", None) != _checksum(content):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    return cast(Manifest, content)


def read_tensors(
    folder: RunFolder, directory: str, manifest: Manifest, prefix: str = "", deferred: bool = False
) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, which is taken off.

    With `deferred`, the files are checked now, and each tensor is read again when it is used.
    """
    from safetensors.torch import load

    from xlatrain.runs.tensor_files import open_tensors

    files = zip(manifest["files"], checked_files(folder, directory, manifest), strict=True)
    found = (
        (name.removeprefix(prefix), tensor)
        for file, content in files
        for name, tensor in (
            open_tensors(folder, _join(directory, file))[0] if deferred else load(content)
        ).items()
        if name.startswith(prefix)
    )
    if "sharded" not in manifest:
        return dict(found)
    from xlatrain.runs.sharded import put_together, put_together_later

    index = {
        n.removeprefix(prefix): v for n, v in manifest["sharded"].items() if n.startswith(prefix)
    }
    try:
        return (put_together_later if deferred else put_together)(found, index)
    except KeyError as shard:
        raise Damaged(f"the shard {shard} is missing") from None


def checked_files(folder: RunFolder, directory: str, manifest: Manifest) -> Iterator[bytes]:
    """Each tensor file's bytes. Raises Damaged unless they are what the manifest lists."""
    for name, expected in manifest["files"].items():
        try:
            content = folder.read_bytes(_join(directory, name))
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        if len(content) != expected["size"]:
            raise Damaged(f"{name} has {len(content)} bytes, not {expected['size']}")
        if hashlib.sha256(content).hexdigest() != expected["sha256"]:
            raise Damaged(f"{name} does not match its checksum")
        yield content


def sweep(folder: RunFolder, directory: str) -> None:
    """Remove the files that no manifest lists."""
    manifest = read_manifest(folder, directory)
    if manifest is None:
        folder.remove(directory)
        return
    for name in set(folder.children(directory)) - {MANIFEST, *manifest["files"]}:
        folder.remove(_join(directory, name))


def is_finished(folder: RunFolder, directory: str) -> bool:
    return folder.exists(_join(directory, MANIFEST))


def remove(folder: RunFolder, directory: str) -> None:
    # The manifest goes first, so that a kill leaves an unfinished checkpoint, not a damaged one.
    folder.remove(_join(directory, MANIFEST))
    folder.remove(directory)


def _by_file(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if group and size + tensor.nbytes > FILE_BYTES:
            yield group
            group, size = {}, 0
        group[name] = tensor
        size += tensor.nbytes
    yield group


def _file_checksum(path: Path, progress: Heartbeat) -> FileChecksum:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(4 * 2**20):
            digest.update(block)
            progress()
    return {"size": path.stat().st_size, "sha256": digest.hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name
