"""Putting a Python function in the place of a runtime's kernel.

A fix is registered with PyTorch's dispatcher, at the device's autograd key. So it also
meets calls from inside other operations and from the backward pass, autograd differentiates it to
any order, and operations that have none cost nothing more to trace.
"""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from xlatrain.trees import tensors_in

aten = torch.ops.aten

# Called with the kernel that it fixes, and then the operation's arguments.
Fix = Callable[..., Any]
# Rows of a fix and the names of its operations, as "div" or, for one overload, "div.Scalar".
# One of a runtime's own is named as "tpu::_max_pool2d".
# Where two rows name an operation, the earlier wraps the later.
Table = Sequence[tuple[Fix, str]]
# An attribute to set while a step is traced: its owner, its name and its value.
Flag = tuple[Any, str, Any]

# How many times `on_host` has run each operation.
host_runs: Counter[str] = Counter()

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_registering = threading.Lock()
# By dispatch key, each fixed operation's kernel.
_fixed: dict[str, dict[OpOverload, "Kernel"]] = {}
# A library's kernels stay registered for as long as it is kept.
_libraries: list[torch.library.Library] = []


@dataclass(frozen=True)
class OpFixes:
    """All that one runtime needs for a step to give PyTorch's answer."""

    device_type: str
    # Replacements for what no kernel can fix, as it takes no tensor or must come before autocast.
    functions: Mapping[Any, Callable[..., Any]]
    kernels: Table = ()
    dispatch_key: str = ""
    # Given a test of whether the calling thread is tracing.
    tracing_flags: Callable[[Callable[[], bool]], Iterable[Flag]] = lambda _: ()
    # Whether, under that `attention` setting, its attention kernel is told how masks were made.
    needs_mask_structure: Callable[[str], bool] = lambda _: False

    def register_kernels(self) -> None:
        """Register `kernels` with the dispatcher, from now until the process ends."""
        with _registering:
            if self.dispatch_key not in _fixed:
                _register(self.kernels, self.dispatch_key)

    def register_more(self, table: Table) -> None:
        """Register the rows of `table` too. They wrap those of `kernels`."""
        self.register_kernels()
        with _registering:
            _register(table, self.dispatch_key)


@dataclass(frozen=True)
class Kernel:
    operation: OpOverload
    run: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


def decomposed(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own definition of the operation, in simpler ones."""
    if _is_composite(kernel.operation):
        return kernel.operation._op_dk(_COMPOSITE, *args, **kwargs)
    return decomposition_table[kernel.operation](*args, **kwargs)


def on_host(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's kernel for the CPU. A step that needs it is traced each time, with a note."""
    host_runs[kernel.operation._schema.name] += 1
    device = next(tensor.device for tensor in tensors_in(args) if not tensor.is_cpu)
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    return tree_map_only(torch.Tensor, lambda t: t.to(device), kernel.operation(*args, **kwargs))


def when(condition: Callable[..., Any], fix: Fix) -> Fix:
    """`fix`, only for positional arguments that meet `condition`."""

    def run(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
        return fix(kernel, *args, **kwargs) if condition(*args) else kernel(*args, **kwargs)

    return run


def _register(table: Table, key: str) -> None:
    """Fix each operation, in place and with `out=` too, around any fix that it already has."""
    earlier = _fixed.get(key, {})
    kernels: dict[OpOverload, Kernel] = {}
    for fix, names in reversed(table):
        for operation in (found for name in names.split() for found in _named(name)):
            inner = kernels.get(operation) or earlier.get(operation) or unfixed(operation)
            kernels[operation] = Kernel(operation, partial(fix, inner))

    libraries = {
        name: torch.library.Library(name, "IMPL") for name in {o.namespace for o in kernels}
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a few of them take the place of the runtime's.
        for operation, kernel in kernels.items():
            impl = partial(libraries[operation.namespace].impl, allow_override=True)
            impl(operation, _unobserved(operation, kernel), key)
            for variant, adapt in _variants(operation):
                if variant not in kernels and variant not in earlier:
                    impl(variant, _unobserved(operation, partial(adapt, kernel)), key)
    _libraries.extend(libraries.values())
    _fixed[key] = earlier | kernels


def unfixed(operation: OpOverload) -> Kernel:
    """As the runtime runs it, with PyTorch's formula for its gradient."""
    for key in (torch.DispatchKey.Autograd, _COMPOSITE):
        if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key):
            return Kernel(operation, partial(operation._op_dk, key))

    def without_gradient(*args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operation(*args, **kwargs)

    return Kernel(operation, without_gradient)


def _is_composite(operation: OpOverload) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)


def _unobserved(operation: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    # Autocast sees the parts of a composite operation, and any other only as a whole.
    casting = nullcontext if _is_composite(operation) else torch._C._DisableAutocast

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), casting():
            return kernel(*args, **kwargs)

    return run


def _named(name: str) -> list[OpOverload]:
    if "::" in name:
        namespace, _, packet = name.partition("::")
        return [getattr(getattr(torch.ops, namespace), packet).default]
    packet, _, overload = name.partition(".")
    if overload:
        return [getattr(getattr(aten, packet), overload)]
    overloads = _overloads(packet)
    # Composite overloads, such as those for named dimensions, end in the others.
    plain = [overload for overload in overloads if not _outputs(overload)]
    return [overload for overload in plain if not _is_composite(overload)] or plain


def _overloads(name: str) -> list[OpOverload]:
    """Without those that only TorchScript knows."""
    packet = getattr(aten, name, None)
    found = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [overload for overload in found if torch._C._dispatch_has_kernel(overload.name())]


def _variants(operation: OpOverload) -> Iterator[tuple[OpOverload, Callable[..., Any]]]:
    if operation.is_view or operation._schema.is_mutable:
        return
    name, parameters = operation.overloadpacket.__name__, _parameters(operation)
    for variant in _overloads(f"{name}_"):
        if _parameters(variant) == parameters:
            yield variant, _in_place
    for variant in _overloads(name):
        if _outputs(variant) and _parameters(variant) == parameters:
            yield variant, partial(_into, _outputs(variant))


def _parameters(operation: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in operation._schema.arguments if not a.is_out]


def _outputs(operation: OpOverload) -> list[str]:
    return [argument.name for argument in operation._schema.arguments if argument.is_out]


def _in_place(kernel: Kernel, target: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    # The backward pass may need the old values, of an argument that is the target too.
    old = target.clone()
    return target.copy_(kernel(old, *(old if a is target else a for a in args), **kwargs))


def _into(names: list[str], kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in names]
    for target, result in zip(targets, tensors_in(kernel(*args, **kwargs)), strict=True):
        (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
    return tuple(targets) if names[1:] else targets[0]
