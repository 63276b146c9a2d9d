"""What a rewrite is, and what it is given. `context.py` has the table of them."""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from xlatrain.backends.protocols import Compiler
from xlatrain.compiled.asserts import Asserts

if TYPE_CHECKING:
    from xlatrain.compiled.transforms.attention.choosing import Attention


@dataclass
class Step:
    """One run of a step's Python inside `step_context`, whose arguments these are."""

    backend: Compiler | None
    attention: "Attention | None"
    batch_shards: int
    # Opens another context with the same arguments, for code that the backward pass runs again.
    reenter: Callable[[], AbstractContextManager["Step"]]
    # The flags of the device-side asserts so far. The caller returns them from the step.
    asserts: Asserts = field(default_factory=dict)
    has_ended: bool = False


current_step: ContextVar[Step] = ContextVar("current_step")
# Set while `xlatrain check` compares a step with plain PyTorch, call by call and in fp32.
is_compared: ContextVar[bool] = ContextVar("is_compared", default=False)


@dataclass(slots=True)
class Call:
    """A call of a torch function on its way down the table. A rewrite may change any part."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    step: Step
    remaining: Iterator["Handler"]

    def proceed(self) -> Any:
        """Run the later rewrites and then the function, and give the result. Call it only once."""
        handler = next(self.remaining, None)
        return handler(self) if handler else self.function(*self.args, **self.kwargs)


Handler = Callable[[Call], Any]


@dataclass(frozen=True)
class Rewrite:
    """One named change to how a step's Python runs."""

    name: str
    # Gives a call's result, by `call.proceed()` or by itself. No rewrite sees the torch calls that
    # it makes itself. A class is instantiated for each step, so it can keep state.
    on_call: Handler | type[Handler] | None = None
    # The torch functions that `on_call` is given. None stands for all.
    functions: Container[Any] | None = None
    # A context that is held for the whole step.
    around: Callable[[Step], AbstractContextManager[Any]] | None = None
