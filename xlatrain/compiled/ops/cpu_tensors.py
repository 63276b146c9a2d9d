"""Tensors that a step makes on the CPU, as `torch.zeros(n)` does: moving them to the device.

One stays on the CPU, where reading it is free, until it meets a device tensor. A random one is
drawn on the device, or every replay would use the same values.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlatrain.compiled.ops.devices import at_users_line
from xlatrain.compiled.rewrite import Call, Step
from xlatrain.compiled.transforms.attention.choosing import is_retracing
from xlatrain.seeding import derive
from xlatrain.trees import map_tensors, tensors_in

_LEFT_BEHIND = (
    "A CPU tensor that is trained or updated meets the device's tensors inside the step. Keep it "
    "in the model, as a parameter, a buffer or a submodule, so that it moves with the rest."
)

_RANDOM_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal}
_RANDOM_OF_TENSORS = {
    *(torch.rand_like, torch.randn_like, torch.randint_like, torch.normal),
    *(torch.bernoulli, Tensor.bernoulli, torch.multinomial, Tensor.multinomial),
}
_RANDOM_FILLS = {Tensor.normal_, Tensor.uniform_, Tensor.bernoulli_, Tensor.exponential_}
# These take tensors of two devices in PyTorch too.
_CROSSING = {
    *(Tensor.to, Tensor.type_as, Tensor.new_tensor, Tensor.expand_as, Tensor.view_as),
    *(Tensor.reshape_as, Tensor.tensor_split, torch.tensor_split, F.ctc_loss),
    *(torch._pack_padded_sequence, torch._pad_packed_sequence),
    torch._has_compatible_shallow_copy_type,  # `Module.to` asks it.
}
# And so do these, if the first is on the device.
_INDEXING = {
    *(Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_, Tensor.copy_)
}
# The lengths of a packed sequence must stay on the CPU.
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_UNINITIALIZED = {torch.empty, torch.empty_like, Tensor.new_empty}
_KEEP_STATISTICS = {F.batch_norm, F.instance_norm}
# `__set__` assigns to `.data` or `.grad`.
_ASSIGNMENTS = (
    *("__set__", "__setitem__"),
    *("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"),
)

# The state of the CPU's generator when the trace began. None where draws stay on the CPU.
_generator_state: ContextVar[Tensor | None] = ContextVar("generator_state", default=None)


@contextmanager
def noting_the_generator(step: Step) -> Iterator[None]:
    """Note the CPU generator's state, so that a step which sets it keeps the draws it asked for."""
    generator, before = torch.default_generator, torch.get_rng_state()
    is_traced = _device_of(step) is not None and not is_retracing()
    just_seeded = torch.Generator().manual_seed(generator.initial_seed()).get_state()
    if is_masked := is_traced and before.equal(just_seeded):  # That seed again would not show.
        generator.manual_seed(derive(generator.initial_seed()))
    start = generator.get_state()
    token = _generator_state.set(start if is_traced else None)
    try:
        yield
    finally:
        _generator_state.reset(token)
        if is_masked and generator.get_state().equal(start):
            generator.set_state(before)


