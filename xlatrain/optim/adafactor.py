"""torch.optim.Adafactor's update, without its reads on the host."""

from collections.abc import Iterable
from typing import Any

import torch


class Adafactor(torch.optim.Optimizer):
    """Shazeer and Stern (2018), with the arguments and the state of torch's."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        options = {"beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        super().__init__(params, {"lr": lr, **options})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        squares = grad.square()
        moments = {"variance": squares}
        if weight.ndim > 1:
            moments = {"row_var": squares.mean(-1, True), "col_var": squares.mean(-2, True)}
        if not state:
            state["step"] = weight.new_zeros((), dtype=torch.float32)
            state.update({name: torch.zeros_like(moment) for name, moment in moments.items()})
        step = state["step"].add_(1)
        for name, moment in moments.items():
            state[name].add_((moment - state[name]) * step.pow(group["beta2_decay"]))

        tiny, least_scale = group["eps"]
        tiny = torch.finfo(weight.dtype).eps if tiny is None else tiny
        if weight.ndim > 1:
            # Broadcast, not multiplied as matrices, which a TPU would round to bf16.
            rows = state["row_var"] / state["row_var"].mean(-2, True).clamp(min=tiny)
            variance = rows * state["col_var"]
        else:
            variance = state["variance"]
        update = grad * variance.clamp(min=tiny * tiny).rsqrt()
        size = _rms(weight).clamp(min=least_scale) * step.rsqrt().clamp(max=group["lr"])
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update * (size / (_rms(update) / group["d"]).clamp(min=1)))


def _rms(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.square().mean().sqrt()
