"""Training from a real Jupyter kernel."""

import re
from contextlib import contextmanager
from pathlib import Path

import chat_cases
import nbformat
import pytest
import torch
import transformers
from datafiles import write_cifar, write_competition, write_image_folder
from harness import ROOT, records, summary
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from runtimes import CORES, installed_backends
from safetensors.torch import load_file

NOTEBOOKS = ROOT / "notebooks"


@pytest.fixture(autouse=True)
def _without_the_users_settings(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / ".jupyter"))


def text_of(cell):
    return "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in cell.outputs)


@pytest.mark.parametrize(
    ("name", "cores"),
    [
        pytest.param("colab", 1, marks=pytest.mark.on_each_backend),
        pytest.param("kaggle", 8, marks=pytest.mark.timeout(900)),
    ],
)
@pytest.mark.slow
def test_a_shipped_notebook_runs_from_top_to_bottom(name, cores):
    write_cifar("data", train=160, val=20)
    write_image_folder("images", train=48)
    write_competition("input", train=40, test=3)
    Path("drive/MyDrive").mkdir(parents=True)
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += (
        "\nDRIVE, RUNS, DATA, IMAGES = 'drive', 'drive/MyDrive/runs', 'data', 'images'"
        "\nDEVICE, MODEL, IMAGE_SIZE, BATCH_SIZE, EPOCHS = 'cpu', 'mlp', 8, 16 // CORES, 3"
        "\nCOMPETITION, TIMM_MODEL = 'input', 'mlp'"
    )
    NotebookClient(notebook, timeout=None).execute()

    cifar, images = summary("drive/MyDrive/runs/cifar10"), summary("drive/MyDrive/runs/images")
    assert (cifar["cores"], cifar["steps"], cifar["resumed_from_step"]) == (cores, 30, 30)
    assert cifar["training_compiles"] == 1, "running it again lost what was measured"
    assert cifar["metrics"]["val_accuracy"] > 0.5
    assert (images["status"], images["classes"]) == ("finished", ["cat", "dog", "fox"])
    # A product forwards and two backwards, but the images need no gradient.
    layers = 2 * 16 * (2 * 192 * 256 + 3 * 256 * 128 + 3 * 128 * 3)
    assert layers <= images["step_flops"] < 1.02 * layers  # Cropping multiplies matrices too.
    if name == "kaggle":
        rows = Path("submission.csv").read_text().splitlines()
        assert [row.split(",")[0] for row in rows] == ["image", "t0000", "t0001", "t0002"]
    assert " on cpu\n" in text_of(cells["model"])
    assert cells["resume"].outputs[-1].data == cells["cifar"].outputs[-1].data
    (panel,) = (o.data for o in cells["cifar"].outputs if o.output_type == "display_data")
    assert "finished" in panel["text/plain"]
    assert "<polyline" in panel["text/html"]


