"""Where an update's time goes on the CPU, beside its floor: python -m benchmarks.floor

The floors follow from BLAS's speed on a large product and from the memory's on a sum in place, both
measured in turn with the updates.
"""

import argparse
import collections
import itertools
import statistics
import time
from unittest import mock

import torch

from layerwise.backend.native import cpu
from layerwise.system import host

from .contenders import REFERENCE, hardware, layerwise_loop, made_up_data, plain_loop

BATCH_SIZE, UPDATES, ROUNDS = 32, 8, 7
ARRAYS = 4  # The weights, and rmsprop's three with momentum. Each is read and written.


def seconds_of(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    job = REFERENCE, made_up_data(REFERENCE, UPDATES * BATCH_SIZE), BATCH_SIZE
    ours, plain = layerwise_loop(*job, train_batches=None, keep_best=False), plain_loop(*job)
    square, stream = torch.ones(2048, 2048), host.zeros((2**27,), torch.float32)
    sizes = [a * b for a, b in itertools.pairwise(REFERENCE)]
    run, spent, rounds = cpu._run, collections.Counter(), []

    def timed(function, *args):
        spent[function.__name__] += seconds_of(run, function, *args) / UPDATES

    with mock.patch.object(cpu, "_run", timed):
        for _ in range(1 + ROUNDS):
            spent.clear()
            total = seconds_of(next, ours) / UPDATES
            machine = {
                "multiplication": seconds_of(torch.mm, square, square) / len(square) ** 3,
                "element": seconds_of(stream.add_, 1) / len(stream),
                "plain": seconds_of(next, plain),
            }
            rounds.append({**spent, "rest": total - spent.total(), "total": total} | machine)
    found = {name: statistics.median(each[name] for each in rounds[1:]) for name in rounds[0]}
    per_weight = BATCH_SIZE * found["multiplication"]
    floors = {
        "forward": sum(sizes) * per_weight,
        "backward": sum(sizes[1:]) * per_weight,
        "update": sum(sizes) * max(per_weight, ARRAYS * found["element"]),
        "rest": 0.0,
    }
    floors["total"] = sum(floors.values())
    flops, bandwidth = 2 / found["multiplication"], 8 / found["element"]
    print(f"{hardware()}: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    for name, floor in floors.items():
        print(f"{name:10}{1000 * found[name]:6.0f} ms, floor{1000 * floor:5.0f}")
    speeds = (found["plain"] / each["total"] for each in (found, floors))
    print(
        "beside the plain loop's {:.0f} ms: {:.2f} x, at the floor {:.2f} x".format(
            1000 * found["plain"], *speeds
        )
    )


if __name__ == "__main__":
    main()
