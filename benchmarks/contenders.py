"""The trainers that the benchmarks compare, as generators, and the way that they are timed."""

import itertools
import platform
import statistics
import time
from pathlib import Path

import numpy as np
import torch

import layerwise

REFERENCE = [8192, 8192, 4096, 2730, 2048, 1025, 1025]
LEARNING_RATE = 1e-5
MOMENTUM = 0.9
_RMSPROP = {"centered": True, "momentum": MOMENTUM}


def made_up_data(layers, rows):
    random = np.random.default_rng(0)
    return tuple(random.standard_normal((rows, layers[i]), np.float32) for i in (0, -1))


def plain_net(layers, device="cpu", seed=0):
    torch.manual_seed(seed)
    linears = [torch.nn.Linear(*pair, device=device) for pair in itertools.pairwise(layers)]
    return torch.nn.Sequential(*[m for linear in linears for m in (linear, torch.nn.ReLU())][:-1])


def plain_loop(layers, data, batch_size, device="cpu", compiled=False, fused_adam=False):
    """What one would write by hand. One update per ``next``."""
    net = plain_net(layers, device)
    if fused_adam:
        optimizer = torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True)
    else:
        optimizer = torch.optim.RMSprop(net.parameters(), LEARNING_RATE, **_RMSPROP)
    step = torch.compile(optimizer.step) if compiled else optimizer.step
    x, y = map(torch.from_numpy, data)
    while True:
        for rows in torch.randperm(len(x)).split(batch_size):
            loss = torch.nn.functional.mse_loss(net(x[rows].to(device)), y[rows].to(device))
            loss.backward()
            step()
            optimizer.zero_grad()
            loss.item()
            yield


def layerwise_loop(layers, data, batch_size, device="cpu", **options):
    """One epoch per ``next``: by default of one batch, which also pays for a row of history."""
    usual = {"learning_rate": LEARNING_RATE, "momentum": MOMENTUM, "train_batches": 1}
    return layerwise.Regressor(layers, device=device).itertrain(
        data,
        [part[:1] for part in data],
        batch_size=batch_size,
        validate_every=10**9,
        progress=False,
        **usual | options,
    )


def skorch_loop(layers, data, batch_size, device="cpu"):
    """One epoch per ``next``."""
    from skorch import NeuralNetRegressor

    net = NeuralNetRegressor(
        plain_net(layers),
        optimizer=torch.optim.RMSprop,
        lr=LEARNING_RATE,
        batch_size=batch_size,
        max_epochs=1,
        iterator_train__shuffle=True,
        train_split=None,
        verbose=0,
        device=device,
        **{f"optimizer__{name}": value for name, value in _RMSPROP.items()},
    )
    while True:
        net.partial_fit(*data).optimizer_.zero_grad()
        yield


def sklearn_loop(layers, data, batch_size):
    """One epoch per ``next``. It has no rmsprop."""
    from sklearn.neural_network import MLPRegressor

    net = MLPRegressor(
        hidden_layer_sizes=layers[1:-1],
        alpha=0,
        batch_size=batch_size,
        learning_rate_init=LEARNING_RATE,
        random_state=0,
    )
    while True:
        yield net.partial_fit(data[0], data[1][:, 0] if layers[-1] == 1 else data[1])


def median_seconds(contenders, rounds, steps, pause=0.0):
    """Per ``next``. The contenders take turns, so that a noisy machine slows them all alike."""
    times = {name: [] for name in contenders}
    for _, (name, loop) in itertools.product(range(1 + rounds), contenders.items()):
        time.sleep(pause)
        started = time.perf_counter()
        for _ in range(steps):
            next(loop)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times[name].append((time.perf_counter() - started) / steps)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}  # Warmed up.


def hardware(device="cpu"):
    if device.startswith("cuda"):
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        name = lines[0].partition(": ")[2] if lines else name
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {torch.get_num_threads()} threads, torch {torch.__version__}"
