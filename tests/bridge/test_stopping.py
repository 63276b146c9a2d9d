"""A script that is stopped, fails or is killed keeps its work, and resumes."""

import os
import signal
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
import transformers
from harness import ROOT, SUPPORT
from running import running
from trainer_cases import assert_alike, assert_same_weights, classifier, classifying

import xlatrain

ARGUMENTS = {"examples": 32, "max_steps": 7, "save_steps": 2}
SCRIPT = """
import xlatrain; xlatrain.patch_transformers(backend={backend!r}, cores={cores})
import os, signal, sys
import transformers
from trainer_cases import classifying

class Kill(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

trainer = classifying("patched", 4, given=dict(callbacks=[Kill()]), **{arguments})
assert trainer.args.device.type == "cpu" and "USE_TORCH_XLA" not in os.environ
assert not {{"torch_xla", "torch_tpu"}} & sys.modules.keys()
trainer.train()
"""


@pytest.mark.slow
@pytest.mark.cold
def test_a_killed_script_resumes(patch, backend, cores, monkeypatch):
    stock = classifying("stock", 4 * cores, **ARGUMENTS)
    stock.train()
    Path("script.py").write_text(SCRIPT.format(backend=backend, cores=cores, arguments=ARGUMENTS))
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD")
    with running(command=[sys.executable, "script.py"]) as run:
        run.ends(-signal.SIGKILL)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    monkeypatch.delenv("TEST_COLD_STARTS")
    Path("patched/checkpoint-4").mkdir()  # As if the kill had come during a save.
    patch()
    resumed = classifying("patched", 4, **ARGUMENTS)
    resumed.train(resume_from_checkpoint=True)
    assert_alike(resumed, stock, but=["train_loss"])


@pytest.mark.slow
def test_ctrl_c_saves_and_the_resumed_run_has_the_same_dropout(patch):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                os.kill(os.getpid(), signal.SIGINT)

    def script(folder, *callbacks):
        given = {"model": classifier(hidden_dropout_prob=0.3), "callbacks": list(callbacks)}
        return classifying(folder, 4, examples=32, given=given, max_steps=5)

    patch()
    whole = script("whole")
    whole.train()
    stopped = script("out", Interrupt())
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    assert_same_weights(stopped.model, whole.model.from_pretrained("out/checkpoint-3"))
    resumed = script("out")
    resumed.train(resume_from_checkpoint=True)
    assert_alike(resumed, whole, but=["train_loss"])


@pytest.mark.slow
def test_the_script_keeps_its_handler_and_ctrl_c_writes_no_checkpoint_twice(patch):
    class Signals(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            os.kill(os.getpid(), signal.SIGTERM if state.global_step == 1 else signal.SIGINT)

    patch(cores=1)
    trainer, seen = classifying("out", 4, given={"callbacks": [Signals()]}, save_steps=2), []
    trainer.save_model = lambda folder, **_: (Path(folder).mkdir(), seen.append(folder))
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append("handled"))
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == ["handled", "out/checkpoint-2"]


@pytest.mark.slow
def test_a_loss_that_reaches_past_the_core_s_model_fails_and_leaves_it_usable(patch):
    model = classifier()

    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits.mean() + model.classifier.weight.square().sum()

    patch()
    trainer = classifying("out", 4, given={"model": model, "compute_loss_func": loss})
    with pytest.raises(xlatrain.InputError, match="the script's own model"):
        trainer.train()
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    assert_same_weights(model, classifier())


@pytest.mark.slow
def test_a_notebook_trains_a_class_from_one_of_its_cells(backend, cores):
    cells = [
        f"import sys; sys.path[:0] = {[str(ROOT), str(SUPPORT)]}\n"
        "import transformers, trainer_cases\n"
        f"import xlatrain; xlatrain.patch_transformers(backend={backend!r}, cores={cores})",
        "class Mine(transformers.Trainer):\n"
        "    def compute_loss(self, model, inputs, **more):\n"
        "        return super().compute_loss(model, inputs, **more)",
        "trainer = trainer_cases.classifying('patched', 4, Mine, max_steps=2, disable_tqdm=False)\n"
        "trainer.train(); trainer.save_model('final')",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=600).execute()
    stock = classifying("stock", 4 * cores, max_steps=2)
    stock.train()
    assert_same_weights(stock.model.from_pretrained("final"), stock.model)
