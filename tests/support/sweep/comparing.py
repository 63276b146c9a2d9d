"""A sample's values, gradients and second-order gradients, and whether two sets of them agree."""

from functools import cached_property

import torch

ORDERS = ("value", "gradient", "second order")


def derivatives(sample, device, tensors, directions):
    """Yields a list of tensors for each order. `directions` are what the gradients are taken along.

    The second order is also taken by the first's directions, which shows a backward pass that
    autograd cannot see through.
    """
    inputs = [
        t.detach().requires_grad_(w) for t, w in zip(tensors, directions["wanted"], strict=True)
    ]
    outputs = sample.function(device, *(tensor.clone() for tensor in inputs))
    yield outputs
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not inputs or sample.is_random or not directions["outputs"]:
        return
    outputs = [outputs[i] for i in directions["outputs"]]
    along = [d.detach().requires_grad_() for d in directions["outputs"].values()]
    yield _gradients(outputs, along, inputs, create_graph=False)
    if sample.order > 1:
        first = _gradients(outputs, along, inputs, create_graph=True)
        yield _gradients(first, directions["inputs"], inputs + along, create_graph=False)


def _gradients(outputs, along, inputs, create_graph):
    live = [(o, d.to(o.dtype)) for o, d in zip(outputs, along, strict=True) if o.requires_grad]
    found = [None] * len(inputs)
    if live:
        ends, starts = zip(*live, strict=True)
        found = torch.autograd.grad(ends, inputs, starts, True, create_graph, allow_unused=True)
    pairs = zip(inputs, found, strict=True)
    return [torch.zeros_like(t) if g is None else g.to_dense() for t, g in pairs]


class Reference:
    """What plain PyTorch gives, for as many orders as it can."""

    def __init__(self, sample):
        self.sample = sample
        can = [sample.order > 0 and _is_inexact(tensor) for tensor in sample.tensors]
        # Some arguments, such as a loss's weights, take no gradient.
        for wanted in (can, [w and i == 0 for i, w in enumerate(can)], [False] * len(can)):
            self.directions = {"wanted": wanted, "outputs": {}, "inputs": []}
            if values := self._run(sample.tensors):
                break
        self.results = values
        if values and any(wanted):
            draw = torch.Generator().manual_seed(0)
            self.directions["outputs"] = {
                i: _direction(t, draw) for i, t in enumerate(values[0]) if t.requires_grad
            }
            chosen = [t for t, w in zip(sample.tensors, wanted, strict=True) if w]
            self.directions["inputs"] = [_direction(tensor, draw) for tensor in chosen]
            self.results = self._run(sample.tensors)

    def _run(self, tensors):
        results = []
        try:
            for result in derivatives(self.sample, "cpu", tensors, self.directions):
                results.append(result)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            pass  # PyTorch has no answer to compare with.
        return results

    @cached_property
    def _exact(self):
        wide = {torch.float32: torch.float64, torch.bfloat16: torch.float64}
        wide[torch.complex64] = torch.complex128
        return self._run([t.to(wide.get(t.dtype, t.dtype)) for t in self.sample.tensors])

    def difference(self, order, found):
        """In words, or None."""
        expected = self.results[order]
        if len(found) != len(expected):
            return f"{len(found)} results, not {len(expected)}"
        for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            if ours.shape != theirs.shape:
                return f"result {i} has shape {list(ours.shape)}, not {list(theirs.shape)}"
            is_free = self.sample.in_bf16 or theirs.dtype == torch.complex128
            if ours.dtype != theirs.dtype and not is_free:
                return f"result {i} is {ours.dtype}, not {theirs.dtype}"
            if self.sample.is_random:
                continue
            wrong = self._wrong(order, ours, theirs.detach())
            if wrong.any() and _is_inexact(theirs) and order < len(self._exact):
                # Where rounding matters, it may err a few times as far as PyTorch itself does.
                exact = self._exact[order][i].detach()
                if exact.shape == theirs.shape:
                    slack = 4 * (theirs.detach() - exact).abs().nan_to_num(0, 0, 0)
                    wrong &= self._wrong(
                        order, ours, exact, slack.max() if self.sample.in_bf16 else slack
                    )
            if wrong.any():
                at = int(wrong.flatten().int().argmax())
                pair = ours.flatten()[at].item(), theirs.flatten()[at].item()
                return (
                    f"result {i} has {pair[0]}, not {pair[1]}, at {at} ({int(wrong.sum())} in all)"
                )
        return None

    def _wrong(self, order, ours, theirs, slack=0):
        if not _is_inexact(theirs) or not theirs.numel():
            return ours != theirs
        wide = torch.complex128 if theirs.is_complex() else torch.float64
        ours, theirs = ours.to(wide), theirs.to(wide)
        size = theirs.abs().nan_to_num(0, 0, 0)
        if self.sample.in_bf16:
            allowed = 4e-2 * size.max() + 1e-3
        else:
            # An edge sample's values stand each for itself, however large its neighbours.
            usual = size.median() if "edge" in self.sample.label else size.max()
            allowed = (2e-4 * size + 1e-5 * usual + 1e-5) * (10 if order > 1 else 1)
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        close = ((ours - theirs).abs() <= allowed + slack) | same
        # At a pole PyTorch's gradient is infinite, NaN or huge, and no run can have relied on it.
        is_free = order > 0 or theirs.is_complex()
        return ~close & (theirs.abs() < 1e9) if is_free else ~close


def _is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def _direction(like, generator):
    dtype = like.dtype if like.is_complex() else torch.float32
    return torch.randn(like.shape, dtype=dtype, generator=generator).to(like.dtype)
