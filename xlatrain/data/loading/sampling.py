"""Which examples each core sees, and when."""

import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from xlatrain.seeding import Purpose, derive

_SHUFFLING = threading.Lock()


class TensorSampler(DistributedSampler[int]):
    """DistributedSampler's order, with `drop_last`, as a view of one tensor.

    Its own lists the whole order on every core, at 40 bytes an example. With `weights`, the order
    is drawn with replacement, as WeightedRandomSampler's is.
    """

    weights: torch.Tensor | None = None

    def indices(self) -> torch.Tensor:
        with _SHUFFLING:  # Cores on threads wait for the first, and share its order.
            order = _order(len(self.dataset), self.seed + self.epoch, self.weights)  # type: ignore[arg-type]
        return order[self.rank : self.total_size : self.num_replicas]

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices().tolist())


@lru_cache(maxsize=1)
def _order(count: int, seed: int, weights: torch.Tensor | None) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    if weights is None:
        return torch.randperm(count, generator=generator)
    edges = weights.cumsum(0)  # torch.multinomial takes at most 2**24 examples.
    draws = torch.rand(count, generator=generator, dtype=torch.float64)
    return torch.searchsorted(edges / edges[-1], draws, right=True)


def training_indices(
    examples: int,
    epoch: int,
    seed: int,
    ordinal: int,
    cores: int,
    accumulate: int,
    batch_size: int,
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """This core's share of an epoch, shaped (steps, accumulate, batch_size).

    The sampler splits one shuffled order round robin, so step `s` always gets the same slice of
    that order, however many cores share it.
    """
    sampler = TensorSampler(
        range(examples),  # type: ignore[arg-type]
        num_replicas=cores,
        rank=ordinal,
        # The sampler adds the epoch to its seed, so seeds 1 and 2 would share their orders.
        seed=derive(seed, Purpose.ORDER),
        drop_last=True,
    )
    sampler.set_epoch(epoch)
    sampler.weights = weights
    steps = examples // (cores * accumulate * batch_size)
    mine = sampler.indices()[: steps * accumulate * batch_size]
    return mine.contiguous().view(steps, accumulate, batch_size)


def grouped_by_bucket(
    steps: torch.Tensor, buckets: np.ndarray, epoch: int, seed: int
) -> torch.Tensor:
    """The same indices, in shuffled steps that each hold one bucket's examples, where they can.

    `steps` has a row for each global batch, and `buckets` a number for each example. Within a
    bucket the examples stay shuffled, as their lengths there cost the same.
    """
    order = steps.flatten().numpy()
    grouped = torch.from_numpy(order[buckets[order].argsort(kind="stable")]).view_as(steps)
    generator = torch.Generator().manual_seed(derive(seed, Purpose.ORDER, epoch))
    return grouped[torch.randperm(len(steps), generator=generator)]


def evaluation_indices(
    examples: int, most: int | None, ordinal: int, cores: int, batch_size: int
) -> list[torch.Tensor]:
    """This core's batches: the cores take whole batches in turn, and only the last is short.

    A limit takes examples from all over the data set, which is often sorted by class.
    """
    count = examples if most is None else min(most, examples)
    chosen = torch.arange(count) * examples // max(count, 1)
    return list(chosen.split(batch_size)[ordinal::cores]) if count else []
