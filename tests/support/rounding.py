"""What int8 and nf4 make of a weight, written plainly from the formats' definitions."""

import torch

# The levels of NormalFloat, as the QLoRA paper lists them.
NF4 = torch.tensor(
    [
        *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
    ]
)


def rounded(matrix, dtype):
    if dtype == "int8":
        step = matrix.abs().amax(1, keepdim=True) / 127
        return torch.where(step > 0, (matrix / step).round() * step, 0)
    blocks = []
    for block in matrix.split(64, 1):
        largest = block.abs().amax(1, keepdim=True)
        blocks.append(NF4[((block / largest)[..., None] - NF4).abs().argmin(2)] * largest)
    return torch.cat(blocks, 1)


def round_layers(model, dtype):
    """Round the linear layers of a Hugging Face model that has no adapter yet, but for its head."""
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, dtype)
        elif type(layer).__name__ == "Conv1D":
            layer.weight.data = rounded(layer.weight.data.T, dtype).T.contiguous()
    return model
