"""Downloads a file with pooch, and retries from the byte at which an attempt failed."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pooch
import requests
import urllib3

from xlatrain.data.io.files import Report, ensure, shown
from xlatrain.errors import InputError

SILENCE_SECONDS = 60.0
PAUSES_BEFORE_RETRIES = (0.5, 2.0, 5.0)
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Small, so that a slow line still gives a heartbeat.
CHUNK_BYTES = 8192


class _PassingFault(Exception):
    """A failure that another attempt may not meet."""


def fetch(
    name: str,
    folder: Path,
    *,
    home: str,
    md5: str,
    mirror: str | None,
    check: Callable[[Path], object],
    progress: Report,
) -> Path:
    """A built-in data set's file, from its home unless there is a mirror.

    A mirror may have packed the file again, so its copy has to pass `check` and not the checksum.
    """

    def make(partial: Path) -> None:
        url = f"{(mirror or home).rstrip('/')}/{name}"
        download(url, partial, progress, md5=None if mirror else md5)
        try:
            check(partial)
        except InputError as error:
            raise InputError(
                f"{shown(url)} did not give a whole {name}. Check data.url."
            ) from error

    ensure(folder / name, make, progress)
    return folder / name


def download(url: str, target: Path, progress: Report, md5: str | None = None) -> None:
    """Writes `url` to `target`. Raises InputError after four attempts that add nothing."""
    if not url.lower().startswith(("http://", "https://")):
        raise InputError("data.url must start with https:// or http://. For files, use data.root.")
    pauses = iter(PAUSES_BEFORE_RETRIES)
    with target.open("wb") as file:
        partial = _PartialFile(url, file, progress)
        while True:
            try:
                partial.complete()
                if md5 and pooch.file_hash(str(target), "md5") != md5:
                    partial.start_again("its checksum is wrong")
                return
            except (_PassingFault, requests.RequestException) as fault:
                # A long download over a poor line may be cut any number of times.
                pause = PAUSES_BEFORE_RETRIES[0] if partial.has_advanced else next(pauses, None)
                if pause is None or isinstance(fault, ValueError):
                    raise _failure(url, _reason(fault)) from fault
                progress(f"Downloading {shown(url)} again: {_reason(fault)}")
                time.sleep(pause)


class _PartialFile:
    """The file that pooch writes to. It reports progress, and resumes, which pooch does not."""

    def __init__(self, url: str, file: IO[bytes], progress: Report) -> None:
        self._url, self._file, self._progress = url, file, progress
        self._label = f"Downloading {shown(url)}"
        self._version: str | None = None
        self._is_resumed = False
        # Whether the last attempt added to what the one before had left.
        self.has_advanced = False

    def complete(self) -> None:
        self._progress(self._label)
        self.has_advanced, headers = False, {"Accept-Encoding": "identity"}
        if self._version and self._file.tell():
            headers |= {"Range": f"bytes={self._file.tell()}-", "If-Range": self._version}
        options = {"headers": headers, "timeout": SILENCE_SECONDS, "hooks": {"response": self._see}}
        pooch.HTTPDownloader(chunk_size=CHUNK_BYTES, **options)(self._url, self, None)

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self.has_advanced = self._is_resumed
        self._progress(f"{self._label}: {self._file.tell() / 1e6:.1f} MB")

    def flush(self) -> None:
        self._file.flush()

    def start_again(self, reason: str) -> None:
        self._version, self.has_advanced = None, False
        raise _PassingFault(reason)

    def _see(self, answer: requests.Response, **_: Any) -> None:
        """Before the body is read: checks that it is the rest of the file, or empties the file."""
        # Some servers label a .gz file as an encoding of its contents.
        answer.raw.headers.discard("Content-Encoding")
        status, size = answer.status_code, answer.raw.length_remaining or 0
        self._is_resumed = status in (206, 416)
        if self._is_resumed:
            whole = self._file.tell() + size
            rest = f"bytes {self._file.tell()}-{whole - 1}/{whole}"
            if answer.headers.get("Content-Range") != rest or _version(answer) != self._version:
                self.start_again("the server sent another part than was asked for")
        elif status in PASSING_STATUSES:
            raise _PassingFault(f"the server answered {status}")
        elif not answer.ok:
            raise _failure(self._url, f"the server answered {status}")
        elif not answer.is_redirect:
            self._version, folder = _version(answer), Path(self._file.name).parent
            self._file.truncate(self._file.seek(0))
            if size > shutil.disk_usage(folder).free:
                raise _failure(self._url, f"its {size / 1e9:,.1f} GB do not fit in {folder}")


def _version(answer: requests.Response) -> str | None:
    """A weak ETag does not promise the same bytes."""
    tag = answer.headers.get("ETag")
    if tag is None:
        return answer.headers.get("Last-Modified")
    return None if tag.startswith("W/") else tag


def _reason(fault: Exception) -> str:
    # The libraries' own messages are long, and repeat the URL with its secrets.
    match fault:
        case _PassingFault():
            return str(fault)
        case requests.Timeout() | OSError(args=[urllib3.exceptions.ReadTimeoutError()]):
            return f"the server was silent for {SILENCE_SECONDS:g} s"
        case requests.exceptions.ChunkedEncodingError():
            return "it was cut off"
        case requests.exceptions.SSLError():
            return "no trusted TLS connection could be made"
        case requests.ConnectionError():
            return "the server cannot be reached"
    return type(fault).__name__


def _failure(url: str, reason: str) -> InputError:
    return InputError(
        f"Could not download {shown(url)}: {reason}. "
        "Try again, set data.url to another address, or put the files in data.root."
    )
