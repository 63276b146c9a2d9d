"""Deciding, operation by operation, what of a function goes into its graph.

An operation that depends on an argument or on chance is recorded, on fake tensors. Any other runs
at once, and its result is a constant: so a mask that a model caches is a real tensor afterwards.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from xlatrain.backends.protocols import Untraceable
from xlatrain.trees import Tensors, shapes, tensors_in

aten = torch.ops.aten
Storage = torch.UntypedStorage

_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd")
_COPIES = (aten._to_copy.default, aten.copy_.default)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_FACTORIES = (aten.empty, aten.zeros, aten.ones, aten.full, aten.scalar_tensor, aten.arange)

# How to make again what a factory made, so that a graph need not keep it as a constant.
_factory_calls: "weakref.WeakKeyDictionary[Storage, Callable[[], torch.Tensor]]" = (
    weakref.WeakKeyDictionary()
)
# Real tensors that a graph wrote to. They never got what it wrote.
_outdated: "weakref.WeakSet[Storage]" = weakref.WeakSet()
_placeholders: "weakref.WeakSet[Storage]" = weakref.WeakSet()


class Target(Protocol):
    """What a recorder asks of the back end."""

    def device(self) -> torch.device: ...

    def generator(self) -> torch.Generator: ...

    def can_compile(self, operation: OpOverload, args: Any, kwargs: Any) -> bool: ...


def mark_placeholder(tensor: torch.Tensor) -> torch.Tensor:
    _placeholders.add(tensor.untyped_storage())
    return tensor


def is_placeholder(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, FakeTensor) and tensor.untyped_storage() in _placeholders


def has_no_value(tensor: torch.Tensor) -> bool:
    """Whether a trace left it behind, and only a run of that graph would give its value."""
    return isinstance(tensor, FakeTensor) or tensor.untyped_storage() in _outdated


class Recorder(TorchDispatchMode):
    """Sees each operation before `make_fx` does, and passes it only this trace's fake tensors."""

    supports_higher_order_operators = True  # So that the refusal is `Untraceable`.

    def __init__(self, backend: Target) -> None:
        super().__init__()
        self.fake_mode = FakeTensorMode()
        # For each stand-in, by its id: itself, and the constant that it stands for.
        self.constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.draws = 0
        self.has_collective = False
        # False once the graph depends on, or changes, a tensor in a way that a replay would miss.
        self.is_repeatable = True
        self._backend, self._device = backend, backend.device()
        self._generator = backend.generator()
        self._generator_state = self._generator.get_state()
        self._bound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._stand_ins: dict[Any, torch.Tensor] = {}
        self._new: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._read: set[Storage] = set()
        # Real memory that a recorded operation has written, as a flat fake tensor.
        self._written: dict[Storage, torch.Tensor] = {}
        # Fake tensors' memory, with one token for those that are unchanged copies of each other.
        self._contents: weakref.WeakKeyDictionary[Storage, object] = weakref.WeakKeyDictionary()
        self._is_passing = False

    def fake(self, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        """A tensor of this trace that no node has made yet."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            meta = torch.empty(shape, dtype=dtype, device="meta")
            return FakeTensor(self.fake_mode, meta, self._device)

    def bind(self, target: torch.Tensor, value: torch.Tensor) -> None:
        """For the rest of the trace, operations on `target` act on a copy of `value`."""
        if is_placeholder(value):
            self._bound.pop(id(target), None)
            return
        with self._passing():
            copy = _with_strides(self._stand_in(value), target)
            self._note_copy(self._stand_in(value), copy)
        self._bound[id(target)] = target, copy

    def traced(self, tensors: Tensors) -> Tensors:
        """The fake tensors that stand for these, for code outside an operation."""
        with self._passing():
            return list(map(self._stand_in, tensors))

    def are_copies(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Whether two fake tensors are sure to be equal."""
        tokens = [self._contents.get(t.untyped_storage(), object()) for t in (first, second)]
        return tokens[0] is tokens[1] and geometry(first) == geometry(second)

    @contextmanager
    def keeping_the_generator(self) -> Iterator[None]:
        """Restore the real generator's state afterwards, as `_count_draw` advances it."""
        state = self._generator_state
        try:
            yield
        finally:
            if self.draws:
                self._generator.set_state(state)

    @contextmanager
    def _passing(self) -> Iterator[None]:
        self._is_passing = True
        try:
            with torch.no_grad(), torch._C.DisableTorchFunction(), self.fake_mode:
                yield
        finally:
            self._is_passing = False

    def is_traced(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor) or id(tensor) in self._bound:
            return True
        if tensor.layout != torch.strided:
            return False
        storage = tensor.untyped_storage()
        return storage in self._written or storage in _placeholders or storage in _outdated

    def __torch_dispatch__(
        self, operation: OpOverload, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not isinstance(operation, OpOverload):
            raise Untraceable.unsupported(operation.name())
        if any(kind not in (FakeTensor, torch.Tensor) for kind in kinds):
            return NotImplemented  # The subclass turns it into operations on plain tensors.
        if operation is torch.ops.prim.device.default:
            return args[0].fake_device
        operation, kwargs = _declaring_writes(operation, args), kwargs or {}
        if self._is_passing:
            return operation(*args, **kwargs)
        if operation.namespace == "c10d":
            raise Untraceable.unsupported(operation.name())
        tensors = tensors_in((args, kwargs))
        written = [t for t in written_by(operation, args, kwargs) if self._is_plain(t)]
        draws = self._draws_on_device(operation, args, kwargs, tensors)
        is_collective = operation.namespace in _COLLECTIVES
        overwrites = any(tensor.untyped_storage() in self._read for tensor in written)
        if not (draws or is_collective or overwrites or any(map(self.is_traced, tensors))):
            return self._run(operation, args, kwargs, written)
        if written and torch.Tag.inplace_view in operation.tags:
            return self._run(operation, args, kwargs, [])

        self.has_collective |= is_collective
        self._refuse_reads(operation, args, kwargs)
        if draws:
            self._count_draw()
        for tensor in written:
            self._start_writing(tensor)
        return self._record(operation, args, kwargs)

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self.fake_mode

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and id(tensor) not in self._bound

    def _run(self, operation: OpOverload, args: Any, kwargs: Any, written: Tensors) -> Any:
        with _disable_current_modes():
            result = operation(*args, **kwargs)
        for tensor in [args[0]] if operation is aten.view.dtype else written:
            _factory_calls.pop(tensor.untyped_storage(), None)
        is_alias = any(returned.alias_info for returned in operation._schema.returns)
        if not is_alias or operation is aten.lift_fresh.default:
            tensors = tensors_in(result)
            self._new.update(t.untyped_storage() for t in tensors if t.layout == torch.strided)
        if operation.overloadpacket in _FACTORIES and not written:
            options = kwargs | {"device": self._device, "dtype": result.dtype}
            if result.is_contiguous():
                _factory_calls[result.untyped_storage()] = lambda: operation(*args, **options)
        return result

    def _record(self, operation: OpOverload, args: Any, kwargs: Any) -> Any:
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, self._stand_in, (args, kwargs))
        try:
            with self.fake_mode:
                result = operation(*fake_args, **fake_kwargs)
        except DataDependentOutputException:
            raise Untraceable.host_read() from None
        except (DynamicOutputShapeException, UnsupportedOperatorException):
            raise Untraceable.unsupported(operation.name().partition(".")[0]) from None
        written = written_by(operation, fake_args, fake_kwargs)
        # A real tensor would keep its shape, while `out=` changes that of its stand-in.
        is_resized = shapes(written) != shapes(written_by(operation, args, kwargs))
        if is_resized or not self._backend.can_compile(operation, fake_args, fake_kwargs):
            raise Untraceable.unsupported(operation.name().partition(".")[0])
        for tensor in written:
            self._contents.pop(tensor.untyped_storage(), None)
        if operation is aten.clone.default:
            self._note_copy(fake_args[0], result)
        return result

    def _note_copy(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        if geometry(source) == geometry(copy):
            token = self._contents.setdefault(source.untyped_storage(), object())
            self._contents[copy.untyped_storage()] = token

    def _refuse_reads(self, operation: OpOverload, args: Any, kwargs: Any) -> None:
        if torch.Tag.data_dependent_output in operation.tags:
            raise Untraceable.host_read()
        if operation in _COPIES and (kwargs.get("device") or args[0].device).type != (
            self._device.type
        ):
            raise Untraceable.host_read()
        if any(isinstance(leaf, torch.Generator) for leaf in (*args, *kwargs.values())):
            raise Untraceable(
                "it draws from a random generator of its own",
                "Leave out `generator`: xlatrain seeds the device's at each step.",
            )

    def _draws_on_device(
        self, operation: OpOverload, args: Any, kwargs: Any, tensors: Tensors
    ) -> bool:
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return False
        given = dict(_arguments(operation, args, kwargs))
        if given.get("generator") is not None or given.get("dropout_p") == 0:
            return False
        place = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        return place.type == self._device.type

    def _count_draw(self) -> None:
        """Move the real generator on, so that code which sets or rewinds it shows."""
        with _disable_current_modes():
            if not self._generator.get_state().equal(self._generator_state):
                raise Untraceable(
                    "it sets the random generator's state",
                    "Set the seed once, before the first step.",
                )
            self.draws += 1
            torch.rand((), device=self._device)
            self._generator_state = self._generator.get_state()

    def _start_writing(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._written:
            self.is_repeatable &= storage in self._new
            with _disable_current_modes():
                flat = tensor.as_strided([storage.nbytes() // tensor.element_size()], [1], 0)
            with self.fake_mode:
                self._written[storage] = self._stand_in(flat).clone()
            if storage in self._new:
                _outdated.add(storage)

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_own(tensor):
            return tensor
        if id(tensor) in self._bound:
            return self._bound[id(tensor)][1]
        if tensor.layout != torch.strided:
            raise Untraceable.unsupported("sparse tensors")
        storage = tensor.untyped_storage()
        if storage in self._written:
            return self._written[storage].as_strided(*geometry(tensor))
        key = storage, tensor.dtype, *geometry(tensor)
        if key not in self._stand_ins:
            self._read.add(storage)
            with self.fake_mode:
                self._stand_ins[key] = self._lift(tensor)
        return self._stand_ins[key]

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if is_placeholder(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        if (
            storage in _factory_calls
            and storage not in _outdated
            and (storage in self._new or _is_as_made(tensor))
        ):
            whole = _factory_calls[storage]()
            is_whole = geometry(whole) == geometry(tensor)
            return whole if is_whole else whole.as_strided(*geometry(tensor))
        self.is_repeatable &= not has_no_value(tensor)
        stand_in, constant = self.fake(tensor.shape, tensor.dtype), tensor
        if not isinstance(tensor, FakeTensor):
            with _disable_current_modes():
                constant = as_buffer(tensor).detach().to(self._device)
        self.constants[id(stand_in)] = stand_in, constant
        return stand_in if tensor.is_contiguous() else _with_strides(stand_in, tensor)


class HostReadGuard(TorchFunctionMode):
    """Stops the reads that go around PyTorch's operations, and would see no value or an old one."""

    _READS = frozenset(
        getattr(torch.Tensor, name)
        for name in ("__repr__", "__format__", "__array__", "__dlpack__", "numpy", "tolist")
    )

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in self._READS and self._recorder.is_traced(args[0]):
            raise Untraceable.host_read()
        if function == _SET_DATA and [isinstance(t, FakeTensor) for t in args] == [False, True]:
            # The user's own tensor would be left without values.
            raise Untraceable("it assigns to a tensor's `.data`", "Change it in place, with copy_.")
        return function(*args, **kwargs or {})


def as_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, if it is a view: TorchTPU's programs take the buffer behind a view."""
    is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    if is_whole and tensor._base is None:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _is_as_made(tensor: torch.Tensor) -> bool:
    with _disable_current_modes():
        made = _factory_calls[tensor.untyped_storage()]().as_strided(*geometry(tensor))
        return made.dtype == tensor.dtype and torch.equal(made, tensor.to(made.device))


def geometry(tensor: torch.Tensor) -> tuple[Any, Any, Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _with_strides(value: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy laid out as `like`, by whose strides PyTorch chooses between a view and a copy."""
    if value.is_contiguous() and like.is_contiguous():
        return value.clone()
    order = sorted(range(like.ndim), key=lambda axis: -like.stride()[axis])
    laid_out = value.permute(order).clone(memory_format=torch.contiguous_format)
    return laid_out.permute([order.index(axis) for axis in range(like.ndim)])


def _arguments(operation: OpOverload, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    for place, argument in enumerate(operation._schema.arguments):
        default = kwargs.get(argument.name, argument.default_value)
        yield argument.name, args[place] if place < len(args) else default


def written_by(operation: OpOverload, args: Any, kwargs: Any) -> Tensors:
    """The tensors that a call changes in place."""
    if not operation._schema.is_mutable:
        return []
    given = dict(_arguments(operation, args, kwargs))
    names = (a.name for a in operation._schema.arguments if a.alias_info and a.alias_info.is_write)
    return tensors_in([given[name] for name in names])


def _declaring_writes(operation: OpOverload, args: Any) -> OpOverload:
    """`native_batch_norm` changes its running statistics, though its schema does not say so."""
    if operation is aten.native_batch_norm.default and args[5] and args[3] is not None:
        return aten._native_batch_norm_legit.default
    return operation
