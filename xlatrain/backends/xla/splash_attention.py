"""Attention by the splash kernel, which never holds more than a block of scores."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlatrain.backends.attention.lean import lean_attention
from xlatrain.backends.attention.masks import Structure
from xlatrain.backends.products import kept_as_product
from xlatrain.backends.xla.splash import Loaded
from xlatrain.sharding.mesh import DATA, Mesh
from xlatrain.tpu.splash import Splash, padded_length

# No query has this id.
_NO_KEY = -1


def describe(
    query: Tensor, key: Tensor, structure: Structure, mesh: Mesh | None, is_interpreted: bool
) -> Splash:
    """The kernel for these inputs. Any axis of the mesh other than `data` splits the heads."""
    (rows, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    cores, row_parts = (mesh.cores, mesh.size(DATA)) if mesh else (1, 1)
    # Where they do not divide, the cores that are left over split the rows further.
    head_parts = math.gcd(heads, cores // row_parts)
    row_parts = cores // head_parts
    return Splash(
        rows=-(-rows // row_parts),
        heads=heads // head_parts,
        key_heads=math.lcm(key_heads, head_parts) // head_parts,
        queries=padded_length(queries),
        keys=padded_length(keys),
        width=width,
        dtype=str(query.dtype).removeprefix("torch."),
        is_causal=structure.is_causal,
        window=structure.window if (structure.window or keys) < keys else None,
        parts=(row_parts, head_parts),
        is_interpreted=is_interpreted,
    )


def splash_attention(
    query: Tensor, key: Tensor, value: Tensor, structure: Structure, splash: Splash, kernel: Loaded
) -> Tensor:
    """`query` is scaled already, and `kernel` is `splash` as the runtime has loaded it."""
    (rows, _, queries, _), keys = query.shape, key.shape[2]
    more_rows = splash.rows * splash.parts[0] - rows

    def padded(tensor: Tensor, heads: int, length: int) -> Tensor:
        amounts = 0, 0, 0, length - tensor.shape[2], 0, 0, 0, more_rows
        tensor = _repeat_heads(tensor, heads * splash.parts[1])
        return F.pad(tensor, amounts) if any(amounts) else tensor

    query_ids, key_ids = _segment_ids(structure, rows, queries, keys, query.device)
    query_ids = F.pad(query_ids, (0, splash.queries - queries, 0, more_rows))
    key_ids = F.pad(key_ids, (0, splash.keys - keys, 0, more_rows), value=_NO_KEY)

    def plainly(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ids = query_ids[:, None, :, None], key_ids[:, None, None, :]
        mask = Structure(splash.is_causal, splash.window, *ids)
        return lean_attention(q, k, v, mask.dense(splash.queries, splash.keys, q.device))

    output = _Splash.apply(
        kernel,
        plainly,
        padded(query, splash.heads, splash.queries),
        padded(key, splash.key_heads, splash.keys),
        padded(value, splash.key_heads, splash.keys),
        query_ids,
        key_ids,
    )[:rows, :, :queries]
    if not structure.may_hide_all_keys:
        return output
    # For a query with no key, the kernel gives a mean of some values, and PyTorch gives zeros.
    has_keys = structure.dense(queries, keys, query.device).any(-1, keepdim=True)
    return output.masked_fill(~has_keys, 0)


def _segment_ids(
    structure: Structure, rows: int, queries: int, keys: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    zero = torch.zeros((), dtype=torch.int32, device=device)
    query_ids = zero if structure.query_ids is None else structure.query_ids.int()
    key_ids = zero if structure.key_ids is None else structure.key_ids.int()
    if structure.keys is not None:
        key_ids = torch.where(structure.keys, key_ids, _NO_KEY)
    query_ids, key_ids = query_ids.expand(rows, 1, queries, 1), key_ids.expand(rows, 1, 1, keys)
    return query_ids.reshape(rows, queries), key_ids.reshape(rows, keys)


class _Splash(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, kernel: Any, plainly: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        output, *kept = kept_as_product(lambda: kernel.forward(*inputs))
        context.kernel, context.plainly = kernel, plainly
        context.save_for_backward(*inputs, *kept)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        if torch.is_grad_enabled():  # The kernel's gradients cannot be differentiated in turn.
            inputs = [t.view_as(t) if t.requires_grad else t.detach() for t in saved[:3]]
            output = context.plainly(*(tensor.requires_grad_() for tensor in inputs))
            found = torch.autograd.grad(output, inputs, gradients[0], create_graph=True)
        else:
            found = context.kernel.backward(gradients[0], *saved)
        return None, None, *found, None, None


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat each of a key's or value's heads, to make `heads`."""
    times = heads // tensor.shape[1]
    return tensor if times == 1 else tensor[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)
