"""The independent answer: plain PyTorch on the CPU, one global batch at a time."""

import copy
import itertools

import torch
import torch.nn.functional as F

from xlatrain.seeding import Purpose, derive


def global_batches(examples, batch_size, seed=42):
    """Each step's indices, for ever: a new shuffle each epoch, less its short last batch."""
    for epoch in itertools.count():
        generator = torch.Generator().manual_seed(derive(seed, Purpose.ORDER) + epoch)
        order = torch.randperm(examples, generator=generator)
        yield from order[: examples // batch_size * batch_size].split(batch_size)


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train(
    model, columns, steps, batch_size, optimizer, schedule=None, clip=None, objective=cross_entropy
):
    """Gives the trained copy of `model`, and each step's loss."""
    model = copy.deepcopy(model).train()
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad])
    scheduler = schedule and schedule(optimizer)
    losses = []
    for step, rows in zip(range(steps), global_batches(len(columns[0]), batch_size), strict=False):
        optimizer.zero_grad()
        loss = objective(model, tuple(column[rows] for column in columns))
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler and step < steps - 1:
            scheduler.step()
        losses.append(loss.item())
    return model, losses


def assert_same_weights(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=0)


def blobs(examples, features=6, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(examples, features, generator=generator)
    return x, (x[:, :classes] + 0.3 * torch.randn(examples, classes, generator=generator)).argmax(1)


def small_net(*middle, seed=0):
    torch.manual_seed(seed)
    nn = torch.nn
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 3))
