"""Which form each call of `scaled_dot_product_attention` takes, and when a kernel is given up."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from xlatrain.backends import load_backend
from xlatrain.compiled.asserts import MISREAD_MASK, Asserts
from xlatrain.compiled.transforms.attention import torch_tpu
from xlatrain.compiled.transforms.attention.lean import lean_attention
from xlatrain.compiled.transforms.attention.masks import CAUSAL, Structure, noted, structure_of
from xlatrain.compiled.transforms.attention.splash import describe, splash_attention
from xlatrain.errors import InputError, first_line
from xlatrain.sharding.mesh import Mesh
from xlatrain.tpu.splash import Splash

T = TypeVar("T")
# Gives every worker's value, among those that must do the same.
HostAllGather = Callable[[Any], list[Any]]

# Below two blocks, a kernel has no block to skip and little memory to save.
_SHORTEST, _WIDEST = 1024, 256
FALLS_BACK = "Attention runs without its kernel"
UNKNOWN_MASK = "it has a bias, or a mask whose structure is not known"
_COST = "Only the rounding differs, but its memory grows with the square of the length."
_INSTALL = "The splash kernel is made for the jax that `pip install 'torch-xla[pallas]'` brings."
_SILENCE = "Set attention: lean to turn this note off."
# Among the refused kernels, this stands for all of them.
_EVERY_KERNEL = "every kernel"

_is_retraced = ContextVar("is_retraced", default=False)


class Attention:
    """A run's choice of `form`, as the recipe's `attention` names it.

    Under SPMD, `among_hosts` joins the workers that trace each program together.
    """

    def __init__(
        self,
        form: str,
        notice: Callable[[str], None],
        mesh: Mesh | None = None,
        among_hosts: HostAllGather = lambda value: [value],
    ) -> None:
        self.form, self._notice, self._mesh, self._among_hosts = form, notice, mesh, among_hosts
        self._has_traced_kernel = False
        self._kernels: dict[Splash, Any] = {}
        # The kernels that this core has given up, and those that all had at the last agreement.
        self._refused: set[Hashable] = set()
        self._agreed: set[Hashable] = set()
        self._told: set[str] = set()

    @property
    def may_use_splash(self) -> bool:
        return self.form == "splash" or (self.form == "auto" and not _runtime().lowers_for_cpu())

    @property
    def _uses_kernel(self) -> bool:
        return self._has_traced_kernel and _EVERY_KERNEL not in self._refused

    def or_without_kernels(self, build: Callable[[], T], forget: Callable[[], None]) -> T:
        """Call `build`, which traces and compiles. If that fails with a kernel, do so without.

        `forget` drops the graphs that `build` would use again.
        """
        failure = None
        try:
            built = build()
        except (RuntimeError, ValueError) as error:  # torch_xla's compiler raises ValueError.
            if isinstance(error, InputError) or not self._uses_kernel:
                raise
            failure = error
        reasons = self._among_hosts(failure and first_line(failure)) if self._uses_kernel else []
        if (reason := next(filter(None, reasons), None)) is None:
            return built
        self._refused.add(_EVERY_KERNEL)
        forget()
        try:
            built = build()
        except (RuntimeError, ValueError) as error:  # So the kernel was not the cause.
            self._refused.discard(_EVERY_KERNEL)
            forget()
            raise (failure or error) from None
        self._tell(f"the step does not compile with it ({reason})", _SILENCE)
        return built

    def agree(self, all_gather: HostAllGather) -> bool:
        """Give up each kernel that any core has refused. True, on all, if they must trace anew."""
        everyones = all_gather(self._refused)
        refused = set().union(*everyones)
        # A graph from before the compiler's refusal, which only some cores may hold, has a kernel.
        is_stale = _EVERY_KERNEL in refused - self._agreed or any(r != refused for r in everyones)
        if refused != self._refused:
            self._tell("another core has refused it", _SILENCE)
        self._refused, self._agreed = refused, set(refused)
        return is_stale

    def on_torch_tpu(
        self,
        attend: torch_tpu.Attend,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """The output, or None for a call that only PyTorch knows how to broadcast or refuse."""
        inputs, dtype = [query, key, value], query.dtype
        if not _is_ordinary(query, key, value, mask, is_causal, enable_gqa, dtype):
            return None
        is_lean = self.form == "lean"
        if self.form in ("auto", "splash") and any(torch_tpu.enabled_kernels()):
            call = torch_tpu.Call.of(inputs, mask, is_causal, scale)
            if obstacle := self._obstacle(dropout) or _torch_tpu_obstacle(mask):
                if min(query.shape[2], key.shape[2]) >= _SHORTEST:
                    self._tell(obstacle, _SILENCE)
            elif self._accepts(call, lambda: torch_tpu.find_fault(call), _SILENCE):
                return torch_tpu.kernel_attention(attend, inputs, mask, is_causal, scale)
            is_lean = dtype == torch.bfloat16
        if not is_lean:
            return torch_tpu.plain_attention(inputs, mask, dropout, is_causal, scale)
        if is_causal:
            mask = CAUSAL.dense(query.shape[2], key.shape[2], query.device)
        return lean_attention(_scaled(query, scale).to(dtype), key, value, mask, dropout)

    def on_torch_xla(
        self,
        asserts: Asserts,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        """The output, or None to leave the call to PyTorch's plain form."""
        dtype = torch.bfloat16 if torch.is_autocast_enabled("xla") else query.dtype
        is_plain = self.form == "auto" and (dtype != torch.bfloat16 or _runtime().lowers_for_cpu())
        is_plain |= self.form == "plain"
        if is_plain or not _is_ordinary(query, key, value, mask, is_causal, enable_gqa, dtype):
            _count(query, value, mask, is_causal)
            return None
        with torch.autocast("xla", enabled=False):
            query, key, value = (t.to(dtype) for t in (_scaled(query, scale), key, value))
            lengths = query.shape[2], key.shape[2]
            if self.form == "splash" or (self.form == "auto" and min(lengths) >= _SHORTEST):
                unmasked = CAUSAL if is_causal else Structure()
                structure = unmasked if mask is None else structure_of(mask)
                output = self._by_splash(query, key, value, structure, dropout)
                if output is not None and structure is not None:
                    if mask is not None:
                        _watch(asserts, mask, structure.dense(*lengths, mask.device))
                    return output
            _count(query, value, mask, is_causal)
            if is_causal:
                mask = CAUSAL.dense(*lengths, query.device)
            return lean_attention(query, key, value, mask, dropout)

    def _by_splash(
        self, query: Tensor, key: Tensor, value: Tensor, structure: Structure | None, dropout: float
    ) -> Tensor | None:
        if obstacle := self._obstacle(dropout) or self._splash_obstacle(query, value, structure):
            self._tell(obstacle, _SILENCE)
            return None
        assert structure is not None
        splash = describe(query, key, structure, self._mesh, _runtime().lowers_for_cpu())
        if not self._accepts(splash, lambda: self._load(splash), _INSTALL):
            return None
        return splash_attention(query, key, value, structure, splash, self._kernels[splash])

    def _obstacle(self, dropout: float) -> str | None:
        """What rules out either runtime's kernel."""
        if dropout:
            return "it has dropout"
        # Such a step is compiled as it runs, when it is too late to do without the kernel.
        if _is_retraced.get() and self.form != "splash":
            return "the step is not replayed"
        return None

    def _splash_obstacle(
        self, query: Tensor, value: Tensor, structure: Structure | None
    ) -> str | None:
        if structure is None:
            return UNKNOWN_MASK
        if any(part.ndim > 2 and part.shape[-3] > 1 for part in structure.tensors.values()):
            return "its mask differs between heads"
        if structure.is_causal and query.shape[2] != value.shape[2]:
            return "it is causal with unequal numbers of queries and keys"
        if not query.shape[3] == value.shape[3] <= _WIDEST:
            return f"its heads are wider than {_WIDEST}, or its values' differ from its keys'"
        if self._mesh is None and _runtime().is_sharded():
            return "only `Trainer` can split the kernel over a mesh"
        return None

    def _accepts(self, kernel: Hashable, find_fault: Callable[[], str | None], advice: str) -> bool:
        """Whether `kernel` may be traced. `find_fault` is its trial."""
        if self._refused & {kernel, _EVERY_KERNEL}:
            return False
        if fault := find_fault():
            self._refused.add(kernel)
            self._tell(fault, advice)
            return False
        self._has_traced_kernel = True
        return True

    def _load(self, splash: Splash) -> str | None:
        """Load the kernel, or give the reason why some host cannot."""
        from xlatrain.backends.xla.splash import load

        if splash in self._kernels:
            return None
        kernel = self._kernels[splash] = load(splash)
        reasons = self._among_hosts(kernel if isinstance(kernel, str) else None)
        return next(filter(None, reasons), None)

    def _tell(self, reason: str, advice: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            self._notice(f"{FALLS_BACK}, as {reason}. {_COST} {advice}")


# While this thread traces a step: the choice, and where the step keeps its alarms.
_in_step: ContextVar[tuple[Attention, Asserts] | None] = ContextVar("attention", default=None)
_UNLESS_CHOSEN = Attention(
    "auto", lambda text: load_backend().master_print(f"Note: {text}", sys.stdout)
)


@contextmanager
def attending(attention: Attention | None, asserts: Asserts) -> Iterator[None]:
    """With no `attention`, it is that of any step around this one."""
    outer = _in_step.get()
    token = _in_step.set((attention or (outer[0] if outer else _UNLESS_CHOSEN), asserts))
    try:
        yield
    finally:
        _in_step.reset(token)


@contextmanager
def retracing() -> Iterator[None]:
    """Around a step that runs without a graph."""
    token = _is_retraced.set(True)
    try:
        yield
    finally:
        _is_retraced.reset(token)


def may_meet_kernel(tensor: Tensor) -> bool:
    """Whether `tensor` belongs to a step whose attention the splash kernel may run."""
    step = _in_step.get()
    return step is not None and tensor.device.type == "xla" and step[0].may_use_splash


def scaled_dot_product_attention(plain: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """The correction of PyTorch's operation, which `nn.MultiheadAttention` also calls."""
    if (step := _in_step.get()) is None:
        return plain(*args, **kwargs)
    if (output := step[0].on_torch_xla(step[1], *args, **kwargs)) is not None:
        return output
    # XLA's autocast leaves it out, and rotary positions make q and k wider than v.
    if torch.is_autocast_enabled("xla"):
        args = (*(tensor.bfloat16() for tensor in args[:3]), *args[3:])
    return plain(*args, **kwargs)


def attention_on_torch_tpu(attend: torch_tpu.Attend, *args: Any, **kwargs: Any) -> Tensor:
    """The same correction under TorchTPU, whose own `attend` takes a kernel wherever it can."""
    if (step := _in_step.get()) is None:
        if args[3:] and args[3] is not None:
            mask = torch_tpu.expanded(args[3], args[0].shape[-2], args[1].shape[-2])
            args = (*args[:3], mask, *args[4:])
        return attend(*args, **kwargs)
    if (output := step[0].on_torch_tpu(attend, *args, **kwargs)) is not None:
        return output
    with sdpa_kernel(SDPBackend.MATH):
        return attend(*args, **kwargs)


def _torch_tpu_obstacle(mask: Tensor | None) -> str | None:
    if mask is not None and mask.requires_grad:
        return "it has a bias that is trained"
    if not load_backend("torch_tpu").compiles_whole_programs:  # type: ignore[attr-defined]
        return "torch.compile would rewrite the kernel's call after its trial"
    return None


def _scaled(query: Tensor, scale: float | None) -> Tensor:
    return query.float() * (query.shape[3] ** -0.5 if scale is None else scale)


def _is_ordinary(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
    dtype: torch.dtype,
) -> bool:
    """Anything else is left to PyTorch, which knows how to broadcast it or what to raise."""
    inputs = query, key, value
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    if dtype not in (torch.bfloat16, torch.float32) or any(
        t.ndim != 4 or not t.numel() or not (t.dtype == dtype or torch.is_autocast_enabled("xla"))
        for t in inputs
    ):
        return False
    (rows, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    if key.shape != (rows, key_heads, keys, width) or value.shape[:3] != key.shape[:3]:
        return False
    if heads % key_heads if enable_gqa else heads != key_heads:
        return False
    if mask is None:
        return True
    sizes = zip(reversed(mask.shape), (keys, queries, heads, rows), strict=False)
    fits = 2 <= mask.ndim <= 4 and all(size in (1, whole) for size, whole in sizes)
    return fits and not is_causal and mask.dtype in (torch.bool, torch.float32, dtype)


def _count(query: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> None:
    """Tell the count of FLOPs of a call that no kernel runs."""
    from xlatrain.backends.xla.flops import note_attention

    known = None if mask is None else noted(mask)
    is_causal |= isinstance(known, Structure) and known.is_causal
    note_attention(query.shape, value.shape, is_causal)


def _watch(asserts: Asserts, mask: Tensor, as_read: Tensor) -> None:
    """Have the device compare the mask with what the kernel was told of it."""
    differs = (mask != as_read).any().int()
    asserts[MISREAD_MASK] = torch.maximum(asserts.get(MISREAD_MASK, differs), differs)


def _runtime() -> Any:
    from xlatrain.backends.xla import runtime

    return runtime
