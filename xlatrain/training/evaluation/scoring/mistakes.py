"""The validation pictures that a classifier gets most wrong, for the report."""

import base64
import io
from typing import Any, NamedTuple

import torch

from xlatrain.data.sources.vision.images import picture
from xlatrain.data.sources.vision.transformed import Transformed
from xlatrain.training.evaluation.scoring.rows import Rows

_MOST_SHOWN, _SIDE = 12, 96


class Mistake(NamedTuple):
    """A picture that was taken for another class. The worst sorts first."""

    # The log of the probability that its true class got.
    score: float
    row: int
    true: int
    predicted: int


def candidates(rows: Rows, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """On the device: the fields of a `Mistake`, for every example of a batch."""
    is_true = rows.targets[:, None] == torch.arange(rows.scores.shape[1], device=indices.device)
    score = torch.where(is_true, rows.scores.log_softmax(1), 0).sum(1)
    return score, indices, rows.targets, rows.scores.argmax(1)


def mistakes_in(found: tuple[torch.Tensor, ...]) -> list[Mistake]:
    examples = map(Mistake, *(column.tolist() for column in found))
    return [each for each in examples if each.true != each.predicted and each.score < 0]


def worst(mistakes: list[Mistake]) -> list[Mistake]:
    return sorted(mistakes)[:_MOST_SHOWN]


def described(mistake: Mistake, data: Any, ids: Any) -> dict[str, Any]:
    """As summary.json has it, with a small JPEG in base64."""
    image = picture((data.source if isinstance(data, Transformed) else data)[mistake.row][0])
    image.thumbnail((_SIDE, _SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=85)
    return {
        "id": str(mistake.row if ids is None else ids[mistake.row]),
        "true": mistake.true,
        "predicted": mistake.predicted,
        "jpeg": base64.b64encode(jpeg.getvalue()).decode(),
    }
