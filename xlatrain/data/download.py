"""Fetches a file over HTTP, with time-outs and retries."""

import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import requests
import urllib3

from xlatrain.data.files import Report, ensure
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
    for pause in (*PAUSES_BEFORE_RETRIES, None):
        try:
            return _attempt(url, target, progress, md5)
        except (_PassingFault, requests.RequestException, urllib3.exceptions.HTTPError) as fault:
            if pause is None or isinstance(fault, ValueError):
                raise _failure(url, _reason(fault)) from fault
            progress(f"Downloading {shown(url)} again: {_reason(fault)}")
            time.sleep(pause)
    return None


def shown(url: str) -> str:
    """The URL without the parts that may hold a password or a token."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


def _attempt(url: str, target: Path, progress: Report, md5: str | None) -> None:
    label = f"Downloading {shown(url)}"
    progress(label)
    headers = {"Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=SILENCE_SECONDS) as response:
        if not response.ok:
            reason = f"the server answered {response.status_code}"
            if response.status_code in PASSING_STATUSES:
                raise _PassingFault(reason)
            raise _failure(url, reason)
        size = response.raw.length_remaining
        if size and size > shutil.disk_usage(target.parent).free:
            raise _failure(url, f"its {size / 1e9:,.1f} GB do not fit in {target.parent}")
        digest = hashlib.md5(usedforsecurity=False)
        next_report = 0.0
        with target.open("wb") as file:
            # Not decoded: some servers label a .gz file as an encoding of its contents.
            for chunk in response.raw.stream(CHUNK_BYTES, decode_content=False):
                file.write(chunk)
                digest.update(chunk)
                if time.monotonic() >= next_report:
                    next_report = time.monotonic() + SECONDS_BETWEEN_REPORTS
                    progress(f"{label}: {file.tell() / 1e6:.1f} MB")
            if size and file.tell() != size:
                raise _PassingFault("it was cut off")
    if md5 and digest.hexdigest() != md5:
        raise _PassingFault("its checksum is wrong")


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
