"""The real cloud-tpu-client, against a loopback server that follows version 2 of Google's API."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from google.auth import compute_engine
from google.oauth2.credentials import Credentials

from xlatrain.cli import main
from xlatrain.doctor import cloud
from xlatrain.errors import InputError

NODE = "/v2/projects/lab/locations/us-west4-a/nodes/mine"
WORDS = ["doctor", "--tpu-name", "mine", "--zone", "us-west4-a", "--project", "lab"]
READY = {
    "state": "READY",
    "health": "HEALTHY",
    "acceleratorType": "v5litepod-16",
    "networkEndpoints": [{"ipAddress": f"10.0.0.{n}", "port": 8470} for n in (2, 3)],
}


def description(root):
    name = {"location": "path", "required": True, "type": "string"}
    get = {"id": "tpu.nodes.get", "httpMethod": "GET", "path": "v2/{+name}"}
    get |= {"parameters": {"name": name}, "parameterOrder": ["name"], "response": {"$ref": "Node"}}
    resource = {"methods": {"get": get}}
    for level in ("nodes", "locations", "projects"):
        resource = {"resources": {level: resource}}
    schemas = {"Node": {"id": "Node", "type": "object", "properties": {}}}
    return {"name": "tpu", "rootUrl": root, "servicePath": "", "schemas": schemas, **resource}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/discovery?version=v2":
            answer = description(server.root)
        elif self.headers["Authorization"] != "Bearer token":
            answer = 401
        else:
            answer = server.node if self.path.partition("?")[0] == NODE else 404
        status = answer if isinstance(answer, int) else 200
        error = {"error": {"code": status, "message": f"Reason {status}."}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer if status == 200 else error).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def guarded(host, *more, **options):
        if host != "127.0.0.1":
            pytest.fail(f"Tried to reach {host}")
        return resolve(host, *more, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "*")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setenv("CLOUDSDK_CONFIG", "gcloud")


@pytest.fixture
def google(monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.node = f"http://127.0.0.1:{server.server_port}/", READY
    server.url = server.root + "discovery?version={apiVersion}"
    monkeypatch.setenv("TPU_API_DISCOVERY_URL", server.url)
    monkeypatch.setattr(cloud, "find_credentials", lambda on_tpu: Credentials("token"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_ready_tpu_is_described(google, capsys):
    assert main([*WORDS, "--json", "--wait"]) == 0
    assert json.loads(capsys.readouterr().out)["node"] == {
        "name": "mine",
        "state": "READY",
        "health": "HEALTHY",
        "accelerator_type": "v5litepod-16",
        "workers": ["10.0.0.2", "10.0.0.3"],
        "symptoms": [],
    }


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ({"state": "PREEMPTED", "acceleratorType": "v4-8"}, "v4-8: PREEMPTED"),
        (READY | {"health": "TIMEOUT", "symptoms": [{"symptomType": "LOW_MEMORY"}]}, "LOW_MEMORY"),
        (401, "gcloud auth application-default login"),
        (403, "roles/tpu.viewer"),
        (404, "Reason 404.\nCheck the name"),
        (503, "answered 503"),
    ],
)
def test_what_is_wrong_is_said(google, capsys, answer, said):
    google.node = answer
    assert main(WORDS) == 2
    assert said in "".join(capsys.readouterr())


def wait(google, *answers):
    """The node at the end, and how many pauses that took. The last answer stands."""
    pauses, google.node = [], answers[0]

    def pause(seconds):
        pauses.append(seconds)
        google.node = answers[min(len(pauses), len(answers) - 1)]

    client = cloud.connect("mine", "us-west4-a", "lab", Credentials("token"), google.url)
    return cloud.wait_until_ready(client, print, pause), len(pauses)


def test_waiting_outlasts_a_start_an_outage_and_maintenance(google):
    unwell = READY | {"health": "UNHEALTHY_MAINTENANCE"}
    unreported = {key: value for key, value in READY.items() if key != "health"}
    node, pauses = wait(google, {"state": "CREATING"}, 503, unwell, unreported)
    assert (node.is_ready, pauses) == (True, 3)


def test_waiting_ends_where_it_cannot_help(google):
    node, pauses = wait(google, {"state": "STARTING"}, {"state": "PREEMPTED"})
    assert (node.state, pauses) == ("PREEMPTED", 1)
    with pytest.raises(InputError, match="403"):
        wait(google, 403)


def test_waiting_has_an_end(google, monkeypatch):
    monkeypatch.setattr(cloud, "_WAIT_SECONDS", 30)
    node, pauses = wait(google, {"state": "CREATING"})
    assert (node.is_ready, pauses) == (False, 3)


def test_a_missing_description_is_not_sought_elsewhere(google, monkeypatch, capsys):
    monkeypatch.setenv("TPU_API_DISCOVERY_URL", google.root + "nothing")
    assert main(WORDS) == 2
    assert "Cannot read the Cloud TPU API's description" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (WORDS[:5], "give all of"),
        (["doctor", "--wait"], "give all of"),
        ([*WORDS, "--zone", ""], "give all of"),
        ([*WORDS, "--tpu-name", "../other"], "plain name"),
    ],
)
def test_nothing_is_left_for_the_client_to_look_up(google, capsys, words, said):
    assert main(words) == 2
    assert said in capsys.readouterr().err


def test_only_a_tpu_host_gets_its_credentials_from_the_metadata_server():
    with pytest.raises(InputError, match="no Google Cloud credentials"):
        cloud.find_credentials(on_tpu=False)
    assert isinstance(cloud.find_credentials(on_tpu=True), compute_engine.Credentials)


def test_gclouds_login_is_used_and_a_damaged_one_is_named():
    login = Path("gcloud/application_default_credentials.json")
    login.parent.mkdir()
    fields = {"client_id": "a", "client_secret": "b", "refresh_token": "c", "quota_project_id": "d"}
    login.write_text(json.dumps({"type": "authorized_user", **fields}))
    assert cloud.find_credentials(on_tpu=False).refresh_token == "c"
    login.write_text("[]")
    with pytest.raises(InputError, match="application_default_credentials"):
        cloud.find_credentials(on_tpu=False)
