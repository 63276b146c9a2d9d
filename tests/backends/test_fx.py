"""What only TorchTPU and PyTorch's own back end have: their processes, their start, their trace."""

import os
import re
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from devices import on_device
from harness import RECIPES, summary, xlatrain
from reference import assert_same_weights, blobs, small_net, train
from running import newest_checkpoint, running
from torch import nn
from torch.utils.checkpoint import checkpoint

from xlatrain import Trainer, compile_step
from xlatrain.backends import load_backend
from xlatrain.worker.all_gather import free_address

pytestmark = pytest.mark.on_each_backend
needs_torch_tpu = pytest.mark.skipif(not find_spec("torch_tpu"), reason="see `make test-colab`")

DATA = blobs(330)
SGD = {"optimizer": {"name": "sgd", "lr": 0.1}, "max_steps": 6, "global_batch_size": 32}


def test_processes_that_draw_their_own_weights_train_the_masters():
    def unseeded_net():
        seed = int(np.random.default_rng().integers(2**31))
        Path(f"seed-{os.getenv('RANK')}").write_text(str(seed))
        return small_net(seed=seed)

    result = Trainer(model=unseeded_net, data=DATA, backend="torch", cores=2, **SGD).fit()

    seeds = [int(Path(f"seed-{rank}").read_text()) for rank in range(2)]
    assert seeds[0] != seeds[1]
    expected, _ = train(small_net(seed=seeds[0]), DATA, 6, 32, partial(torch.optim.SGD, lr=0.1))
    assert_same_weights(result.model, expected)


def test_a_killed_core_ends_the_one_that_waits_in_the_all_reduce():
    with running("backend=torch") as run:
        run.wait_for_checkpoint()
        cores = [p for p in run.launcher().children() if p.status() != psutil.STATUS_ZOMBIE]
        max(cores, key=lambda process: process.pid).kill()
        output = run.ends(1)
    assert "killed (SIGKILL)" in output
    assert "Traceback" not in output
    assert newest_checkpoint().step >= 4


def test_checkpointing_around_dropout_keeps_its_masks():
    def gradient(wrap):
        weight = nn.Parameter(torch.ones(64))

        def step():
            kept = checkpoint(lambda w: F.dropout(w, 0.5) * w, weight, use_reentrant=False)
            kept.sum().backward()
            return kept.detach()

        return wrap(step)(), weight.grad

    kept, found = gradient(partial(compile_step, backend="torch", capture=True))
    assert found.equal(2 * kept)


@needs_torch_tpu
@pytest.mark.cold
def test_the_demo_learns_on_torch_tpu_and_its_start_is_quiet():
    printed = xlatrain(RECIPES / "digits.yaml", "epochs=3", "output_dir=run")

    assert summary("run")["backend"] == "torch_tpu"
    assert summary("run")["metrics"]["val_accuracy"] > 0.95
    assert printed.startswith("Training ")
    assert not re.search(r"TorchTpu|PjRt|PJRT|libtpu|[IWE]0000", printed), printed


@needs_torch_tpu
def test_torch_compile_alone_trains_the_same_model(monkeypatch):
    def fit():
        model = small_net(nn.BatchNorm1d(16), nn.Dropout(0.3))
        return Trainer(model=model, data=DATA, accumulate=2, capture=True, **SGD).fit().model

    whole = fit()
    monkeypatch.setenv("XLATRAIN_TORCH_TPU_PUBLIC_API", "1")
    assert_same_weights(fit(), whole, 1e-5)


def remove_a_binding():
    from torch_tpu._internal.compile import tpu_torch_compile

    del tpu_torch_compile.create_scan_op


def change_a_signature():
    from torch_tpu._internal.compile.compiler import StaticCompiler

    call = StaticCompiler.__call__

    def without_donation(*args, **kwargs):
        if kwargs.get("module_name") == "xlatrain":
            raise TypeError("unexpected keyword argument 'donated_inputs'")
        return call(*args, **kwargs)

    StaticCompiler.__call__ = without_donation


