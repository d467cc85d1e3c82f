"""The time to a first result, beside plain torch: python -m benchmarks.latency

A first epoch runs in a new process with an empty cache of kernels. Imports are not counted.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings

import numpy as np
import torch

import layerwise

from .contenders import (
    LEARNING_RATE,
    MOMENTUM,
    REFERENCE,
    hardware,
    made_up_data,
    median_seconds,
    plain_net,
)
from .peak_memory import in_new_process

ROUNDS = 5
SMALL = [16, 64, 1]


def plain_epoch(data):
    net, (x, y) = plain_net(REFERENCE), map(torch.from_numpy, data)
    optimizer = torch.optim.RMSprop(
        net.parameters(), LEARNING_RATE, centered=True, momentum=MOMENTUM
    )
    torch.nn.functional.mse_loss(net(x), y).backward()
    optimizer.step()
    with torch.no_grad():
        torch.nn.functional.mse_loss(net(x), y).item()
    return net, optimizer


def our_epoch(data):
    options = {"learning_rate": LEARNING_RATE, "momentum": MOMENTUM, "progress": False}
    return layerwise.Regressor(REFERENCE, device="cpu").finetune(data, data, epochs=1, **options)


def seconds_of(epoch):
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    torch.optim.RMSprop([torch.zeros(1)])  # torch's optimizers import its compiler at first use.
    data = made_up_data(REFERENCE, 32)
    with tempfile.TemporaryDirectory() as os.environ["LAYERWISE_CACHE_DIR"]:
        started = time.perf_counter()
        trained = epoch(data)  # noqa: F841 (freeing it is not timed)
        return time.perf_counter() - started


def predictions():
    plain, ours = plain_net(SMALL), layerwise.Regressor(SMALL, device="cpu")
    row = np.ones((1, SMALL[0]), np.float32)

    def plain_predict():
        with torch.no_grad():
            return plain(torch.from_numpy(row)).numpy()

    def calls(function):
        while True:
            yield function()

    return {"plain torch": calls(plain_predict), "layerwise": calls(lambda: ours.predict(row))}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(hardware())
    plain, ours = median_seconds(predictions(), rounds=15, steps=500).values()
    print(f"one row of {SMALL}: {1e6 * ours:.0f} us, plain {1e6 * plain:.0f}: {ours / plain:.2f} x")
    rounds = [
        [in_new_process(seconds_of, epoch) for epoch in (plain_epoch, our_epoch)]
        for _ in range(ROUNDS)
    ]
    plain, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"a first epoch of one batch: {ours:.2f} s, plain {plain:.2f}: {ours / plain:.2f} x")


if __name__ == "__main__":
    main()
