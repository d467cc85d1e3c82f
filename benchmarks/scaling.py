"""Costs at one size and at ten times that size: python -m benchmarks.scaling

A cost that grows as its job does has a ratio of 10 at most. Each job has a process of its own, and
its memory is the growth in what no file backs. It needs Linux.
"""

import contextlib
import resource
from functools import partial

import numpy as np
from scipy import sparse

import layerwise

from .budget_sweep import MIB, growth, warm_up


def model(layers, **arguments):
    return layerwise.Regressor(layers, device="cpu", **arguments)


def sparse_rows(inputs):
    columns = np.random.default_rng(0).integers(inputs, size=256 * 20)
    entries = np.ones(len(columns), np.float32), (np.repeat(np.arange(256), 20), columns)
    return partial(model([inputs, 8, 1]).predict, sparse.csr_matrix(entries, (256, inputs)))


def refusal(width):
    def plan():
        with contextlib.suppress(layerwise.Error):
            model([width, width, 1], memory_budget="64MiB").plan()

    return plan


def stages(depth):
    return partial(model([16] * depth + [1]).plan, "layerwise")


def offloaded(depth):
    """It fails if each tensor takes a descriptor."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    data = np.ones((32, 16), np.float32), np.ones((32, 1), np.float32)
    options = {"epochs": 1, "momentum": 0.9, "offload": "disk", "offload_weights": "disk"}
    return partial(model([16, *[72] * depth, 1]).finetune, data, progress=False, **options)


def unshuffled(rows):
    return partial(model([2, 8, 1], memory_budget="64MiB").plan, rows=rows, shuffle=False)


JOBS = [
    ("predict 256 sparse rows, by inputs", sparse_rows, 100_000),
    ("refuse a huge net, by width", refusal, 2**26 // 10),
    ("plan the stages, by depth", stages, 12),
    ("train from disk, by depth", offloaded, 30),
    ("plan without shuffling, by rows", unshuffled, 2_000_000),
]


def compared(job, size):
    try:
        runs = [growth(partial(job, each)) for each in (size, 10 * size)]
    except ChildProcessError as error:
        return str(error)
    if any(run.needed_bytes for run in runs):
        return "it was refused"
    few, many = (run.seconds for run in runs)
    less, more = (max(1, run.grown_bytes / MIB) for run in runs)  # Below that, it is noise.
    return (
        f"CPU {few:5.2f} to {many:5.2f} s,{many / few:5.1f} x; "
        f"memory {less:5.0f} to {more:5.0f} MiB,{more / less:5.1f} x"
    )


def main():
    warm_up()
    for title, job, size in JOBS:
        print(f"{title:36}{size:>10,}  {compared(job, size)}", flush=True)


if __name__ == "__main__":
    main()
