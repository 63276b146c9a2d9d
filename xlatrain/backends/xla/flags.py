"""What of torch_xla is set aside while a step is traced."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla
from torch_xla.experimental import gru

_mark_step = torch_xla._XLAC._xla_step_marker


def tracing_flags(is_tracing: Callable[[], bool]) -> Iterator[tuple[Any, str, Any]]:
    """Attributes to set: the owner, the name and the value of each."""

    def mark_step(*args: Any, **kwargs: Any) -> None:
        if not is_tracing():
            _mark_step(*args, **kwargs)

    # A left-over `torch_xla.sync()` or `xm.mark_step()` would run what has been traced so far,
    # and leave its values in the graph as constants.
    yield torch_xla._XLAC, "_xla_step_marker", mark_step
    # Importing torch_xla puts this in the place of `nn.GRU`. Its loop cannot be replayed.
    yield gru.GRU, "forward", torch.nn.modules.rnn.GRU.forward
