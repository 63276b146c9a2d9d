"""What each row measures, and the bars that it must reach."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.meters import WorkerClock, host_seconds
from benchmarks.turns import Calls, Entry, Laps
from benchmarks.workloads import CROP, IMAGE_SIZE, MEAN, STD, Workload

_TORCH_XLA_PEERS = {"lazy loop": "lazy", "Lightning": "lightning", "Accelerate": "accelerate"}


@dataclass(frozen=True)
class Bar:
    """On the median of the entry `over`, divided by the highest median among `under`."""

    over: str
    under: tuple[str, ...]
    limit: float
    is_ceiling: bool = False


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    entries: dict[str, Entry]
    bars: list[Bar]
    to_unit: Callable[[float], float] = float
    needs_fashion_mnist: bool = False
    # The package that it runs on. No environment can hold both.
    runtime: str = "torch_xla"
    # Its samples are counts, which one repeat gives.
    is_exact: bool = False


def all_rows(folder: Path, quick: bool) -> dict[str, Row]:
    def sized(count: int) -> int:
        return max(count // 10, 1) if quick else count

    mlp, cnn = workloads.mlp(folder), workloads.cnn(folder)
    return {
        "mlp": _mlp(mlp, sized(300), sized(2000)),
        "host": _host_time(sized(4)),
        "donate": _copies_of_the_state(512 if quick else 3072),
        "feed": _feed(sized(30), 100 if quick else 400),
        "cnn": _speed("Small CNN", cnn, sized(40), needs_fashion_mnist=True),
        "resnet18": _speed("ResNet-18, 32 px", workloads.resnet(18, 32), sized(4)),
        "transformer": _speed("Small transformer", workloads.transformer(), sized(30)),
        "compile": _compile_time(cnn),
        "memory-steps": _memory_over_steps(mlp, sized(1000)),
        "memory-stream": _memory_over_examples(sized(3200)),
        "torchtpu-mlp": _mlp_on_torch_tpu(mlp, sized(300), sized(2000)),
        "torchtpu-host": _host_time_on_torch_tpu(sized(16)),
    }


def _wall_clock(workload: Workload, steps: int, peers: dict[str, str]) -> dict[str, Entry]:
    return {name: Laps(peer, workload, steps, time.perf_counter) for name, peer in peers.items()}


def _per_second(seconds: float) -> float:
    return 1 / seconds


def _mlp(workload: Workload, lazy_steps: int, steps: int) -> Row:
    """The fast peers run longer laps, so that all laps last about as long."""
    fast = {"xlatrain": "xlatrain", "JAX scan": "jax", "plain PyTorch": "pytorch"}
    return Row(
        "MLP 784-256-128-10, batch 32",
        "steps/s",
        _wall_clock(workload, steps, fast) | _wall_clock(workload, lazy_steps, _TORCH_XLA_PEERS),
        [
            Bar("xlatrain", tuple(_TORCH_XLA_PEERS), 6),
            Bar("JAX scan", ("xlatrain",), 1.6, is_ceiling=True),
        ],
        _per_second,
        needs_fashion_mnist=True,
    )


def _speed(model: str, workload: Workload, steps: int, needs_fashion_mnist: bool = False) -> Row:
    peers = {"xlatrain": "xlatrain", "plain PyTorch": "pytorch"} | _TORCH_XLA_PEERS
    return Row(
        f"{model}, batch {workload.batch_size}",
        "steps/s",
        _wall_clock(workload, steps, peers),
        [Bar("xlatrain", tuple(_TORCH_XLA_PEERS), 1)],
        _per_second,
        needs_fashion_mnist,
    )


def _our_host_time(workload: Workload, steps: int, **keys: Any) -> Laps:
    clock = WorkerClock()
    clocked = replace(workload, data=partial(clock.start_and_load, workload.data))
    return Laps("xlatrain", clocked, steps, clock, keys)


def _host_time(lazy_steps: int) -> Row:
    workload = workloads.resnet(50, batch_size=2)
    ours: dict[str, Entry] = {
        f"xlatrain K={k}": _our_host_time(workload, 16, steps_per_execution=k) for k in (1, 16)
    }
    ours["compile_step"] = Laps("compile_step", workload, 16, host_seconds)
    ours["compile_step, donating"] = replace(ours["compile_step"], keys={"donate": True})
    return Row(
        "ResNet-50, host time",
        "ms/step",
        ours | {"lazy loop": Laps("lazy", workload, lazy_steps, host_seconds)},
        [
            Bar("lazy loop", ("xlatrain K=1",), 10),
            Bar("lazy loop", ("xlatrain K=16",), 100),
            Bar("lazy loop", ("compile_step",), 15),
            Bar("lazy loop", ("compile_step, donating",), 15),
        ],
        lambda seconds: 1000 * seconds,
    )


def _copies_of_the_state(width: int) -> Row:
    entries: dict[str, Entry] = {
        f"donate={donate}": Calls(
            "compile_step", "copies_of_the_state", {"width": width, "donate": donate}
        )
        for donate in (False, True)
    }
    bar = Bar("donate=True", ("donate=False",), 0.7, is_ceiling=True)
    return Row("compile_step's peak memory, AdamW", "copies of the state", entries, [bar])


def _mlp_on_torch_tpu(workload: Workload, eager_steps: int, steps: int) -> Row:
    clock, modes = time.perf_counter, {"eager": "DEFER_NEVER", "eager, fused": "DEFER_AND_FUSE"}
    entries: dict[str, Entry] = {
        "xlatrain": Laps("xlatrain", workload, steps, clock, {"backend": "torch_tpu"}),
        "SingleTraceTrainer": Laps("single_trace", workload, steps, clock),
    }
    for name, mode in modes.items():
        entries[name] = Laps("torch_tpu_eager", workload, eager_steps, clock, {"mode": mode})
    bars = [Bar("xlatrain", tuple(modes), 2), Bar("xlatrain", ("SingleTraceTrainer",), 1)]
    title = "TorchTPU: MLP 784-256-128-10, batch 32"
    return Row(title, "steps/s", entries, bars, _per_second, True, "torch_tpu")


def _host_time_on_torch_tpu(steps: int) -> Row:
    workload = workloads.resnet(50, batch_size=2)
    entries: dict[str, Entry] = {
        "xlatrain K=1": _our_host_time(workload, steps, steps_per_execution=1, backend="torch_tpu"),
        "SingleTraceTrainer": Laps("single_trace", workload, steps, host_seconds),
    }
    bars = [Bar("SingleTraceTrainer", ("xlatrain K=1",), 1)]
    title = "TorchTPU: ResNet-50, host time"
    return Row(title, "ms/step", entries, bars, lambda seconds: 1000 * seconds, runtime="torch_tpu")


def _feed(pil_steps: int, steps: int) -> Row:
    """K is fixed, as `auto` would make the host's work depend on how fast the device resizes."""
    workload = workloads.feed()
    normalize = {"mean": MEAN, "std": STD}
    kept = {"image_size": IMAGE_SIZE, "crop": CROP, "flip": True, "normalize": normalize}
    ours: dict[str, Entry] = {
        f"xlatrain {how}": _our_host_time(workload, steps, data=data, steps_per_execution=100)
        for how, data in {"on the device": kept, "streamed": kept | {"on_device": False}}.items()
    }
    return Row(
        f"Feeding 32 px images at {IMAGE_SIZE} px",
        "images/s of host CPU",
        ours | {"torchvision": Laps("torchvision", workload, pil_steps, time.process_time)},
        [Bar(name, ("torchvision",), 30) for name in ours],
        lambda seconds: workload.batch_size / seconds,
    )


