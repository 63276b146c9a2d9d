"""A run's folder, on a disk or in an object store."""

import json
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.registry import known_implementations

from xlatrain.errors import InputError, RunError
from xlatrain.runs import durable, strict_json

FORMAT = 1
MARKER = "run.json"
RECIPE = "recipe.yaml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
WEIGHTS = "model.safetensors"
# In its place, for a run that trains an adapter: all but the base.
TRAINED = "trained.safetensors"
VAL_OUTPUTS = "val_outputs.npz"
REPORT = "report.html"
LIVE = "live.json"
TENSORBOARD = "tensorboard"
PROFILE = "profile"
CHECKPOINTS = "checkpoints"
RUN_FILES = (
    RECIPE,
    METRICS,
    SUMMARY,
    WEIGHTS,
    TRAINED,
    VAL_OUTPUTS,
    REPORT,
    LIVE,
    TENSORBOARD,
    PROFILE,
    CHECKPOINTS,
    # For Hugging Face's `from_pretrained`.
    "adapter_config.json",
    "adapter_model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "tokenizer.model",
)

_BYTES_AT_ONCE = 64 * 2**20

# Called now and then during long work, to show that it has not hung.
Heartbeat = Callable[[], None]


def unwatched() -> None:
    """The `Heartbeat` of work that nobody watches."""


