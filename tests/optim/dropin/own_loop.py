"""An awkward module, and a hand-written loop for it."""

import copy

import torch
from torch import nn

import layerwise
from layerwise.optim.dropin.grad_tensor import FactoredGrad


class Model(nn.Module):
    """It shares one weight, uses another outside its Linear, and has a layer that it may skip."""

    def __init__(self):
        super().__init__()
        self.table, self.decoder = nn.Embedding(20, 24), nn.Linear(24, 20)
        self.decoder.weight = self.table.weight
        self.block = nn.TransformerEncoderLayer(24, 2, 64, dropout=0.0, batch_first=True)
        self.twice, self.twin, self.rare = (nn.Linear(24, 24) for _ in range(3))
        self.twin.weight = self.twice.weight
        self.filters = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        x = self.twin(self.twice(self.block(self.table(ids))).relu_())
        x = x @ self.twice.weight + (self.rare(x) if len(ids) > 2 else 0)
        x = x + self.filters(x.view(-1, 2, 3, 4))[..., 1:, 1:].reshape(x.shape)
        return self.decoder(x) * self.gain / 10


def loss_of(model, number, rows=2):
    ids = torch.randint(20, (rows, 3), generator=torch.Generator().manual_seed(number))
    ids = ids.to(model.gain.device)
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten().roll(1))


def loop(model, optimizer, steps=range(6), scheduler=None, clip=None):
    """With one to three backward passes a step, so that factors do and do not become dense."""
    for step in steps:
        optimizer.zero_grad()
        for rows in [2, 1, 9][: step % 3 + 1]:
            loss_of(model, step + rows, rows).backward()
        if clip:
            clip()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same(first, second, tolerance=1e-9):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def twins():
    torch.manual_seed(0)
    model = Model().double()
    return model, copy.deepcopy(model)


def is_factored(param):
    return isinstance(param.grad, FactoredGrad) and param.grad.gradient.is_factored


def assert_as_torchs(use, pair=None, tolerance=1e-9, **options):
    """Call ``use(model, optimizer)`` with our sgd and with torch's, and compare all outcomes."""
    ours, theirs = pair or twins()
    found = use(ours, layerwise.Optimizer(ours.parameters(), "sgd", lr=0.1, **options))
    wanted = use(theirs, torch.optim.SGD(theirs.parameters(), 0.1))
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
    assert_same(ours, theirs, tolerance)
