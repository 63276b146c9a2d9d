"""What the caller hands to the cores."""

import linecache
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from xlatrain.backends import SpawnMode
from xlatrain.recipe.schema import Recipe
from xlatrain.runs.folder import RunFolder
from xlatrain.tpu.environment import worker_environment
from xlatrain.tpu.runtimes import BackendName
from xlatrain.worker.requests import Beginning

Task = Literal["train", "evaluate", "predict", "generate", "check", "plan"]


@dataclass(frozen=True)
class Hardware:
    """The cores that a run gets, and the back end that drives them."""

    device: Literal["tpu", "cpu"]
    # On all hosts.
    cores: int
    # The run takes one core of a TPU host that has more.
    one_of_many: bool = False
    hosts: int = 1
    # One process on each host drives all of its cores.
    is_spmd: bool = False
    backend: BackendName = "torch_xla"
    is_fsdp: bool = False

    @property
    def cores_on_host(self) -> int:
        return self.cores // self.hosts

    @property
    def replicas(self) -> int:
        return 1 if self.is_spmd else self.cores

    @property
    def spawn_mode(self) -> SpawnMode:
        return "mesh" if self.is_spmd else "one core" if self.one_of_many else "each core"

    @property
    def has_mesh(self) -> bool:
        return self.is_spmd or self.is_fsdp

    @property
    def gathers_weights(self) -> bool:
        """Whether each core is a replica that keeps only its shards, as under fsdp with no SPMD."""
        return self.is_fsdp and not self.is_spmd

    def with_parallel(self, parallel: str) -> "Hardware":
        """These cores under a recipe's `parallel`. One core has nothing to share a program with."""
        has_mesh = parallel != "replicas" and self.cores > 1
        is_spmd = has_mesh and self.backend == "torch_xla"
        return replace(self, is_spmd=is_spmd, is_fsdp=has_mesh and parallel == "fsdp")

    def environment(self) -> dict[str, str]:
        environment = worker_environment(
            self.device, self.cores_on_host, over_mesh=self.is_spmd, is_fsdp=self.is_fsdp
        )
        if self.hosts == 1:  # Or its cores would wait for other hosts.
            environment.pop("NNODES", None)
        return environment


def _cells() -> dict[str, Any]:
    """The source of a notebook's cells, which IPython keeps in the line cache."""
    cached = dict(linecache.cache).items()
    return {name: entry for name, entry in cached if "ipy" in name and entry[1:2] == (None,)}


@dataclass(frozen=True)
class Job:
    """What the cores are to do: a task, its recipe and its inputs."""

    task: Task
    recipe: Recipe
    # The recipe as plain values, with `global_batch_size` worked out.
    plain_recipe: dict[str, Any]
    batch_size: int
    folder: RunFolder | None = None
    # The caller answers each batch of records, and its answer may stop the run.
    has_callbacks: bool = False
    # A callback is lent a copy of the model at each evaluation.
    lends_model: bool = False
    # The fingerprint of the user's code that runs in the caller, and decides what is trained.
    callers_code: dict[str, Any] = field(default_factory=dict)
    # What the training data told `build_model`, when the job's own data cannot tell it.
    model_facts: dict[str, Any] | None = None
    trained_steps: int = 0
    trained_classes: list[str] | None = None
    # The examples to predict for, answer or score, and how many times to go through them.
    inputs: Any = None
    passes: int = 1
    # All that reading `inputs` takes from the training data, which is then not loaded.
    data_facts: dict[str, Any] | None = None
    # How many steps to check.
    steps: int = 0
    # Set if the caller drives the job: it sends the batches, and says what to do with them.
    beginning: Beginning | None = None
    # A notebook's cells have no files, and tracebacks from the cores should still quote them.
    cells: dict[str, Any] = field(default_factory=_cells)

    @property
    def takes_steps(self) -> bool:
        return self.task not in ("evaluate", "predict", "generate")


@dataclass(frozen=True)
class Launch:
    """All that a new process needs before it may import users' code."""

    hardware: Hardware
    # In Linux's abstract namespace, so that a killed run leaves no file behind.
    address: str
    key: bytes
    import_path: list[str]
    job_descriptor: int


@dataclass(frozen=True)
class Preload:
    """Tells a new process to do its imports, and then to wait for its `Launch`."""

    backend: BackendName
    import_path: list[str]
    transformers_module: str
