"""Installing as users do, outside the checkout. These need a package index, or uv's cache."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import RECIPES, ROOT, summary

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.xdist_group("install")]

UV = [sys.executable, "-m", "uv"]
# Every Python process of the environment loads this, the cores' too.
NO_NETWORK = """
import os, socket, sys

def note(text):
    with open(os.path.join(sys.prefix, "network.log"), "a") as log:
        print(text, file=log)

def refuse(event, args):
    connects = event in ("socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX
    if connects or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        note(f"{event} {args}")
        raise OSError("There is no network.")

note("watching")
sys.addaudithook(refuse)
"""


def run(*words, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Each import of torch would compile it again.
    done = subprocess.run(words, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it would be committed now, so that no build leaves files in the real one."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return folder


@pytest.fixture
def venv():
    run(*UV, "venv", "--python", sys.executable, "venv")
    yield (folder := Path("venv").absolute())
    shutil.rmtree(folder)


def wheel(repository):
    run(*UV, "build", "--python", sys.executable, "--out-dir", "dist", repository)  # Via an sdist.
    return next(Path("dist").absolute().glob("*.whl")).as_uri()


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_a_clean_install_trains_a_shipped_recipe_with_no_network(source, repository, venv):
    pins = repository / "locks/dev.txt"
    run(
        *UV, "pip", "install", "--python", venv, "-c", pins, f"xlatrain[xla] @ {source(repository)}"
    )
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "no_network.py").write_text(NO_NETWORK)
    (site / "no_network.pth").write_text("import no_network\n")
    command = venv / "bin/xlatrain"

    names = [line.split()[0] for line in run(command, "recipes").splitlines()]
    run(command, "recipes", *names, "--to", "mine")
    run(command, "mine/digits.yaml", "cores=8", "epochs=3", "output_dir=run")

    shipped = {path.name for path in RECIPES.iterdir() if path.is_file()}
    assert {path.name for path in Path("mine").iterdir()} == shipped
    assert summary("run")["metrics"]["val_accuracy"] > 0.95
    assert Path("run/report.html").is_file()
    assert (site / "xlatrain/py.typed").is_file()
    assert set((venv / "network.log").read_text().splitlines()) == {"watching"}


@pytest.mark.needs_libtpu
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_all_extras_resolve_together(python, repository):
    target = "--python", sys.executable, "--python-version", python
    resolved = run(*UV, "pip", "compile", *target, "--all-extras", "pyproject.toml", cwd=repository)
    for package in "libtpu", "transformers", "jax", "cloud-tpu-client", "tensorboard":
        assert f"\n{package}==" in resolved
    # torch-xla does not name the torch that it needs, so an installer is free to part them.
    assert len(set(re.findall(r"^torch(?:-xla)?==(\d+\.\d+)", resolved, re.MULTILINE))) == 1
