"""The two formats of a quantized matrix. Each holds integer codes, and scales in fp32.

`int8` is symmetric, with one scale for each row. `nf4` is QLoRA's NormalFloat, with one scale for
each block of 64 values in a row.
"""

from itertools import pairwise
from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

_BLOCK = 64
_ELEMENTS_AT_ONCE = 2**20


def _normal_float_levels() -> list[float]:
    """Evenly spaced quantiles of a normal distribution: 7 below zero and 8 above, from -1 to 1."""
    quantile, reach = NormalDist().inv_cdf, 0.5 - (1 / 30 + 1 / 32) / 2
    shares = [*(i / 7 for i in range(-7, 0)), *(i / 8 for i in range(9))]
    return [quantile(0.5 + reach * share) / quantile(0.5 + reach) for share in shares]


_LEVELS = _normal_float_levels()


def quantize(matrix: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """The codes and the scales in `dtype`, "int8" or "nf4". It converts a few rows at a time."""
    rows, columns = matrix.shape
    if dtype == "int8":
        encode, code_type, width, blocks = _to_int8, torch.int8, columns, 1
    else:
        blocks = -(-columns // _BLOCK)
        encode, code_type, width = _to_nf4, torch.uint8, blocks * _BLOCK // 2
    codes = matrix.new_empty((rows, width), dtype=code_type)
    scales = matrix.new_empty((rows, blocks), dtype=torch.float32)
    count = max(_ELEMENTS_AT_ONCE // columns, 1)
    for start in () if matrix.is_meta else range(0, rows, count):
        part = slice(start, start + count)
        codes[part], scales[part] = encode(matrix[part].float().contiguous())
    return codes, scales


@wrap_torch_function(lambda codes, scales, _: (codes, scales))
def dequantize(codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    """The matrix in fp32. The type of `codes` tells the format."""
    if codes.dtype == torch.int8:
        return codes.float() * scales
    pairs = codes.int().view(*scales.shape, 1, _BLOCK // 2)
    shifts = torch.arange(0, 8, 4, dtype=torch.int32, device=codes.device)
    values = _levels_of(pairs >> shifts[:, None]) * scales[..., None, None]
    return values.flatten(1)[:, :columns]


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True) / 127
    return (rows / scales).nan_to_num().round().clamp(-127, 127), scales


def _to_nf4(rows: Tensor) -> tuple[Tensor, Tensor]:
    """A block's first half goes into the low four bits of its bytes, and the rest into the high."""
    blocks = F.pad(rows, (0, -rows.shape[1] % _BLOCK)).view(len(rows), -1, _BLOCK)
    scales = blocks.abs().amax(2)
    midpoints = torch.tensor([(below + above) / 2 for below, above in pairwise(_LEVELS)])
    low, high = torch.bucketize(blocks / scales[..., None], midpoints, out_int32=True).chunk(2, 2)
    return (low | high << 4).flatten(1), scales


def _levels_of(codes: Tensor) -> Tensor:
    """The level that the low four bits of each code stand for."""
    if codes.is_cpu:
        return torch.tensor(_LEVELS)[codes & 15]
    # A TPU gathers one value at a time, but XLA fuses these choices into one pass.
    choices = [torch.full((), level, dtype=torch.float32, device=codes.device) for level in _LEVELS]
    for bit in (1, 2, 4, 8):
        is_set = (codes & bit) != 0
        pairs = zip(choices[::2], choices[1::2], strict=True)
        choices = [torch.where(is_set, odd, even) for even, odd in pairs]
    return choices[0]
