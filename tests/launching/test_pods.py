"""A pod of two hosts, each faked by a command of its own with two chips."""

import signal
import sys
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import reference
import torch
from harness import COMMAND, records, summary, xlatrain
from running import RECIPE, running, saved_steps

from xlatrain.launching.hardware import choose_hardware
from xlatrain.recipe.loading import make_recipe
from xlatrain.tpu.chips import Chip
from xlatrain.worker.job import Hardware

SCRIPT = """
import pathlib, sys, time, torch, reference
from xlatrain import Trainer

host = sys.argv[1]
def data():
    with open(f"loaded-{host}", "ab", buffering=0) as file:
        file.write(b"(")
        time.sleep(0.2)
        file.write(b")")
    return reference.blobs(100), reference.blobs(37, seed=1)

def slow_disk(event, arguments):
    if event == "os.rename" and "summary.json" in str(arguments):
        time.sleep(1)

sys.addaudithook(slow_disk)
seen = []
trainer = Trainer(
    model=reference.small_net(seed=int(host)), data=data, optimizer={"name": "sgd", "lr": 0.1},
    max_steps=8, cores=4, batch_size=8, log_every=2, output_dir="run", callbacks=seen.append,
    capture=True,
)
result = trainer.fit()
assert pathlib.Path("run/summary.json").exists(), "fit returned before the run was whole"
loads = pathlib.Path(f"loaded-{host}").read_text()
outputs = trainer.predict(reference.blobs(37, seed=1)[0])
found = result.model.state_dict(), result.metrics, len(result.history), len(seen), loads, outputs
torch.save(found, f"result-{host}")
"""


ENDLESS = [*COMMAND, "recipe.yaml", "device=tpu", "cores=auto"]


@pytest.fixture
def pod(fake_tpu):
    @contextmanager
    def start(command_of, chips=2):
        """Host 1 starts first: the master need not."""
        environments = fake_tpu.pod(hosts=2, chips=chips)
        with ExitStack() as stack:
            runs = [running(command=command_of(h), environment=environments[h]) for h in (1, 0)]
            yield [stack.enter_context(run) for run in runs][::-1]

    return start


def test_every_host_gets_the_result_of_plain_pytorch_and_one_writes(pod):
    """Each host draws other first weights, and the master's count."""
    Path("script.py").write_text(SCRIPT)
    with pod(lambda host: [sys.executable, "script.py", str(host)]) as hosts:
        outputs = [host.ends(0) for host in hosts]
    assert ["on 4 TPU cores of 2 hosts" in output for output in outputs] == [True, False]

    expected, _ = reference.train(
        reference.small_net(), reference.blobs(100), 8, 32, lambda p: torch.optim.SGD(p, 0.1)
    )
    x, y = reference.blobs(37, seed=1)
    steps = [record["step"] for record in records("run")]
    assert steps == [2, 3, 4, 6, 8]
    for host in (0, 1):
        weights, metrics, history, callbacks, loads, predicted = torch.load(f"result-{host}")
        torch.testing.assert_close(weights, expected.state_dict(), atol=1e-5, rtol=0)
        torch.testing.assert_close(predicted, expected(x).detach(), atol=1e-5, rtol=0)
        assert metrics["val_loss"] == pytest.approx(
            reference.cross_entropy(expected, (x, y)).item()
        )
        assert (metrics["val_examples"], history) == (37, len(steps))
        assert loads == "()()", "one process of a host loads the data before the other"
        assert callbacks == (len(steps) if host == 0 else 0)


@pytest.mark.slow
def test_a_signal_to_one_host_saves_all_and_an_error_on_one_ends_all(pod):
    with pod(lambda _: ENDLESS) as (master, other):
        master.wait_for_step(3)
        other.caller.send_signal(signal.SIGTERM)
        outputs = [host.ends(128 + signal.SIGTERM) for host in (master, other)]
    step = summary("run")["steps"]
    assert step == max(saved_steps())
    assert all(f"Saved step {step}." in output for output in outputs)

    with pod(lambda _: ENDLESS) as (master, other):
        master.wait_for(lambda: f"Resuming from step {step}." in master.output)
        master.wait_for_step(step + 2)
        other.workers()[0].kill()
        assert "was killed" in other.ends(1)
        assert "Its host's output says why" in master.ends(1)
    assert summary("run")["status"] == "failed"


def test_a_folder_that_not_all_hosts_see_is_refused(pod):
    with pod(lambda h: [*ENDLESS, f"output_dir=disk-{h}"], chips=1) as hosts:
        for host in hosts:
            assert "1 of the pod's 2 hosts cannot see" in host.ends(2)
    assert not Path("disk-1").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data=reference.blobs(64, seed=host)", "different training data"),
        ("data=reference.blobs(64), seed=host", "differ in seed"),
    ],
)
@pytest.mark.slow
def test_hosts_whose_inputs_differ_are_refused(keys, message, pod):
    script = (
        "import sys, reference, xlatrain; host = int(sys.argv[1]); "
        f"xlatrain.Trainer(model='mlp', batch_size=4, output_dir='run', {keys}).fit()"
    )
    with pod(lambda host: [sys.executable, "-c", script, str(host)]) as hosts:
        assert all(message in host.ends(1) for host in hosts)


def test_a_pod_with_no_folder_is_refused(fake_tpu):
    Path("recipe.yaml").write_text(RECIPE)
    keys = "device=tpu", "cores=auto", "output_dir=null"
    assert "a pod of 2 hosts" in xlatrain("recipe.yaml", *keys, status=2, env=fake_tpu.pod()[0])


@pytest.fixture
def hardware(monkeypatch):
    monkeypatch.setenv("TPU_LIBRARY_PATH", "libtpu.so")  # It need not be installed: none is loaded.
    chips = [Chip("v5e", 1)] * 4
    return lambda **keys: choose_hardware(make_recipe(model="mlp", data="digits", **keys), chips)


def test_hosts_are_counted_from_the_environment(hardware, monkeypatch):
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b,c,d")
    assert hardware() == hardware(cores=16) == Hardware("tpu", 16, hosts=4)
    assert hardware(parallel="fsdp") == Hardware("tpu", 16, hosts=4, is_spmd=True, is_fsdp=True)


def test_hosts_are_counted_from_the_metadata_server(hardware, monkeypatch):
    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            is_right = self.path.endswith("/instance/attributes/worker-network-endpoints")
            self.send_response(200 if is_right and self.headers["Metadata-Flavor"] else 404)
            self.end_headers()
            self.wfile.write(b"unknown:unknown:10.0.0.2,unknown:unknown:10.0.0.3")

    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{server.server_port}")
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert hardware() == Hardware("tpu", 8, hosts=2)
