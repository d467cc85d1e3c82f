"""Recurrent and convolutional nets beside torch.nn: python -m benchmarks.other_layers"""

import numpy as np
import torch
from torch import nn

from .contenders import LEARNING_RATE, MOMENTUM, hardware, layerwise_loop, median_seconds

ROWS = 32


class Outputs(nn.Module):
    def forward(self, outputs_and_state):
        return outputs_and_state[0]


class ChannelsFirst(nn.Module):
    def forward(self, images):
        return images.movedim(-1, 1)


def recurrent(form, size):
    cell = getattr(nn, form.upper())(64, size, batch_first=True)
    module = nn.Sequential(cell, Outputs(), nn.Linear(size, 16))
    return [64, (size, form), 16], module, (50, 64), (50, 16)


def convolutional():
    conv = {"form": "conv2", "size": 32, "filter_size": 3}
    convolutions = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()
    module = nn.Sequential(ChannelsFirst(), *convolutions, nn.Flatten(), nn.Linear(32 * 24**2, 16))
    return [(28, 28, 1), conv, conv, "flat", 16], module, (28, 28, 1), (16,)


def plain_loop(module, x, y):
    optimizer = torch.optim.RMSprop(
        module.parameters(), LEARNING_RATE, centered=True, momentum=MOMENTUM
    )
    while True:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(torch.from_numpy(x)), torch.from_numpy(y))
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    torch.manual_seed(0)
    nets = {
        f"{form} of {n}, 50 steps": recurrent(form, n)
        for form in ("lstm", "gru")
        for n in (128, 1024)
    }
    print(f"{hardware()}; batch {ROWS}\n{'':26}{'torch.nn':>10}{'layerwise':>11}")
    for name, (layers, module, *shapes) in (nets | {"two conv2 of 32": convolutional()}).items():
        data = [np.random.default_rng(0).standard_normal((ROWS, *s), np.float32) for s in shapes]
        contenders = {
            "plain": plain_loop(module, *data),
            "ours": layerwise_loop(layers, data, ROWS),
        }
        plain, ours = median_seconds(contenders, rounds=7, steps=3).values()
        print(f"{name:26}{plain:10.4f}{ours:11.4f}{plain / ours:8.2f} x")


if __name__ == "__main__":
    main()
