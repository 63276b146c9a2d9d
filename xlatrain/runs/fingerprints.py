"""Fingerprints of a run's model and schedules, which tell a resumed run from another experiment.

A recipe knows a Python object only by its name, so another activation would pass for the same
run. Refusing a true resume is the worse mistake, though. So a fingerprint leaves out what may
differ by chance, and only the facts that both runs have are compared.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from xlatrain.errors import InputError, first_few
from xlatrain.origins import is_installed, is_users_own, names_in


class Fact(NamedTuple):
    """One thing that is known about a run. Checkpoints hold it as a list."""

    value: str | list[float]
    # How far a number may be from the stored one, beside a relative tolerance.
    tolerance: float = 0.0
    # The libraries' versions that it may depend on. Under others, it is not compared.
    versions: str = ""

    def matches(self, new: "Fact", rtol: float) -> bool:
        """Whether `new` has this stored fact's text, or its numbers within the tolerances."""
        if isinstance(self.value, str) or isinstance(new.value, str):
            return self.value == new.value
        return len(self.value) == len(new.value) and np.allclose(
            self.value, new.value, rtol, self.tolerance, equal_nan=True
        )


# By names that the user can read.
Fingerprint = dict[str, Fact]

_MOST_NAMED = 4
_SCHEDULE_POINTS = 16
# Functions whose names, in a module's code or settings, are part of the model's structure.
_LAYERS = re.compile(
    r"(leaky_|[prs])?relu6?_?|[cgs]?elu(_new)?|silu|swish|mish|glu|sin|softplus|softsign"
    r"|(hard)?(tanh|swish)|(hard|log)?sigmoid|(adaptive_)?(max|avg)_pool[123]d|dropout([123]d)?"
    r"|(layer|group|instance|rms)_norm"
)
# Settings that tell what is printed or kept, or where and for how long the model is trained.
_NOT_STRUCTURE = re.compile(
    r"^_|training|inplace|verbose|debug|log|checkpoint|cuda|gpu|(^|_)tpu|xla|device|world|rank"
    r"|ordinal|cores|replicas|master|batch_size|epoch|steps|time"
)


def listed(heading: str, changes: list[str]) -> str:
    """The heading, and under it the first few changes."""
    return f"{heading}\n  " + first_few(changes, _MOST_NAMED, "\n  ")


def require_same(saved: Mapping[str, Mapping[str, Any]], given: Mapping[str, Fingerprint]) -> None:
    """Raises InputError if a fingerprint differs. Each is under what it is of, such as "data"."""
    for subject, fingerprint in given.items():
        if changes := list(differences(saved.get(subject, {}), fingerprint)):
            hint = " If the data is split or drawn at random, seed that." * (subject == "data")
            other = "other data" if subject == "data" else f"another {subject}"
            raise InputError(
                listed(f"output_dir holds a run with {other}:", changes) + "\n"
                f"Change it back to resume the run.{hint} For a new experiment, such as the next "
                "fold, choose another output_dir; init_from starts it from this one's weights."
            )


def differences(saved: Mapping[str, Any], given: Fingerprint) -> Iterator[str]:
    """A line for each fact that both have, under the same library versions, and that differs."""
    for name, new in given.items():
        if name not in saved or (old := Fact(*saved[name])).versions != new.versions:
            continue
        if not old.matches(new, rtol=1e-3):
            before, after = _shown(old.value), _shown(new.value)
            yield f"{name} differs" if before == after else f"{name}: {before} -> {after}"


def versions_of(*packages: str) -> str:
    return " ".join(str(getattr(sys.modules.get(name), "__version__", "")) for name in packages)


def model_fingerprint(model: nn.Module) -> Fingerprint:
    """Each module's class, settings and children, and the activations that its code names."""
    facts: Fingerprint = {}
    seen = set()

    def visit(module: nn.Module, path: str, versions: str) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        kind = type(module)
        facts[path] = Fact(kind.__name__, versions=versions)
        is_own = is_users_own(kind)
        # What a library puts inside its modules may change with its version.
        is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if not (is_own or is_container):
            versions = versions_of("torch", kind.__module__.partition(".")[0])
        for key, value in _settings(module, is_own):
            facts[f"{path}.{key}"] = Fact(value, versions=versions)
        if is_own:
            facts[f"{path}'s code"] = Fact(_layers_in(_methods(kind)), versions=versions)
        children = {name: child for name, child in module._modules.items() if child is not None}
        if children or is_container:
            facts[f"{path}'s parts"] = Fact(", ".join(sorted(children)), versions=versions)
        for name, child in children.items():
            visit(child, f"{path}.{name}", versions)

    visit(model, "model", "")
    return facts


def schedule_fingerprint(
    curves: Mapping[str, Callable[[np.ndarray], np.ndarray]], total_steps: int | None
) -> Fingerprint:
    """Each named curve's values over the run. An extended run's is recomputed, and not compared."""
    steps = np.unique(np.linspace(0, (total_steps or 1) - 1, _SCHEDULE_POINTS).astype(np.int64))
    return {
        f"{name} at step {step + 1}": Fact([float(value)], 1e-12, versions=f"{total_steps} steps")
        for name, curve in curves.items()
        for step, value in zip(steps, curve(steps), strict=True)
    }


def _settings(module: nn.Module, is_own: bool) -> Iterator[tuple[str, str]]:
    declared = (*getattr(module, "__constants__", ()), "activation", "norm_first", "batch_first")
    for key, value in vars(module).items():
        if _NOT_STRUCTURE.search(key) or not (is_own or key in declared):
            continue
        numbers = value if isinstance(value, tuple) else [value]
        if all(type(number) in (bool, int, float) for number in numbers):
            yield key, repr(value)
        elif isinstance(value, str) and (not is_own or _LAYERS.fullmatch(value.lower())):
            yield key, value  # Other text may be a path, or a device.
        elif _LAYERS.fullmatch(name := str(getattr(value, "__name__", ""))):
            yield key, name
        elif name == "<lambda>":
            yield key, _layers_in([value.__code__])


def _methods(kind: type) -> list[CodeType]:
    """`forward`, and the class's other methods that it calls."""
    found: dict[str, CodeType] = {}
    waiting = ["forward"]
    while waiting:
        code = getattr(getattr(kind, name := waiting.pop(), None), "__code__", None)
        if code and name not in found and not is_installed(code.co_filename):
            found[name] = code
            waiting += names_in(code)
    return list(found.values())


def _layers_in(codes: list[CodeType]) -> str:
    names = {name.rstrip("_") for code in codes for name in names_in(code)}
    return ", ".join(sorted(filter(_LAYERS.fullmatch, names))) or "no activation"


def _shown(value: str | list[float]) -> str:
    if isinstance(value, str):
        return value.partition("#")[0][:80]  # What follows is a digest.
    return f"{value[0]:.6g}" if len(value) == 1 else ""
