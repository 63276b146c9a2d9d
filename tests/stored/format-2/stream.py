"""The model and the data of the stored run: a sharded stream with a state, and arrays."""

import torch

X = torch.linspace(-1, 1, 402).view(-1, 2)
Y = X.prod(1, keepdim=True)


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.place = rows, 0

    def set_epoch(self, epoch):
        self.rows = self.rows[:: -1 if epoch % 2 else 1]

    def __iter__(self):
        for row in self.rows[self.place :]:
            self.place += 1
            yield X[row], Y[row]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def data(shard, shards):
    files = [range(150), range(150, 201)]
    return Rows([row for file in files[shard::shards] for row in file]), (X[:2], Y[:2])


def model():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
