"""Device-side asserts for the values on which PyTorch raises and a device would carry on.

Each check takes a call's arguments and yields its asserts: a key, and a scalar that holds a value
at fault, or else 0. It stays on the device until the host reads the step's results.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from xlatrain.backends.fixes.arithmetic import is_whole
from xlatrain.compiled import asserts
from xlatrain.compiled.asserts import AssertKind, Asserts
from xlatrain.trees import tensors_in

Found = Iterator[tuple[AssertKind, Tensor]]

_MASKS = (torch.bool, torch.uint8)
_INT32 = torch.iinfo(torch.int32)
# A device rounds in another order, so a blend of ones can come out just over 1.
_ROUNDING = 1e-6


def check_arguments(found: Asserts, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Add to `found` the asserts of a call that is about to be made."""
    if function in _ARGUMENT_CHECKS and not _is_on_cpu(args, kwargs):
        named = {_ALIASES.get(name, name): value for name, value in kwargs.items()}
        _keep(found, _ARGUMENT_CHECKS[function](*args, **named))


def check_result(
    found: Asserts, function: Callable[..., Any], args: Any, kwargs: Any, result: Any
) -> None:
    """Add to `found` the asserts for which a call's result is needed."""
    # A traced `one_hot` is a mere comparison, which does not raise on the CPU either.
    if function in _RESULT_CHECKS and (function is F.one_hot or not _is_on_cpu(args, kwargs)):
        _keep(found, _RESULT_CHECKS[function](result, *args, **kwargs))


def all_true(found: Asserts, condition: Tensor) -> bool:
    """In the place of `torch._is_all_true`, with which torch.distributions reads its checks."""
    failed = _any(~condition)
    if _is_on_host(failed):
        return not failed
    _keep(found, [(asserts.DISTRIBUTION, failed)])
    return True


def _keep(found: Asserts, new: Iterable[tuple[AssertKind, Tensor]]) -> None:
    for assert_kind, value in new:
        if _is_on_host(value):
            asserts.raise_if_failed({assert_kind: value})
        elif assert_kind in found:
            with torch._C._DisableFuncTorch():
                found[assert_kind] = torch.where(found[assert_kind] != 0, found[assert_kind], value)
        else:
            found[assert_kind] = value


def _is_on_cpu(*arguments: Any) -> bool:
    """On the host no assert is needed, as PyTorch raises by itself."""
    return all(tensor.is_cpu for tensor in tensors_in(arguments))


def _is_on_host(value: Tensor) -> bool:
    return value.is_cpu and not isinstance(value, FakeTensor)


def _unwrapped(tensor: Tensor) -> Tensor:
    """Under `vmap`, the values of all its rows: an assert outlives torch.func's transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _any(mask: Tensor) -> Tensor:
    with torch._C._DisableFuncTorch():
        return _unwrapped(mask).any().int()


def _in_range(kind: str, indices: Any, size: int, wraps: bool = False) -> Found:
    """With `wraps`, a negative index counts from the end."""
    if not isinstance(indices, Tensor) or not is_whole(indices) or not indices.numel():
        return  # Nothing to check, or a type that the operation itself refuses.
    with torch._C._DisableFuncTorch():
        low, high = (end(_unwrapped(indices)).long() for end in (torch.min, torch.max))
        stray = torch.where(low < -size * wraps, low, high * (high >= size))
        stray = stray.clamp(_INT32.min, _INT32.max).int()
    yield (kind, size), stray


def _is_probability(assert_kind: AssertKind, values: Tensor) -> Found:
    yield assert_kind, _any(~((values >= -_ROUNDING) & (values <= 1 + _ROUNDING)))


def _along(
    kind: str, input: Tensor, dim: int, index: Tensor, *_: Any, wraps: bool = False, **__: Any
) -> Found:
    return _in_range(kind, index, input.size(dim) if input.ndim else 1, wraps)


def _flat(kind: str, input: Tensor, index: Tensor, *_: Any, **__: Any) -> Found:
    return _in_range(kind, index, input.numel(), wraps=True)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, **_: Any) -> Found:
    size = input.numel() if dim is None else input.size(dim)
    if not _takes_along(2, dim is None):
        yield from _in_range("take_along_dim", indices, size, _takes_along(-1, dim is None))


@cache
def _takes_along(index: int, is_flat: bool) -> bool:
    """Whether this release of PyTorch takes that index of two values. Later ones wrap any."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        try:
            torch.take_along_dim(torch.zeros(2), torch.tensor([index]), None if is_flat else 0)
        except (RuntimeError, IndexError):
            return False
    return True


