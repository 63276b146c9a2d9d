"""A run's checkpoints: which to resume from, which to keep, and saving them in the background."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

from xlatrain.errors import InputError, RunError
from xlatrain.runs import stored
from xlatrain.runs.folder import CHECKPOINTS, Heartbeat, RunFolder, unwatched
from xlatrain.runs.records import Record, RecordBlocks, read_blocks
from xlatrain.runs.stored import Damaged, Manifest, Team

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Checkpoint:
    """All that is saved of one step: tensors by name, and the rest as JSON values."""

    step: int
    # One that is being saved may hold `Shards` too.
    tensors: dict[str, Tensor]
    meta: dict[str, Any]
    # The run's metrics so far. A later checkpoint's must start with an earlier one's.
    records: list[Record] = field(default_factory=list)


class CheckpointStore:
    """Keeps the last `keep` whole checkpoints and the best. Only `save` changes the folder.

    Every manifest names the best step up to its own, so one write records both a checkpoint and
    its rank.
    """

    def __init__(
        self, folder: RunFolder, keep: int, team: Team | None = None, deferred: bool = False
    ) -> None:
        """With `deferred`, a checkpoint's tensors stay in its files until they are used."""
        if keep < 1:
            raise InputError(f"checkpoint.keep must be at least 1, not {keep}.")
        self._folder = folder
        self._keep, self._deferred = keep, deferred
        self._blocks = RecordBlocks(folder)
        self._team = team or Team()
        # Steps known to be whole, with their best step. Reading their manifests again at each
        # save would hold the GIL for as long as the history is, and stall the training loop.
        self._verified: dict[int, int | None] = {}

    def has_any(self) -> bool:
        """Whether any checkpoint was finished, be it damaged since or not."""
        return any(stored.is_finished(self._folder, _directory(step)) for step in self._steps())

    def kept(self) -> tuple[dict[int, str], int | None]:
        """Each finished checkpoint's location by its step, and the best step."""
        manifests = {}
        for step in self._steps():
            with suppress(Damaged):
                if manifest := self._manifest(step):
                    manifests[step] = manifest
        best = manifests[max(manifests)]["best_step"] if manifests else None
        return {step: self._folder.locate(_directory(step)) for step in manifests}, best

    def classes(self) -> Any:
        """The class names that the newest finished checkpoint records, or None."""
        for step in self._steps():
            with suppress(Damaged):
                if manifest := self._manifest(step):
                    return manifest["meta"].get("classes")
        return None

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint, or None if none was ever finished."""
        damage = []
        for step in self._steps():
            try:
                checkpoint = self._load(step, warn)
            except Damaged as reason:
                damage.append(f"{self._folder.locate(_directory(step))} is damaged: {reason}.")
                continue
            if checkpoint is not None:
                for finding in damage:
                    warn(f"{finding} Falling back to step {step}.")
                return checkpoint
        if damage:
            raise InputError(
                f"No checkpoint is whole. {' '.join(damage)} Restore one from a copy, or start "
                "again in another output_dir."
            )
        return None

    def require(self, step: int) -> Checkpoint:
        """Load the checkpoint of `step`, which another host has found."""
        with suppress(Damaged):
            if checkpoint := self._load(step, lambda text: None):
                return checkpoint
        raise RunError(
            f"This host cannot read {self._folder.locate(_directory(step))}, which the master "
            "resumes from. Is output_dir being changed? Run the command again."
        )

    def save(
        self, checkpoint: Checkpoint, best: bool = False, progress: Heartbeat = unwatched
    ) -> None:
        """Write a checkpoint, then prune. Saving the best step again leaves it the best."""
        step, is_master = checkpoint.step, self._team.host == 0
        try:
            steps = self._steps() if is_master else []
            self._sweep(s for s in steps if s not in self._verified)
            best_step = step if best else self._best_step((s for s in steps if s <= step), progress)
            manifest = Manifest(
                format=stored.FORMAT, step=step, best_step=best_step, files={}, meta=checkpoint.meta
            )
            if is_master:
                manifest["blocks"], manifest["records"] = self._blocks.write(checkpoint.records)
            tensors, directory = checkpoint.tensors, _directory(step)
            stored.write(self._folder, directory, tensors, manifest, progress, self._team)
        except RunError as error:
            raise RunError(
                f"The checkpoint of step {step} was not saved; earlier ones are untouched. {error} "
                "If the disk is full, free some space. Running again resumes from the last one."
            ) from error
        if not is_master:
            return
        is_again = step in steps
        self._verified[step] = best_step
        try:
            self._prune(step, progress)
            if is_again:
                self._sweep([step])
        except RunError as error:  # The work is safe, and the next save tries again.
            logging.getLogger(__name__).warning("Old checkpoints were not removed. %s", error)

    def _steps(self) -> list[int]:
        """The steps that have a folder, newest first, unfinished ones included."""
        names = self._folder.children(CHECKPOINTS)
        found = (re.fullmatch(r"step-([0-9]{9,})", name) for name in names)
        return sorted((int(match[1]) for match in found if match), reverse=True)

    def _load(self, step: int, warn: Callable[[str], None]) -> Checkpoint | None:
        self._verified.pop(step, None)
        manifest = self._manifest(step)
        if manifest is None:
            return None
        tensors = stored.read_tensors(self._folder, _directory(step), manifest, "", self._deferred)
        self._verified[step] = manifest["best_step"]
        if manifest["format"] == 1:
            records = manifest["meta"].get("history", {}).pop("records", [])
        else:
            records = read_blocks(self._folder, manifest["blocks"], warn) + manifest["records"]
        return Checkpoint(step, tensors, manifest["meta"], records)

    def _manifest(self, step: int) -> Manifest | None:
        manifest = stored.read_manifest(self._folder, _directory(step))
        if manifest and manifest["step"] != step:
            raise Damaged(f"it holds step {manifest['step']}")
        return manifest

    def _whole(self, steps: Iterable[int], progress: Heartbeat) -> Iterator[int]:
        """The steps whose files match their checksums. Each is read once in a process.

        Pruning counts only these, so that a damaged checkpoint cannot push out a good one.
        """
        for step in steps:
            with suppress(Damaged):
                if step not in self._verified and (manifest := self._manifest(step)):
                    for _ in stored.checked_files(self._folder, _directory(step), manifest):
                        progress()
                    self._verified[step] = manifest["best_step"]
            if step in self._verified:
                yield step

    def _best_step(self, steps: Iterable[int], progress: Heartbeat) -> int | None:
        return next((self._verified[step] for step in self._whole(steps, progress)), None)

    def _sweep(self, steps: Iterable[int]) -> None:
        for step in steps:
            with suppress(Damaged, RunError):  # Left for pruning, which reports a failure.
                stored.sweep(self._folder, _directory(step))

    def _prune(self, saved: int, progress: Heartbeat) -> None:
        steps = self._steps()
        recent = list(islice(self._whole(steps, progress), self._keep))
        kept = {self._verified[recent[0] if recent else saved], saved, *recent}
        for step in steps:
            if step not in kept:
                self._verified.pop(step, None)
                stored.remove(self._folder, _directory(step))
                progress()


class BackgroundSaver:
    """Saves while training goes on, one at a time. The next call after a failure raises it."""

    def __init__(self, store: CheckpointStore, progress: Heartbeat | None = None) -> None:
        self._store = store
        self._progress = progress or unwatched
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def submit(self, checkpoint: Checkpoint, best: bool = False) -> None:
        """Start saving. Nothing is copied: leave the tensors and `meta` as they are until done."""
        self.wait()
        # A daemon, so that it never delays a forced exit. A save may be cut off at any moment.
        self._thread = threading.Thread(
            target=self._save, args=(checkpoint, best), name="checkpoint", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def is_busy(self) -> bool:
        self.check()
        return self._thread is not None and self._thread.is_alive()

    def check(self) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def _save(self, checkpoint: Checkpoint, best: bool) -> None:
        try:
            self._store.save(checkpoint, best, self._progress)
        except BaseException as failure:  # A panic in a Rust library is no Exception.
            self._failure = failure


def _directory(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:09}"
