"""A user's model and data that go wrong on request.

A test asks by writing a fault's name to the file `fault`. `struck` appears once it has happened.
"""

import multiprocessing
import os
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

EXAMPLES = 128
# An epoch gives it to one core only.
BAD_EXAMPLE = 7


def is_asked(fault):
    with suppress(FileNotFoundError):
        if Path("fault").read_text() == fault:
            Path("struck").touch()
            return True
    return False


def wait_while_asked(fault):
    while is_asked(fault):
        time.sleep(0.05)


def is_core_one():
    import torch_xla.runtime as xr  # Here, to spare each loader process the import.

    return xr.global_ordinal() == 1


def net():
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(16, 512),
        nn.BatchNorm1d(512),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(512, 3),
    )


class Noisy(Dataset):
    def __init__(self, split):
        self.split, self.images = split, torch.randn(EXAMPLES, 1, 4, 4)

    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        image = self.images[index] + 0.1 * torch.randn(1, 4, 4)
        if index == BAD_EXAMPLE:
            wait_while_asked(f"stall in {self.split}")
            if is_asked("raise in data"):
                raise KeyError("this example is broken")
            if is_asked("abort"):
                os.abort()
            if is_asked("exit"):
                os._exit(0)
            if is_asked("fill the disk"):
                fill(Path("disk/filler"))
            if self.split == "train" and is_asked("nan"):
                image *= torch.nan
        return image, index % 3


class Stream(IterableDataset):
    def __iter__(self):
        for index in range(EXAMPLES):
            if index == EXAMPLES // 2:
                wait_while_asked("stall in a stream")
            yield torch.randn(1, 4, 4), index % 3


def stream():
    return Stream()


def data():
    wait_while_asked("stall at the start")
    if is_asked("use a pool"):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(time.sleep, (3600,))
            time.sleep(0.5)  # Leaving the block must then end a worker that is busy.
    if is_asked("be late for an all-reduce"):
        delay_core_one()
    if is_asked("stall in a save"):
        stall_saves()
    return Noisy("train"), Noisy("val")


def loss_that_fails_on_core_one(output, target):
    if is_core_one():
        raise ZeroDivisionError("only here")
    return nn.functional.cross_entropy(output, target)


def fill(path):
    with suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def stall_saves():
    """As a network drive that has gone away would."""
    from xlatrain.runs import tensor_files

    tensor_files.write_one_by_one = lambda *_: wait_while_asked("stall in a save")


def delay_core_one():
    """As a host that swaps would: after the cores have agreed on a step, and before it runs."""
    from xlatrain.training.step.programs import CompiledStep

    replay = CompiledStep.__call__

    def late(*arguments):
        if is_core_one():
            time.sleep(3600)
        return replay(*arguments)

    CompiledStep.__call__ = late
