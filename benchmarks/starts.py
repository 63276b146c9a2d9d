"""Programs that take the Llama's first step and say so: `python -m benchmarks.starts NAME LAYERS`.

Each imports only what it needs. It goes on from its checkpoint if the working folder has one, and
saves one after the step.
"""

import os
import pickle
import signal
import sys
from pathlib import Path
from typing import Any

STEPPED = "The step is done."
# The twin's configuration, settings, weights and batch, so that it need not import torch.
TWINS_INPUTS = Path("twin.pickle")
# xlatrain's keys beside the workload's.
KEYS = {
    "callbacks": ["benchmarks.starts:say_and_stop"],
    "log_every": 1,
    "max_steps": 1000,
    "device": "cpu",
    "output_dir": "run",
}
_CHECKPOINT = Path("checkpoint")


def llama(layers: int) -> Any:
    from benchmarks import hf_workloads

    return hf_workloads.llama(layers).model()


def texts() -> Any:
    from benchmarks import hf_workloads

    return hf_workloads.llama().data()


def say_and_stop(record: dict[str, Any]) -> None:
    print(STEPPED, flush=True)
    os.kill(os.getpid(), signal.SIGTERM)  # As a machine that is preempted would.


def script(layers: int) -> None:
    import xlatrain
    from benchmarks import hf_workloads

    workload = hf_workloads.llama(layers)
    xlatrain.Trainer(model=workload.model(), data=workload.data(), **workload.keys(), **KEYS).fit()


def preloading_script(layers: int) -> None:
    import xlatrain

    xlatrain.preload()
    script(layers)


def lazy_loop(layers: int) -> None:
    import torch
    import torch_xla
    import torch_xla.core.xla_model as xm

    from benchmarks import hf_workloads

    workload, device = hf_workloads.llama(layers), torch_xla.device()
    model = workload.model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), hf_workloads.LR, weight_decay=0)
    if _CHECKPOINT.exists():
        weights, moments = torch.load(_CHECKPOINT)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    batch = {name: rows.to(device) for name, rows in next(workload.batches()).items()}
    model(**batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), hf_workloads.CLIP_NORM)
    xm.optimizer_step(optimizer)
    torch_xla.sync()
    xm.wait_device_ops()
    print(STEPPED, flush=True)
    xm.save([model.state_dict(), optimizer.state_dict()], str(_CHECKPOINT))


def hf_trainer(layers: int) -> None:
    import torch_xla
    import torch_xla.core.xla_model as xm
    from transformers import TrainerCallback

    from benchmarks import hf_workloads
    from benchmarks.peers.hf_trainer import make_trainer

    class SayAndStop(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            torch_xla.sync()
            xm.wait_device_ops()
            print(STEPPED, flush=True)
            control.should_save = control.should_training_stop = True

    resumes = _CHECKPOINT.exists()
    trainer = make_trainer(hf_workloads.llama(layers), str(_CHECKPOINT), SayAndStop())
    trainer.train(resume_from_checkpoint=resumes)


def twin(layers: int) -> None:
    """With JAX's persistent cache, from which a restart loads the compiled step."""
    import jax
    import optax

    from benchmarks.twins.llama import Llama

    jax.config.update("jax_compilation_cache_dir", "compiled")
    config, lr, clip_norm, weights, batch = pickle.loads(TWINS_INPUTS.read_bytes())
    optimizer = optax.chain(optax.clip_by_global_norm(clip_norm), optax.adam(lr))
    plain: dict[str, Any] = {"scans": False, "recomputes": False, "splashes": False}
    loss = Llama(config, dtype="float32", loss_chunks=1, **plain)

    def step(weights: Any, moments: Any, batch: Any) -> Any:
        gradients, _ = jax.grad(loss, has_aux=True)(weights, {}, batch, jax.random.key(0))
        changes, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, changes), moments

    if _CHECKPOINT.exists():
        state = pickle.loads(_CHECKPOINT.read_bytes())
    else:
        state = weights, jax.jit(optimizer.init)(weights)
    state = jax.block_until_ready(jax.jit(step, donate_argnums=(0, 1))(*state, batch))
    print(STEPPED, flush=True)
    _CHECKPOINT.write_bytes(pickle.dumps(jax.device_get(state)))


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