def _compile_time(workload: Workload) -> Row:
    entries: dict[str, Entry] = {
        f"K={k}": Calls(
            "xlatrain", "compile_seconds", {"workload": workload, "steps_per_execution": k}
        )
        for k in (1, 128)
    }
    bar = Bar("K=128", ("K=1",), 2, is_ceiling=True)
    return Row("Compile time, small CNN", "s", entries, [bar], needs_fashion_mnist=True)


def _memory_over_steps(workload: Workload, steps: int) -> Row:
    entries: dict[str, Entry] = {
        f"{count:,} steps": Calls(
            "xlatrain", "peak_mebibytes", {"workload": workload, "max_steps": count}
        )
        for count in (steps, 10 * steps)
    }
    return Row("Peak memory, MLP", "MiB", entries, _no_growth(entries), needs_fashion_mnist=True)


def _memory_over_examples(examples: int) -> Row:
    entries: dict[str, Entry] = {
        f"{count:,} examples": Calls(
            "xlatrain", "peak_mebibytes", {"workload": workloads.stream(count)}
        )
        for count in (examples, 10 * examples)
    }
    return Row("Peak memory, a streamed epoch", "MiB", entries, _no_growth(entries))


def _no_growth(entries: dict[str, Entry]) -> list[Bar]:
    small, large = entries
    return [Bar(large, (small,), 1.1, is_ceiling=True)]
