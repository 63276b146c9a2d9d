"""The models and the data of the doctor's trials, the same in every process."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 8
# Longer than one tile of a kernel, and no multiple of it.
_LENGTH, _HEADS, _WIDTH = 160, 2, 32
_PADDING = 3.0


def smooth_net() -> nn.Module:
    """No ReLU, dropout or BatchNorm, so that only rounding sets cores apart from plain PyTorch."""
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 128),
        nn.LayerNorm(128),
        nn.Tanh(),
        nn.Linear(128, CLASSES),
    )
    return _initialized(net)


class PaddedEncoder(nn.Module):
    """Hides padding in both usual ways: through PyTorch's layer, and with a mask of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            _WIDTH, _HEADS, _WIDTH, dropout=0.0, activation="gelu", batch_first=True
        )
        self.head = nn.Linear(_WIDTH, CLASSES)
        _initialized(self)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        is_padding = (tokens == _PADDING).all(-1)
        hidden = self.layer(tokens, src_key_padding_mask=is_padding)
        heads = hidden.unflatten(-1, (_HEADS, -1)).transpose(1, 2)
        heads = F.scaled_dot_product_attention(heads, heads, heads, ~is_padding[:, None, None])
        return self.head(heads.transpose(1, 2).flatten(2).mean(1))


def _initialized(net: nn.Module) -> nn.Module:
    generator = torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5, generator=generator)
    return net


def images(train: int, val: int, side: int = 8) -> tuple[TensorDataset, TensorDataset]:
    """Noise, labelled by which of its first pixels is the brightest."""
    pixels = torch.randn(train + val, 1, side, side, generator=torch.Generator().manual_seed(0))
    labels = pixels.flatten(1)[:, :CLASSES].argmax(1)
    return _split(pixels, labels, train)


def sequences(train: int, val: int) -> tuple[TensorDataset, TensorDataset]:
    """Noise of uneven lengths, padded on the right, and labelled by its first token."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randn(train + val, _LENGTH, _WIDTH, generator=generator)
    lengths = torch.randint(1, _LENGTH + 1, (train + val, 1), generator=generator)
    tokens[torch.arange(_LENGTH) >= lengths] = _PADDING
    return _split(tokens, tokens[:, 0, :CLASSES].argmax(1), train)


def _split(
    inputs: torch.Tensor, labels: torch.Tensor, train: int
) -> tuple[TensorDataset, TensorDataset]:
    return (
        TensorDataset(inputs[:train], labels[:train]),
        TensorDataset(inputs[train:], labels[train:]),
    )


class Tally(nn.Module):
    """One weight for each core, which only that core's example can move."""

    def __init__(self, cores: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(cores))


def one_hot_rows(cores: int) -> TensorDataset:
    return TensorDataset(torch.eye(cores))


def tally_objective(model: Tally, batch: tuple[torch.Tensor]) -> torch.Tensor:
    """A mean over the cores' examples, so its gradient is -1 / cores for every weight."""
    return -(model.weight * batch[0]).sum(1).mean()