class CpuTensors:
    """The rewrite."""

    def __init__(self) -> None:
        # The CPU tensors that this step has made, by `id`.
        self._made: dict[int, Tensor] = {}
        # Once it has, a CPU tensor's gradient may be the model's own.
        self._has_written_on_cpu = False

    def __call__(self, call: Call) -> Any:
        if (device := _device_of(call.step)) is None:
            return call.proceed()
        given = _tensors_given(call)
        if call.function is Tensor.type:
            _cast_on_device(call)
        elif call.function in (Tensor.numpy, Tensor.__array__):  # It may have been moved unasked.
            call.args = (call.args[0].cpu(), *call.args[1:])
        elif _may_draw_on_device(call):
            self._draw_on(device, call, given)
        elif _are_mixed(call, given):
            self._gather_on(device, call)
        result = call.proceed()
        if isinstance(result, Tensor) and result.is_cpu:
            if all(result is not tensor for tensor in given):
                self._made[id(result)] = result
                if call.function in _UNINITIALIZED:  # Or two traces would upload other constants.
                    result.detach().zero_()
            if result.requires_grad and result.is_leaf and id(result) in self._made:
                self._move(result, device)  # Or its gradient would be brought to the host.
        return result

    def _draw_on(self, device: torch.device, call: Call, given: list[Tensor]) -> None:
        if not given:
            call.kwargs["device"] = device
        elif call.function in _RANDOM_FILLS:
            self._move(call.args[0], device)
        else:
            self._gather_on(device, call)

    def _gather_on(self, device: torch.device, call: Call) -> None:
        """Bring all of a call's tensors to the device, or to the CPU if it must write there."""
        if not all(self._move(target, device) for target in _written(call)):
            call.args, call.kwargs = map_tensors(Tensor.cpu, (call.args, call.kwargs))
            self._has_written_on_cpu = True
            return

        def uploaded(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or (call.function in _RECURRENT and tensor.dtype == torch.int64):
                return tensor
            is_kept = call.function in _KEEP_STATISTICS and id(tensor) not in self._made
            is_trained = tensor.requires_grad and (tensor.is_leaf or not self._has_written_on_cpu)
            if is_kept or is_trained or isinstance(tensor, nn.Parameter):
                raise at_users_line(_LEFT_BEHIND)
            return tensor.to(device)

        call.args, call.kwargs = map_tensors(uploaded, (call.args, call.kwargs))

    def _move(self, tensor: Tensor, device: torch.device) -> bool:
        """Put the tensor itself on the device, unless something else shares its memory."""
        if tensor.is_cpu and id(tensor) in self._made and _has_no_alias(tensor):
            moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
            torch.utils.swap_tensors(tensor, moved)
        return not tensor.is_cpu


def _device_of(step: Step) -> torch.device | None:
    """The step's device, unless that is the CPU."""
    device = step.backend.device() if step.backend else None
    return device if device and device.type != "cpu" else None


def _tensors_given(call: Call) -> list[Tensor]:
    values = (*call.args, *call.kwargs.values())
    items = (item for v in values for item in (v if isinstance(v, list | tuple) else (v,)))
    return [item for item in items if isinstance(item, Tensor)]


def _are_mixed(call: Call, given: list[Tensor]) -> bool:
    if len({tensor.is_cpu for tensor in given}) < 2 or call.function in _CROSSING:
        return False
    if call.function in _INDEXING:
        return given[0].is_cpu
    # PyTorch takes a CPU scalar for a number, but cannot write to one.
    return any(t.is_cpu and t.ndim for t in given) or any(t.is_cpu for t in _written(call))


def _written(call: Call) -> list[Tensor]:
    name = getattr(call.function, "__name__", "")
    is_in_place = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    return tensors_in((call.args[:1] if is_in_place else (), call.kwargs.get("out")))


def _may_draw_on_device(call: Call) -> bool:
    if not any(call.function in f for f in (_RANDOM_FACTORIES, _RANDOM_OF_TENSORS, _RANDOM_FILLS)):
        return False
    is_explicit = any(call.kwargs.get(key) is not None for key in ("device", "generator", "out"))
    start = _generator_state.get()
    return start is not None and not is_explicit and start.equal(torch.get_rng_state())


def _has_no_alias(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    holders = tensor._use_count()  # type: ignore[attr-defined]
    is_alone = holders == 1 and torch._C._storage_Use_Count(storage._cdata) <= 2
    # Memory that NumPy shares cannot be resized.
    return is_alone and storage.resizable() and tensor.is_leaf and not weakref.getweakrefs(tensor)


def _cast_on_device(call: Call) -> None:
    """Take `x.type(y.type())` or `x.type(torch.LongTensor)` for a cast that leaves no device."""
    tensor, kind = call.args[0], call.args[1] if call.args[1:] else call.kwargs.get("dtype")
    if kind is None or isinstance(kind, torch.dtype) or call.step.backend is None:
        return
    path = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    *place, name = path.split(".")
    if dtype := getattr(getattr(torch, name, None), "dtype", None):
        device = tensor.device if place == ["torch"] else call.step.backend.device()
        call.function, call.args, call.kwargs = Tensor.to, (tensor, device, dtype), {}