def _subscript(input: Tensor, indices: Any, *_: Any, **__: Any) -> Found:
    """`x[indices]`. PyTorch checks its plain integers and slices on any device."""
    parts = [_as_index(part) for part in _parts(indices)]
    if any(isinstance(part, Tensor) and not part.numel() for part in parts):
        return
    widths = list(map(_dimensions_taken, parts))
    dim = 0
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, Tensor) and part.dtype not in _MASKS and 0 <= dim < input.ndim:
            yield from _in_range("x[index]", part, input.shape[dim], wraps=True)
        dim += input.ndim - sum(widths) if part is ... else width


def _parts(indices: Any) -> Sequence[Any]:
    """A short list that holds more than numbers stands for a tuple, as it once did in NumPy."""
    if isinstance(indices, list) and len(indices) < 32:
        nested = (Tensor, Sequence, np.ndarray, slice, type(...), type(None))
        if any(isinstance(part, nested) for part in indices):
            return indices
    return indices if isinstance(indices, tuple) else [indices]


def _as_index(part: Any) -> Any:
    if isinstance(part, Sequence) and tensors_in(part):
        return slice(None)  # Reading these would wait for the device.
    return torch.tensor(np.array(part)) if isinstance(part, Sequence | np.ndarray) else part


def _dimensions_taken(part: Any) -> int:
    if isinstance(part, Tensor):
        return part.ndim if part.dtype in _MASKS else 1
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _index_put(input: Tensor, indices: Sequence[Tensor], *_: Any, **__: Any) -> Found:
    return _subscript(input, tuple(indices))


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Found:
    places = mask.expand(torch.broadcast_shapes(input.shape, mask.shape)).sum()
    yield asserts.SHORT_SOURCE, _any(places > source.numel())


def _embedding(input: Tensor, weight: Tensor, offsets: Tensor | None = None, **_: Any) -> Found:
    yield from _in_range("embedding", input, len(weight))
    if offsets is not None and offsets.ndim == 1:
        yield asserts.OFFSETS, _any(offsets[:1] != 0) | _any(offsets > input.numel())


def _one_hot(result: Tensor, tensor: Tensor, *_: Any, **__: Any) -> Found:
    return _in_range("label", tensor, result.shape[-1])


def _unpooled(
    axes: int, result: Tensor, input: Tensor, indices: Tensor, *_: Any, **__: Any
) -> Found:
    return _in_range("max_unpool", indices, result.shape[-axes:].numel())


def _solved(result: Tensor, *args: Any, **kwargs: Any) -> Found:
    """XLA gives NaN or infinities for a matrix that PyTorch refuses."""
    failed = _any(~result.isfinite())
    for given in tensors_in((args, kwargs)):
        is_finite = _any(~given.isfinite()) == 0
        with torch._C._DisableFuncTorch():
            failed = failed * is_finite
    yield asserts.SINGULAR, failed


def _labels(input: Tensor, target: Tensor, ignore_index: int | None = None, **_: Any) -> Found:
    classes = input.shape[min(1, input.ndim - 1)] if input.ndim else 1
    return _in_classes(classes, target, ignore_index)


def _in_classes(classes: int, target: Tensor, ignored: int | None) -> Found:
    if is_whole(target):
        labels = target if ignored is None else torch.where(target == ignored, 0, target)
        yield from _in_range("label", labels, classes)


def _head_labels(
    input: Tensor, head: Tensor, target: Tensor, ignore_index: int | None = None, **_: Any
) -> Found:
    return _in_classes(len(head), target, -100 if ignore_index is None else ignore_index)


def _binary_cross_entropy(input: Tensor, target: Tensor, **_: Any) -> Found:
    yield from _is_probability(asserts.BCE_INPUT, input)
    yield from _is_probability(asserts.BCE_TARGET, target)


