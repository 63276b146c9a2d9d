"""Fetches a file over HTTP, with time-outs and retries."""

import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import requests
import urllib3

from xlatrain.data.io.files import Report, ensure
from xlatrain.errors import InputError

SILENCE_SECONDS = 60.0
PAUSES_BEFORE_RETRIES = (0.5, 2.0, 5.0)
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
# Small, so that a slow line still gives a heartbeat.
CHUNK_BYTES = 8192
# Each report is a message to the caller and a redrawn line.
SECONDS_BETWEEN_REPORTS = 0.1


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
    if not url.lower().startswith(("http://", "https://")):
        raise InputError("data.url must start with https:// or http://. For files, use data.root.")
    transfer, pauses = _Transfer(url, target, progress), iter(PAUSES_BEFORE_RETRIES)
    while True:
        try:
            return transfer.attempt(md5)
        except (_PassingFault, requests.RequestException, urllib3.exceptions.HTTPError) as fault:
            # A long download over a poor line may be cut any number of times.
            pause = PAUSES_BEFORE_RETRIES[0] if transfer.has_advanced else next(pauses, None)
            if pause is None or isinstance(fault, ValueError):
                raise _failure(url, _reason(fault)) from fault
            progress(f"Downloading {shown(url)} again: {_reason(fault)}")
            time.sleep(pause)


def shown(url: str) -> str:
    """The URL without the parts that may hold a password or a token."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


class _Transfer:
    """Each attempt goes on where the last one ended, if the server vouches for the same file."""

    def __init__(self, url: str, target: Path, progress: Report) -> None:
        self._url, self._target, self._progress = url, target, progress
        self._label = f"Downloading {shown(url)}"
        self._version: str | None = None
        self._received = 0
        self._size: int | None = None
        # Whether the last attempt added to what the one before had left.
        self.has_advanced = False

    def attempt(self, md5: str | None) -> None:
        self._progress(self._label)
        self.has_advanced = False
        headers = {"Accept-Encoding": "identity"}
        if self._version and self._size and self._received:
            headers |= {"Range": f"bytes={self._received}-", "If-Range": self._version}
        with requests.get(
            self._url, headers=headers, stream=True, timeout=SILENCE_SECONDS
        ) as answer:
            self._receive(answer, goes_on=self._accept(answer))
        if md5 and self._md5() != md5:
            self._start_again("its checksum is wrong")

    def _accept(self, answer: requests.Response) -> bool:
        """Whether its body is the rest of the file, and not the whole."""
        status = answer.status_code
        if status in (206, 416):
            rest = f"bytes {self._received}-{(self._size or 0) - 1}/{self._size}"
            if answer.headers.get("Content-Range") != rest or _version(answer) != self._version:
                self._start_again("the server sent another part than was asked for")
            return True
        if not answer.ok:
            reason = f"the server answered {status}"
            raise (
                _PassingFault(reason) if status in PASSING_STATUSES else _failure(self._url, reason)
            )
        self._version, self._size = _version(answer), answer.raw.length_remaining
        self._received, folder = 0, self._target.parent
        self._target.write_bytes(b"")
        if self._size and self._size > shutil.disk_usage(folder).free:
            raise _failure(self._url, f"its {self._size / 1e9:,.1f} GB do not fit in {folder}")
        return False

    def _receive(self, answer: requests.Response, goes_on: bool) -> None:
        next_report = 0.0
        with self._target.open("ab") as file:
            # Not decoded: some servers label a .gz file as an encoding of its contents.
            for chunk in answer.raw.stream(CHUNK_BYTES, decode_content=False):
                self._received += file.write(chunk)
                self.has_advanced = goes_on
                if time.monotonic() >= next_report:
                    next_report = time.monotonic() + SECONDS_BETWEEN_REPORTS
                    self._progress(f"{self._label}: {self._received / 1e6:.1f} MB")
        if self._size and self._received != self._size:
            raise _PassingFault("it was cut off")

    def _md5(self) -> str:
        with self._target.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()

    def _start_again(self, reason: str) -> NoReturn:
        self._version, self.has_advanced = None, False
        raise _PassingFault(reason)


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
        case requests.Timeout() | urllib3.exceptions.TimeoutError():
            return f"the server was silent for {SILENCE_SECONDS:g} s"
        case urllib3.exceptions.ProtocolError():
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
