"""Cores that are processes start from one model and the same data, or the run is refused."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset
from devices import on_device
from harness import summary, weights, xlatrain
from reference import blobs, small_net, train
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from xlatrain import InputError, Trainer
from xlatrain.data.splits import Splits
from xlatrain.training.consistency import require_same_data
from xlatrain.worker.all_gather import HostAllGather, free_address
from xlatrain.worker.job import Hardware

X, Y = blobs(96)
RECIPE = f"""
model: {__name__}:net_with_unseeded_weights
data: {__name__}:seeded_split
optimizer: {{name: sgd, lr: 0.1}}
max_steps: 6
global_batch_size: 16
capture: true
output_dir: run
import_paths: {Path(__file__).parents[2]}
"""


class Projection(torch.nn.Module):
    """Its matrix is neither a parameter nor a buffer."""

    def __init__(self, seed):
        super().__init__()
        self.matrix = torch.randn(16, 16, generator=torch.Generator().manual_seed(seed)) / 4

    def forward(self, x):
        return x @ self.matrix.to(x.device)


def projecting_net(seed):
    return small_net(Projection(seed), seed=seed)


def net_with_unseeded_weights():
    import torch_xla.runtime as xr

    seed = int(np.random.default_rng().integers(2**31))
    Path(f"seed-{xr.global_ordinal()}").write_text(str(seed))
    return projecting_net(seed)


def seeded_split():
    return (X[:64], Y[:64]), (X[64:], Y[64:])


def unseeded_split():
    order = np.random.default_rng().permutation(96)
    return TensorDataset(X[order[:64]], Y[order[:64]]), TensorDataset(X[order[64:]], Y[order[64:]])


def test_chips_that_draw_their_own_weights_train_the_masters_as_plain_pytorch(fake_tpu):
    Path("recipe.yaml").write_text(RECIPE)
    assert "on 4 TPU cores" in xlatrain("recipe.yaml", env=fake_tpu.host(chips=4))
    seeds = [int(Path(f"seed-{ordinal}").read_text()) for ordinal in range(4)]
    assert len(set(seeds)) == 4
    expected, _ = train(
        projecting_net(seeds[0]), seeded_split()[0], 6, 16, lambda p: torch.optim.SGD(p, 0.1)
    )
    torch.testing.assert_close(weights("run"), dict(expected.state_dict()), atol=1e-5, rtol=0)
    assert summary("run")["metrics"]["val_examples"] == 32


def test_chips_that_split_the_data_differently_are_refused(fake_tpu):
    Path("recipe.yaml").write_text(RECIPE.replace("seeded_split", "unseeded_split"))
    said = xlatrain("recipe.yaml", status=2, env=fake_tpu.host())
    assert "different training data" in said
    assert "default_rng(0)" in said


class Examples(Dataset):
    """Augments with a generator of its own, as albumentations does."""

    def __init__(self, order=range(96), flips=0.0):
        self.order, self.flips, self.generator = order, flips, np.random.default_rng()

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        row = self.order[index]
        return -X[row] if self.generator.random() < self.flips else X[row], int(Y[row])


class Stream(IterableDataset):
    def __init__(self, rows, noise=0.0):
        self.rows, self.noise = rows, noise

    def __iter__(self):
        generator = np.random.default_rng()
        for row in self.rows(generator):
            yield {
                "x": X[row].numpy() + np.random.rand() + self.noise * generator.random(6),
                "y": Y[row],
            }


def shuffled():
    return np.random.default_rng().permutation(96).tolist()


def two_swapped():
    order, (first, second) = list(range(96)), np.random.default_rng().choice(range(1, 96), 2)
    order[first], order[second] = order[second], order[first]
    return order


# What each process loads, and what it must be told.
CASES = {
    "alike": (Examples, ""),
    "augmented often": (lambda: Examples(flips=0.5), ""),
    "augmented rarely": (lambda: Examples(flips=0.02), ""),
    "shuffled": (lambda: Examples(shuffled()), "different training data"),
    "shuffled and augmented": (lambda: Examples(shuffled(), 0.5), "different training data"),
    "nearly one subset": (lambda: Subset(Examples(), two_swapped()), "different training data"),
    "stream": (lambda: Stream(lambda _: range(96)), ""),
    "stream, seeded": (lambda: Stream(lambda _: random.sample(range(96), 96)), ""),
    "stream, augmented": (lambda: Stream(lambda _: range(96), noise=1), ""),
    "stream, shuffled": (lambda: Stream(lambda g: g.permutation(96)), "in different orders"),
    "stream, both": (lambda: Stream(lambda g: g.permutation(96), 1), "not if it shuffles"),
    "stream, drawn": (lambda: Stream(lambda g: g.integers(96, size=999)), "harmless if it draws"),
}
PROCESSES = 4


def messages_of_one_process(address, ordinal):
    worker = SimpleNamespace(
        all_gather=HostAllGather(address, b"key", ordinal, PROCESSES),
        hardware=Hardware("tpu", PROCESSES),
        ordinal=ordinal,
        replicas=PROCESSES,
        leads_host=ordinal == 0,
    )
    messages = {case: [] for case in CASES}
    for case, (load, _) in CASES.items():
        worker.notice = messages[case].append
        try:
            require_same_data(worker, Splits(load()), seed=0)
        except InputError as error:
            messages[case].append(str(error))
    return messages


def test_other_data_is_told_from_augmentation():
    run = partial(on_device, messages_of_one_process, free_address())
    with ThreadPoolExecutor(PROCESSES) as pool:
        messages, *others = pool.map(run, range(PROCESSES))
    assert others == [messages] * (PROCESSES - 1)
    for case, (_, expected) in CASES.items():
        assert [expected in text for text in messages[case]] == [True] * bool(expected), case


TALLY = """
import torch, webdataset

def model():
    return torch.nn.Embedding.from_pretrained(torch.zeros(96, 1), freeze=False)

def data():
    stream = webdataset.WebDataset("shard-{0..2}.tar", shardshuffle=3).shuffle(50)
    return stream.decode().to_tuple("cls")

def objective(model, batch):
    return -model(batch[0]).mean()
"""


def test_chips_see_each_example_of_a_shuffled_webdataset_once(fake_tpu):
    for number, rows in enumerate([range(60), range(60, 65), range(65, 96)]):
        with webdataset.TarWriter(f"shard-{number}.tar") as shard:
            for row in rows:
                shard.write({"__key__": f"{row:03}", "cls": row})
    Path("tally.py").write_text(TALLY)
    Path("r.yaml").write_text(
        "{model: 'tally:model', data: 'tally:data', objective: 'tally:objective', batch_size: 4,"
        " optimizer: {name: sgd, lr: 8}, num_workers: 0, output_dir: run}"
    )
    for steps in (7, 24):
        xlatrain("r.yaml", f"max_steps={steps}", env=fake_tpu.host(chips=2))
    assert weights("run")["weight"].flatten().tolist() == [2.0] * 96


def test_a_stream_that_shards_itself_by_ordinal_is_refused():
    class ByOrdinal(IterableDataset):
        def __iter__(self):
            import torch_xla.runtime as xr

            return zip(X[xr.global_ordinal() :: 2], Y[xr.global_ordinal() :: 2], strict=True)

    with pytest.raises(InputError, match="most examples would be skipped"):
        Trainer(model=small_net(), data=ByOrdinal(), cores=2, batch_size=4, max_steps=2).fit()