def _division(input: Any, other: Any, *, rounding_mode: str | None = "floor", **_: Any) -> Found:
    is_integer = all(
        is_whole(operand) if isinstance(operand, Tensor) else isinstance(operand, int | np.integer)
        for operand in (input, other)
    )
    if not is_integer or rounding_mode is None or not all(t.numel() for t in tensors_in(input)):
        return
    if isinstance(other, Tensor) and other.numel():
        yield asserts.DIVISION_BY_ZERO, _any(other == 0)
    elif not isinstance(other, Tensor) and other == 0:
        yield asserts.DIVISION_BY_ZERO, torch.tensor(1)


def _reflected_division(divisor: Tensor, dividend: Any) -> Found:
    return _division(dividend, divisor)


def _bernoulli(input: Tensor, p: Any = None, **_: Any) -> Found:
    if isinstance(chances := input if p is None else p, Tensor):
        yield from _is_probability(asserts.CHANCE, chances)


def _multinomial(input: Tensor, *_: Any, **__: Any) -> Found:
    is_valid = ((input >= 0) & (input < torch.inf)).all(-1) & (input > 0).any(-1)
    yield asserts.CHANCE, _any(~is_valid)


def _normal(mean: Any = None, std: Any = None, *_: Any, **__: Any) -> Found:
    if isinstance(std, Tensor):
        yield asserts.DISTRIBUTION, _any(~(std >= 0))


def _forms(names: str) -> Iterator[Any]:
    """Each as a function of torch's, as a method and as a method that works in place."""
    for name in names.split():
        places = (torch, name), (Tensor, name), (Tensor, f"{name}_")
        yield from (getattr(owner, form) for owner, form in places if hasattr(owner, form))


_ALIASES = {"axis": "dim", "self": "input"}
_ALONG = "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_reduce"
_ARGUMENT_CHECKS: dict[Any, Callable[..., Found]] = {
    **{form: partial(_along, name) for name in _ALONG.split() for form in _forms(name)},
    **dict.fromkeys(_forms("index_fill"), partial(_along, "index_fill", wraps=True)),
    **{form: partial(_flat, name) for name in ("take", "put") for form in _forms(name)},
    **dict.fromkeys(_forms("take_along_dim"), _take_along_dim),
    **dict.fromkeys(_forms("__getitem__ __setitem__"), _subscript),
    **dict.fromkeys([*_forms("index_put"), torch.index_put_], _index_put),
    **dict.fromkeys(
        _forms("floor_divide remainder fmod __floordiv__ __ifloordiv__ __mod__ __imod__"), _division
    ),
    **dict.fromkeys(_forms("div divide"), partial(_division, rounding_mode=None)),
    **dict.fromkeys(_forms("__rfloordiv__ __rmod__"), _reflected_division),
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli), _bernoulli),
    Tensor.bernoulli_: lambda x, p=0.5, **_: _bernoulli(x, p),
    **dict.fromkeys(_forms("multinomial"), _multinomial),
    torch.normal: _normal,
    **dict.fromkeys((F.embedding, F.embedding_bag), _embedding),
    **dict.fromkeys((F.cross_entropy, F.nll_loss, F.multi_margin_loss), _labels),
    F.multilabel_margin_loss: partial(_labels, ignore_index=-1),
    **dict.fromkeys(_forms("masked_scatter"), _masked_scatter),
    F.binary_cross_entropy: _binary_cross_entropy,
}
if hasattr(F, "linear_cross_entropy"):  # Only in recent releases of PyTorch.
    _ARGUMENT_CHECKS[F.linear_cross_entropy] = _head_labels
_RESULT_CHECKS: dict[Any, Callable[..., Found]] = {
    F.one_hot: _one_hot,
    **{getattr(F, f"max_unpool{axes}d"): partial(_unpooled, axes) for axes in (1, 2, 3)},
    **dict.fromkeys([*_forms("inverse cholesky"), torch.linalg.inv], _solved),
    **dict.fromkeys((torch.linalg.cholesky, torch.linalg.solve), _solved),
}