@needs_torch_tpu
@pytest.mark.parametrize(
    ("move", "error"), [(remove_a_binding, "ImportError"), (change_a_signature, "TypeError")]
)
def test_internals_that_have_moved_give_way_to_torch_compile_with_a_note(move, error, capfd):
    def doubled():
        device = load_backend("torch_tpu").device()
        move()
        return compile_step(lambda x: 2 * x, capture=True)(torch.arange(3.0).to(device)).tolist()

    assert on_device(doubled) == [0, 2, 4]
    assert f"internals are not those that xlatrain knows ({error}" in capfd.readouterr().out


@needs_torch_tpu
def test_tpu_dist_reduces_inside_a_loop():
    """With one member, as the CPU plugin joins no processes. It is the chips' own lowering."""

    def loop():
        backend = load_backend("torch_tpu")
        backend.open()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(
            backend.process_group, store=store, rank=0, world_size=1
        )

        def body(total, row):
            return backend.optimizer_step([total, row.bfloat16()], sum), row.sum()

        bounds = torch.tensor([1, 3], dtype=torch.int32)
        given = backend.upload((torch.zeros(2), torch.arange(8.0).view(4, 2), bounds))
        program = backend.compile(partial(backend.while_loop, body), *given)
        return backend.download(program(*given)[0]), program.graph.has_collective

    host, port = free_address("127.0.0.1")
    environment = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "TORCH_TPU_TOPOLOGY": "1,1,1"}
    environment |= {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
    environment |= {"TORCH_TPU_SLICEBUILDER_ADDRESSES": f"{host}:{port}"}
    total, has_collective = on_device(loop, environment=environment)
    assert (total.tolist(), has_collective) == ([6.0, 8.0], True)


@needs_torch_tpu
def test_an_operation_that_torch_tpu_lacks_is_named_and_runs_on_the_cpu(capfd):
    def exponential(matrix):
        device = load_backend("torch_tpu").device()
        return compile_step(lambda x: torch.linalg.matrix_exp(x))(matrix.to(device)).cpu()

    matrix = torch.tensor([[0.0, 1.0], [-1.0, 0.5]])
    torch.testing.assert_close(on_device(exponential, matrix), torch.linalg.matrix_exp(matrix))
    assert re.search(r"no aten::linalg_matrix_exp.*\n.*\n.*matrix_exp\(x\)", capfd.readouterr().out)


@needs_torch_tpu
def test_a_resumed_run_loads_the_programs_that_are_whole_and_a_finished_one_keeps_none():
    def programs():
        """TorchTPU writes a program's file whenever it has had to compile it."""
        files = Path(Path("cache").read_text()).glob("*/*.bin")
        return {f"{f.name} {f.stat().st_mtime_ns}" for f in files if f.stat().st_size > 2**16}

    def data():
        Path("cache").write_text(os.environ["TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"])
        Path("lent").write_text("\n".join(programs()))
        return DATA

    def fit(dies_at):
        compiled = []

        def callback(record):
            compiled[:] = programs() - set(Path("lent").read_text().splitlines())
            if record["step"] == dies_at:
                raise KeyError

        keys = {"checkpoint": {"every_steps": 1, "background": False}, "log_every": 1}
        keys |= {"backend": "torch_tpu", "device": "cpu", "output_dir": "run"}
        with suppress(KeyError):
            Trainer(model=small_net(), data=data, callbacks=[callback], **keys, **SGD).fit()
        return len(compiled)

    assert fit(dies_at=2) == 1
    assert fit(dies_at=4) == 0
    (stored,) = Path("run/.compile-cache").glob("*/*")
    stored.write_bytes(stored.read_bytes()[::-1])
    assert fit(dies_at=None) == 1
    assert summary("run")["status"] == "finished"
    assert not Path("run/.compile-cache").exists() and not Path(Path("cache").read_text()).exists()
