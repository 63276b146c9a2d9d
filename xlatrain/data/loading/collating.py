"""A user's `collate_fn` for each split, and a warning if validation is augmented."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset, Subset

from xlatrain.data.io.files import Report
from xlatrain.data.splits import Arrays, Bucketed, Collate, Splits
from xlatrain.seeding import GENERATORS, generator_states, keeping_generators


def with_collate(splits: Splits, collate: Collate) -> Splits:
    """Has `collate` make the batches. `Arrays` are wrapped, so that it sees single examples."""

    def by_example(split: Any, function: object) -> Any:
        return Subset(split, range(len(split))) if function and isinstance(split, Arrays) else split

    train, val = by_example(splits.train, collate.train), by_example(splits.val, collate.val)
    return replace(splits, train=train, val=val, collate=collate)


def warn_of_random_draws(data: Any, collate: Collate | None, use: str, notice: Report) -> None:
    """Says so if reading or collating a few examples draws from a global generator.

    `use` is "validation" or "prediction". A stream could be used up, so `StreamBatches` checks it.
    """
    if data is None or isinstance(data, Arrays | Bucketed | IterableDataset) or not len(data):
        return
    examples: list[Any] = []
    if _draws(lambda: examples.extend(data[i] for i in range(min(len(data), 2)))):
        notice(
            f"The data draws random numbers for {use} examples too. If it is augmented, give "
            f"{use} a data set that is not, or give data.transform a `training` parameter and "
            "augment only when that is true."
        )
    if collate and collate.val and _draws(lambda: collate(examples)):
        notice(random_collate_note(use))


def random_collate_note(use: str) -> str:
    return (
        f"The collate_fn draws random numbers in {use} too, so its batches may be mixed or "
        "masked. Give it a `training` parameter, and augment only when that is true. Or pass "
        "a DataLoader for each split, each with its own collate_fn."
    )


def _draws(work: Callable[[], object]) -> bool:
    with GENERATORS, keeping_generators():
        before = generator_states()
        with suppress(Exception):  # It may need a whole batch. Loading raises real errors.
            work()
        return generator_states() != before
