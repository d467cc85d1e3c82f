"""The trainers that the benchmarks compare. Each makes one update per ``next``."""

import itertools
import platform
from pathlib import Path

import numpy as np
import torch

import layerwise

REFERENCE = [8192, 8192, 4096, 2730, 2048, 1025, 1025]
LEARNING_RATE = 1e-5
MOMENTUM = 0.9


def made_up_data(layers, rows):
    random = np.random.default_rng(0)
    return tuple(random.standard_normal((rows, layers[i]), np.float32) for i in (0, -1))


def plain_net(layers, device="cpu"):
    torch.manual_seed(0)
    linears = [torch.nn.Linear(*pair, device=device) for pair in itertools.pairwise(layers)]
    return torch.nn.Sequential(*[m for linear in linears for m in (linear, torch.nn.ReLU())][:-1])


def plain_loop(layers, data, batch_size, device="cpu", compiled=False):
    """What one would write by hand."""
    net = plain_net(layers, device)
    optimizer = torch.optim.RMSprop(
        net.parameters(), LEARNING_RATE, centered=True, momentum=MOMENTUM
    )
    step = torch.compile(optimizer.step) if compiled else optimizer.step
    x, y = map(torch.from_numpy, data)
    while True:
        for rows in torch.randperm(len(x)).split(batch_size):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(net(x[rows].to(device)), y[rows].to(device))
            loss.backward()
            step()
            loss.item()
            yield


def layerwise_loop(layers, data, batch_size, device="cpu", **options):
    """An epoch of one batch, so each update also pays for a row of history."""
    net = layerwise.Regressor(layers, device=device)
    return net.itertrain(
        data,
        [part[:1] for part in data],
        batch_size=batch_size,
        learning_rate=LEARNING_RATE,
        momentum=MOMENTUM,
        train_batches=1,
        validate_every=10**9,
        progress=False,
        **options,
    )


def hardware(device="cpu"):
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(": ")[2] if lines else name
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"
