"""Two hosts on loopback, whose cores gloo joins. Each host is a command of its own."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pytest
import reference
import torch
from harness import COMMAND, ROOT, SUPPORT
from running import newest_checkpoint, running, saved_steps

from xlatrain.worker.all_gather import free_address

pytestmark = [pytest.mark.on_each_backend, pytest.mark.slow]

SCRIPT = """
import os, torch, reference
from xlatrain import Trainer

host = int(os.environ["NODE_RANK"])
trainer = Trainer(
    model=reference.small_net(seed=host), data=(reference.blobs(100), reference.blobs(37, seed=1)),
    optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9}, max_steps=8, batch_size=8,
    backend="torch", cores=4, parallel="fsdp", capture=True, output_dir="run",
)
result = trainer.fit()
outputs = trainer.predict(reference.blobs(37, seed=1)[0])
torch.save((result.model.state_dict(), result.metrics, outputs), f"result-{host}")
"""


@contextmanager
def two_hosts(command):
    """Host 1 starts first: the master need not."""
    address, port = free_address("127.0.0.1")
    shared = os.environ | {"PYTHONPATH": f"{SUPPORT}:{ROOT}", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"NNODES": "2", "MASTER_ADDR": address, "MASTER_PORT": str(port)}
    with ExitStack() as stack:
        runs = [running(command=command, environment=shared | {"NODE_RANK": n}) for n in "10"]
        yield [stack.enter_context(run) for run in runs][::-1]


def test_every_host_gets_the_result_of_plain_pytorch_under_fsdp():
    """Each host draws other first weights, and the master's count."""
    Path("script.py").write_text(SCRIPT)
    with two_hosts([sys.executable, "script.py"]) as hosts:
        outputs = [host.ends(0) for host in hosts]
    assert ["on 4 CPU cores of 2 hosts" in output for output in outputs] == [True, False]

    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    expected, _ = reference.train(reference.small_net(), reference.blobs(100), 8, 32, sgd)
    val = reference.blobs(37, seed=1)
    for host in (0, 1):
        weights, metrics, predicted = torch.load(f"result-{host}")
        torch.testing.assert_close(weights, expected.state_dict(), atol=1e-5, rtol=0)
        torch.testing.assert_close(predicted, expected(val[0]).detach(), atol=1e-5, rtol=0)
        assert metrics["val_loss"] == pytest.approx(reference.cross_entropy(expected, val).item())


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_host_ends_the_other_and_one_host_resumes_the_run(killed):
    keys = "recipe.yaml", "backend=torch", "parallel=fsdp"
    with two_hosts([*COMMAND, *keys]) as hosts:
        hosts[0].wait_for_checkpoint()
        hosts[killed].signal_all(signal.SIGKILL)
        hosts[killed].ends(-signal.SIGKILL)
        output = hosts[1 - killed].ends(1)
    assert "another core" in output.lower()
    assert "Traceback" not in output

    step = newest_checkpoint().step
    with running(*keys[1:], "cores=1") as alone:
        alone.wait_for(lambda: f"Resuming from step {step}." in alone.output)
        alone.wait_for(lambda: max(saved_steps(), default=0) > step)
