"""The built-in nets. Their annotations check a recipe's `model.args`."""

from typing import Annotated

from pydantic import Field, PositiveInt, validate_call
from torch import nn

Dropout = Annotated[float, Field(ge=0, lt=1)]


@validate_call
def mlp(
    *,
    num_classes: PositiveInt,
    in_features: PositiveInt,
    hidden: tuple[PositiveInt, ...] = (256, 128),
    dropout: Dropout = 0.0,
) -> nn.Module:
    """Linear layers with ReLU between them, over the flattened input."""
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        # Dropout(0) costs nothing, and keeps the weights' names the same for every rate.
        layers += [nn.Linear(in_features, width), nn.ReLU(), nn.Dropout(dropout)]
        in_features = width
    return nn.Sequential(*layers, nn.Linear(in_features, num_classes))


@validate_call
def cnn(
    *,
    num_classes: PositiveInt,
    input_shape: tuple[PositiveInt, PositiveInt, PositiveInt],
    widths: tuple[PositiveInt, ...] = (32, 64),
    dropout: Dropout = 0.1,
) -> nn.Module:
    """One block of convolution, BatchNorm, ReLU and pooling for each width, then a linear head."""
    channels, rows, columns = input_shape
    layers: list[nn.Module] = []
    for width in widths:
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        block = nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU())
        if min(rows, columns) > 1:
            block.append(nn.MaxPool2d(2))
            rows, columns = rows // 2, columns // 2
        layers.append(block)
        channels = width
    head = nn.Linear(channels * rows * columns, num_classes)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), head)
