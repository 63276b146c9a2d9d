"""A convolution over an image that is smaller than its kernel, as one matrix product.

XLA:CPU swaps the two, and has only a slow loop for the result. That is two thirds of a ResNet's
time at 32 pixels. A TPU gets the convolution as it was written.
"""

import torch
import torch.nn.functional as F

Pair = int | tuple[int, ...] | list[int]


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> torch.Tensor:
    is_plain = input.ndim == weight.ndim == 4 and groups == 1 and _pair(dilation) == (1, 1)
    is_small = is_plain and input.shape[2] < weight.shape[2] and input.shape[3] < weight.shape[3]
    if not is_small or isinstance(padding, str) or input.shape[1] != weight.shape[1]:
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    (down, across), (above, beside) = _pair(stride), _pair(padding)
    padded = F.pad(input, (beside, beside, above, above))
    height, width = weight.shape[2:]
    tops = range(0, padded.shape[2] - height + 1, down)
    lefts = range(0, padded.shape[3] - width + 1, across)
    if not (tops and lefts):  # PyTorch words the error.
        return F.conv2d(input, weight, bias, stride, padding)
    patches = [padded[:, :, y : y + height, x : x + width].flatten(1) for y in tops for x in lefts]
    output = F.linear(torch.stack(patches, 1), weight.flatten(1), bias)
    return output.transpose(1, 2).reshape(len(input), -1, len(tops), len(lefts))


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