class RunFolder:
    """Files by name, each written whole or not at all. Nothing is created before a first write.

    Reading a missing file raises FileNotFoundError. Every other failure is a RunError, so that
    a store out of reach never looks like an empty one.
    """

    def __init__(self, location: str) -> None:
        location = location.removeprefix("file://")
        self.is_local = "://" not in location
        if self.is_local:
            self.location = str(Path(location).expanduser().absolute())
            with suppress(PermissionError):
                if Path(self.location).is_file():
                    raise self._not_a_folder()
        else:
            require_backend(location)
            self.location = location.rstrip("/")

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RunFolder, (self.location,)

    @classmethod
    def fresh(cls, name: str) -> "RunFolder":
        """Create a folder under runs/ that no other run has."""
        label = re.sub(r"[^\w-]+", "-", name).strip("-")[:50] or "run"
        stem = f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"
        path = Path(stem)
        try:
            path.parent.mkdir(exist_ok=True)
            while True:
                with suppress(FileExistsError):
                    path.mkdir()
                    return cls(str(path))
                path = Path(f"{stem}-{secrets.token_hex(2)}")
        except OSError as error:
            raise InputError(f"Cannot create {path.absolute()}: {error}. Set output_dir.") from None

    def claim(self) -> bool:
        """Mark the folder as a run's, and say whether it already was one."""
        with self.as_output_dir():
            if self.is_file(""):
                raise self._not_a_folder()
            if self._is_run():
                return True
            if foreign := [name for name in (MARKER, *RUN_FILES) if self.files(name)]:
                raise InputError(
                    f"{self.location} is not an xlatrain run, and a run there would overwrite "
                    f"{', '.join(foreign)}. Choose another output_dir."
                )
            self.write_json(MARKER, {"format": FORMAT})
            return False

    @contextmanager
    def as_output_dir(self) -> Iterator[None]:
        """Turn the block's I/O errors into an InputError that blames `output_dir`."""
        try:
            yield
        except (RunError, OSError) as error:
            raise InputError(
                f"Cannot keep a run in {self.location}. Fix the cause or choose another "
                f"output_dir. {error}"
            ) from None

    def locate(self, name: str) -> str:
        """The path or URL of a file in the folder."""
        return f"{self.location}/{name}" if name else self.location

    def exists(self, name: str) -> bool:
        return self._kind(name) is not None

    def is_file(self, name: str) -> bool:
        return self._kind(name) == "file"

    def final_weights(self) -> str | None:
        """The name of the file that a run wrote when it finished, if there is one."""
        return next(filter(self.exists, (WEIGHTS, TRAINED)), None)

    def children(self, name: str) -> list[str]:
        """The names directly inside a subfolder; none if it is missing."""
        path = self._path(name)
        with suppress(FileNotFoundError), self._reading(name):
            listed = {entry.rstrip("/") for entry in self._fs.ls(path, detail=False)}
            return sorted(PurePosixPath(entry).name for entry in listed - {path})
        return []

    def files(self, name: str) -> list[str]:
        """Every file at or under `name`."""
        if self.is_file(name):
            return [name]
        return [file for child in self.children(name) for file in self.files(f"{name}/{child}")]

    def read_bytes(self, name: str) -> bytes:
        with self._reading(name):
            return self._fs.cat_file(self._path(name))

    def read_into(self, name: str, start: int, buffer: memoryview) -> bool:
        """Fill `buffer` with the bytes from `start` on, and say whether there were enough."""
        with self._reading(name), self._fs.open(self._path(name), cache_type="none") as file:
            file.seek(start)
            while buffer and (count := file.readinto(buffer[:_BYTES_AT_ONCE])):
                buffer = buffer[count:]
        return not buffer

    def version(self, name: str) -> tuple[int, Any]:
        """A file's size, and something that changes when it is written again."""
        with self._reading(name):
            info = self._fs.info(self._path(name))
        return info["size"], next(
            filter(None, map(info.get, ("generation", "ETag", "mtime"))), None
        )

    def read_text(self, name: str) -> str:
        return self.read_bytes(name).decode("utf-8-sig")

    def read_json(self, name: str) -> Any:
        return json.loads(self.read_bytes(name))

    @contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        """Yield a path at which the file can be read."""
        if self.is_local:
            yield Path(self.locate(name))
            return
        with tempfile.TemporaryDirectory(prefix="xlatrain-") as scratch:
            copy = Path(scratch, "download")
            with self._reading(name):
                self._fs.get_file(self._path(name), str(copy))
            yield copy

    def write_bytes(self, name: str, content: bytes) -> None:
        if self.is_local:
            with self._failing("write", name):
                durable.write_bytes(Path(self.locate(name)), content)
            return
        with self.writing(name) as draft:
            draft.write_bytes(content)

    def write_text(self, name: str, text: str) -> None:
        self.write_bytes(name, text.encode())

    def write_json(self, name: str, value: Any) -> None:
        self.write_text(name, strict_json.dumps(value, indent=2) + "\n")

    def renew_json(self, name: str, value: Any) -> None:
        """Rewrite a small file that changes every few seconds. On a disk it is done in place."""
        if not self.is_local:
            self.write_json(name, value)
            return
        with self._failing("write", name):
            durable.overwrite(Path(self.locate(name)), strict_json.dumps(value).encode())

    def put(self, local_path: str | Path, name: str) -> None:
        """Copy in a file, or a tree one whole file at a time."""
        source = Path(local_path)
        if source.is_dir():
            for child in sorted(source.iterdir()):
                self.put(child, f"{name}/{child.name}")
        else:
            with self.writing(name) as draft:
                shutil.copyfile(source, draft)

    @contextmanager
    def writing(self, name: str, progress: Heartbeat = unwatched) -> Iterator[Path]:
        """Yield a local path to write. It is published as `name` only if the block succeeds."""
        try:
            if self.is_local:
                with durable.replacing(Path(self.locate(name))) as draft:
                    yield draft
                return
            # fsspec's own file objects would publish half an object when closed by an error.
            with tempfile.TemporaryDirectory(prefix="xlatrain-") as scratch:
                draft = Path(scratch, PurePosixPath(name).name)
                yield draft
                watcher = fsspec.Callback(hooks={"progress": lambda *_, **__: progress()})
                with self._failing("write", name):
                    self._fs.put_file(str(draft), self._path(name), callback=watcher)
        except OSError as error:
            raise self.failure("write", name, error) from error

    def remove(self, name: str) -> None:
        """Remove a file or a tree, if it is there."""
        with self._failing("remove", name), suppress(FileNotFoundError):
            if self.is_local:
                durable.remove(Path(self.locate(name)))
            else:
                # Not `rm`, which would take brackets in the location for a pattern.
                for file in self.files(name):
                    self._fs.rm_file(self._path(file))

    def failure(self, verb: str, name: str, error: Exception) -> RunError:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return RunError(f"Could not {verb} {self.locate(name)}: {reason}.")

    @cached_property
    def _fs(self) -> fsspec.AbstractFileSystem:
        if self.is_local:
            return fsspec.filesystem("file")
        # Other processes write here too, so a remembered listing would be stale.
        with self._failing("reach", ""):
            return fsspec.url_to_fs(
                self.location, use_listings_cache=False, skip_instance_cache=True
            )[0]

    def _path(self, name: str) -> str:
        return self._fs._strip_protocol(self.locate(name))

    def _kind(self, name: str) -> str | None:
        with suppress(FileNotFoundError), self._reading(name):
            return self._fs.info(self._path(name))["type"]
        return None

    def _is_run(self) -> bool:
        try:
            found = self.read_json(MARKER)["format"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return False
        refuse_newer(found, FORMAT, self.location)
        return found == FORMAT

    def _not_a_folder(self) -> InputError:
        return InputError(f"{self.location} is a file. Name a folder for the run.")

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        with self._failing("read", name, expected=(FileNotFoundError,)):
            yield

    @contextmanager
    def _failing(
        self, verb: str, name: str, expected: tuple[type[Exception], ...] = ()
    ) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has error classes of its own.
            if isinstance(error, (RunError, *expected)):
                raise
            raise self.failure(verb, name, error) from error


def refuse_newer(found: object, known: int, location: str) -> None:
    """Raise InputError if the stored format `found` is newer than this release's."""
    if isinstance(found, int) and found > known:
        raise InputError(
            f"{location} has format {found}, and this xlatrain reads up to format {known}. "
            "Upgrade xlatrain."
        )


def require_backend(url: str) -> None:
    """Raises InputError unless the package for the URL's protocol is installed."""
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError:
        package = known_implementations[protocol]["class"].partition(".")[0]
        fix = f"pip install {package}"
        if package == "fsspec":  # Its own backends say which client they lack.
            fix = known_implementations[protocol].get("err", f"pip install 'fsspec[{protocol}]'")
        raise InputError(f"{protocol}:// needs a package that is not installed: {fix}") from None
    except ValueError:
        raise InputError(
            f"{url}: unknown protocol {protocol!r}. Use a path, or a URL such as gs:// or s3://."
        ) from None