@pytest.mark.slow
@pytest.mark.on_each_backend
@pytest.mark.timeout(900)
def test_the_chat_notebook_trains_answers_and_merges():
    base = chat_cases.save_model("base").state_dict()
    notebook = nbformat.read(NOTEBOOKS / "chat.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    cores = CORES[installed_backends()[0]]
    cells["settings"].source += f"\nMODEL, DEVICE, CORES, MAX_LENGTH = 'base', 'cpu', {cores}, 96"
    NotebookClient(notebook, timeout=None).execute()

    found = summary("runs/chat")
    assert (found["status"], found["cores"], found["replayed"]) == ("finished", cores, True)
    first, _, last = (record["val_loss"] for record in records("runs/chat") if "val_loss" in record)
    assert last < first
    (panel,) = (
        o.data for o in cells["train"].outputs if "<table" in o.get("data", {}).get("text/html", "")
    )
    assert "What is 12 plus 3?" in panel["text/html"]
    before, after = re.search(r"Before: (.*)After:  (.*)", text_of(cells["adapter"]), re.S).groups()
    assert before != after
    assert "Merged: " in text_of(cells["merge"])
    name = "model.layers.0.mlp.up_proj"
    adapter = load_file("runs/chat/adapter_model.safetensors")
    down, up = (adapter[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
    merged = transformers.AutoModelForCausalLM.from_pretrained("runs/chat-merged").state_dict()
    expected = base[f"{name}.weight"] + 2 * up @ down
    torch.testing.assert_close(merged[f"{name}.weight"].float(), expected, atol=1e-3, rtol=2**-7)


@pytest.mark.slow
@pytest.mark.on_each_backend
@pytest.mark.timeout(900)
def test_the_grpo_notebook_trains_and_answers():
    chat_cases.save_model("base")
    notebook = nbformat.read(NOTEBOOKS / "grpo.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    cells["settings"].source += "\nMODEL, DEVICE, STEPS = 'base', 'cpu', 2"
    NotebookClient(notebook, timeout=None).execute()

    found = summary("runs/grpo")
    assert (found["status"], found["steps"], found["replayed"]) == ("finished", 2, True)
    assert "val_reward/correct" in found["metrics"]
    shown = "".join(o.get("data", {}).get("text/html", "") for o in cells["train"].outputs)
    assert "Completion for step 2" in shown
    assert text_of(cells["use"]).count("Animal:") == 4


@pytest.mark.parametrize("source", ["", "xlatrain", "missing.whl"])
def test_the_install_cell_never_hands_pip_a_bare_name(source):
    chat, colab, grpo, kaggle = (
        next(cell.source for cell in nbformat.read(path, 4).cells if cell.id == "install")
        for path in sorted(NOTEBOOKS.glob("*.ipynb"))
    )
    assert chat == colab == grpo == kaggle

    class NothingInstalled:
        def distributions(self, name):
            return []

    with pytest.raises(FileNotFoundError, match="Set SOURCE"):
        exec(colab, {"SOURCE": source, "Path": Path, "metadata": NothingInstalled()})


DEFINITIONS = """
import torch
from xlatrain import Trainer

SLOPE = torch.tensor([2.0, -3.0])

class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        assert index == 0 or torch.utils.data.get_worker_info(), "not read by a worker"
        x = torch.randn(2, generator=torch.Generator().manual_seed(index))
        return x, x @ SLOPE

class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x @ self.slope

def squared(output, target):
    return (output - target).square().mean()

model, last_step = Line(), 10**9
"""
FIT = """
result = Trainer(
    model=model, data=Points(), loss=squared, optimizer={"name": "sgd", "lr": 0.05},
    batch_size=8, num_workers=1, max_steps=10**6, log_every=4, output_dir="line",
    callbacks=[lambda record: record["step"] >= last_step],
).fit()
"""


@contextmanager
def kernel():
    """Yields the manager, and a function that runs a cell and gives its messages' contents."""
    manager, client = start_new_kernel(startup_timeout=200)

    def run(source, on_output=lambda content: None):
        outputs = []

        def hear(message):
            outputs.append(message["content"])
            on_output(message["content"])

        return client.execute_interactive(source, output_hook=hear)["content"], outputs

    try:
        yield manager, run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_with_its_own_classes_is_interrupted_and_run_again():
    with kernel() as (manager, run):
        assert run(DEFINITIONS)[0]["status"] == "ok"
        interrupts = []

        def interrupt_at_the_first_curve(content):
            if "<polyline" in content.get("data", {}).get("text/html", "") and not interrupts:
                interrupts.append(manager.interrupt_kernel())

        reply, outputs = run(FIT, interrupt_at_the_first_curve)
        assert reply.get("ename") == "KeyboardInterrupt", reply.get("evalue")
        printed = "".join(output.get("text", "") for output in outputs)
        saved = int(re.search(r"Saved step (\d+)\. To resume, fit again", printed)[1])
        assert (summary("line")["status"], summary("line")["steps"]) == ("interrupted", saved)
        assert len({o["transient"]["display_id"] for o in outputs if "transient" in o}) == 1

        reply, _ = run(f"last_step = {saved + 200}{FIT}")
        assert reply["status"] == "ok", reply["evalue"]
        reply, _ = run(
            "assert type(result.model) is Line and not model.slope.any()\n"
            "torch.testing.assert_close(result.model.slope, SLOPE, atol=1e-3, rtol=0)"
        )
        assert reply["status"] == "ok", reply["evalue"]
    ended = summary("line")
    assert ended["resumed_from_step"] == saved
    logged = [record["step"] for record in records("line")]
    assert logged == list(range(4, ended["steps"] + 1, 4))
