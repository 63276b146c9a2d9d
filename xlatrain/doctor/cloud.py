"""A Cloud TPU's state, through cloud-tpu-client."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import requests

from xlatrain.doctor.verdicts import Check
from xlatrain.errors import InputError

DISCOVERY_URL = "https://tpu.googleapis.com/$discovery/rest?version={apiVersion}"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_REQUEST_SECONDS, _POLL_SECONDS, _WAIT_SECONDS = 30, 10, 1200
_STATES_THAT_PASS = ("CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING")
# A TPU that has not reported yet has no health.
_WELL = (None, "HEALTH_UNSPECIFIED", "HEALTHY")
_FIXES = {
    401: "Run: gcloud auth application-default login",
    403: "The account needs the role roles/tpu.viewer, and the project needs the Cloud TPU API.",
    404: "Check the name, the zone and the project.",
}


class _Unavailable(InputError):
    """A failure that may pass."""


@dataclass(frozen=True)
class Node:
    name: str
    state: str | None
    health: str | None
    accelerator_type: str | None
    workers: list[str]
    symptoms: list[str]

    @property
    def is_ready(self) -> bool:
        return self.state == "READY" and self.health in _WELL

    def check(self) -> Check:
        lines = [
            f"{self.name} is a {self.accelerator_type}: {self.state}, "
            f"{self.health or 'health not reported'}.",
            *(f"Worker {number}: {address}" for number, address in enumerate(self.workers)),
            *(f"Symptom: {symptom}" for symptom in self.symptoms),
        ]
        return Check("cloud", "ok" if self.is_ready else "error", "\n".join(lines))


def find_credentials(on_tpu: bool) -> Any:
    """Where Google's libraries look, but asking the metadata server only on a TPU's own host."""
    if not find_spec("cloud_tpu_client"):
        raise InputError('--tpu-name needs cloud-tpu-client. Run: pip install "xlatrain[cloud]"')
    import google.auth
    from google.auth import compute_engine

    gcloud = Path(os.getenv("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud")
    login = gcloud / "application_default_credentials.json"
    if file := os.getenv("GOOGLE_APPLICATION_CREDENTIALS") or (login.is_file() and str(login)):
        try:
            return google.auth.load_credentials_from_file(file, scopes=_SCOPES)[0]
        except Exception as error:  # It raises many types for a file that is not as it expects.
            raise InputError(f"Cannot use the credentials in {file}: {error}") from None
    if not on_tpu:
        raise InputError(f"There are no Google Cloud credentials here. {_FIXES[401]}")
    return compute_engine.Credentials()


def connect(name: str, zone: str, project: str, credentials: Any, discovery_url: str) -> Any:
    """By itself the client speaks version 1 of the API, which Google has retired."""
    for what, value in {"--tpu-name": name, "--zone": zone, "--project": project}.items():
        if not re.fullmatch(r"[a-z0-9][\w.:-]{0,127}", value, re.IGNORECASE | re.ASCII):
            raise InputError(f"{what} must be a plain name, not {value[:130]!r}.")
    from cloud_tpu_client import Client
    from googleapiclient.discovery import build_from_document

    url = discovery_url.replace("{api}", "tpu").replace("{apiVersion}", "v2")
    try:
        response = requests.get(url, timeout=_REQUEST_SECONDS)
        response.raise_for_status()
        service = build_from_document(response.json(), credentials=credentials)
    except (requests.RequestException, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the Cloud TPU API's description at {url}: {error}") from None
    return Client(name, zone, project, credentials, service=service)


def describe(client: Any) -> Node:
    try:
        state, health, kind = client.state(), client.health(), client.accelerator_type()
        symptoms = client.symptoms() or []
        endpoints = client.network_endpoints() if state == "READY" else []
    except ValueError as error:
        raise _explained(client.name(), error.__context__ or error) from None
    except (RuntimeError, KeyError):
        raise _Unavailable(f"{client.name()} is changing state. Ask again in a moment.") from None
    workers = [endpoint.get("ipAddress", "no address") for endpoint in endpoints]
    found = [f"{s.get('symptomType')} {s.get('details', '')}".strip() for s in symptoms]
    return Node(client.name(), state, health, kind, workers, found)


def wait_until_ready(
    client: Any, tell: Callable[[str], None], pause: Callable[[float], None] = time.sleep
) -> Node:
    """Gives up after 20 minutes, or at once in a state that waiting cannot fix."""
    for _ in range(_WAIT_SECONDS // _POLL_SECONDS):
        try:
            node = describe(client)
        except _Unavailable as error:
            tell(str(error))
        else:
            if node.is_ready or node.state not in ("READY", *_STATES_THAT_PASS):
                return node
            tell(f"Waiting for {node.name}: {node.state}, {node.health or 'health not reported'}.")
        pause(_POLL_SECONDS)
    return describe(client)


def _explained(name: str, cause: BaseException) -> InputError:
    from google.auth.exceptions import RefreshError
    from googleapiclient.errors import HttpError

    if isinstance(cause, RefreshError):
        return InputError(f"Google refused the credentials: {cause.args[0]} {_FIXES[401]}")
    if not isinstance(cause, HttpError):
        return _Unavailable(f"Cannot reach the Cloud TPU API: {cause}")
    status = cause.resp.status
    text = f"The Cloud TPU API answered {status} for {name}: {cause._get_reason()}"
    if status == 429 or status >= 500:
        return _Unavailable(text)
    return InputError(f"{text}\n{_FIXES.get(status, '')}".strip())
