"""Live use and many recordings: python -m benchmarks.recordings frames, or files.

``frames`` times one frame through ``stream`` beside the same net in plain torch, and watches the
memory over a million. ``files`` trains for an epoch on a thousand recordings in one HDF5 file,
under a budget, beside the same frames as one array. It then kills such a run, and resumes it.
"""

import argparse
import multiprocessing
import tempfile
import time
import warnings
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import layerwise
from layerwise.network.state import digest
from layerwise.options.checks import size_in_bytes
from layerwise.system.limits import anonymous_bytes

from .contenders import REFERENCE, hardware, median_seconds, plain_net
from .peak_memory import in_new_process

warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
WINDOW, WIDTH, OUTPUTS, COUNT = 8, 256, 16, 1000


def calls(function):
    while True:
        yield function()


def windowed(layers, width):
    """Return our stream, with scaling, and the net in torch, which has no window or scaling."""
    frames = np.random.default_rng(0).standard_normal((40, width), np.float32)
    data = layerwise.recordings([frames], [np.resize(frames, (40, layers[-1]))], WINDOW)
    stream = layerwise.Regressor(layers, device="cpu").finetune(data, algo="sgd", epochs=1).stream()
    plain, row = plain_net(layers), frames[:WINDOW].reshape(1, -1)
    return lambda: stream(frames[:1]), torch.no_grad()(lambda: plain(torch.from_numpy(row)).numpy())


def recurrent():
    frame, state = np.ones((1, 16), np.float32), [None]
    stream, cell, out = (
        layerwise.Regressor([16, (64, "gru"), 16]).stream(),
        nn.GRUCell(16, 64),
        nn.Linear(64, 16),
    )

    @torch.no_grad()
    def plain():
        state[0] = cell(torch.from_numpy(frame), state[0])
        return out(state[0]).numpy()

    return lambda: stream(frame), plain


def frames(args):
    cases = {"[128, 64, 64, 16]": windowed([128, 64, 64, 16], 16), "a gru of 64": recurrent()}
    for name, (ours, plain) in (cases | {"the reference net": windowed(REFERENCE, 1024)}).items():
        steps = 10 if "reference" in name else 1000
        own, theirs = median_seconds(
            {1: calls(ours), 2: calls(plain)}, rounds=9, steps=steps
        ).values()
        print(
            f"{name:20}{1e6 * own:8.0f} us, plain {1e6 * theirs:.0f}: {own / theirs:.2f} x",
            flush=True,
        )
    ours, plain = cases["[128, 64, 64, 16]"]  # First, since this frees the reference net.
    before = anonymous_bytes()
    for _ in range(10**6):
        ours()
    print(f"A million frames added {(anonymous_bytes() - before) / 1024:.0f} KiB.")


def write(folder, size, chunks):
    random, mean = np.random.default_rng(0), size // (4 * (WIDTH + OUTPUTS) * COUNT)
    edges = np.append(0, random.integers(mean // 2, mean * 3 // 2, COUNT).cumsum())
    with h5py.File(folder / "many.h5", "w") as many, h5py.File(folder / "one.h5", "w") as one:
        for name, width in ("x", WIDTH), ("y", OUTPUTS):
            options = {"chunks": (64, width)} if chunks else {}
            joined = one.create_dataset(name, (edges[-1], width), "f4", **options)
            for number, length in enumerate(np.diff(edges)):
                values = random.random((length, width), np.float32)
                many.create_dataset(f"{name}/{number:04}", data=values, **options)
                joined[edges[number] : edges[number + 1]] = values


def train(path, step, progress=None):
    """Return the seconds, the peak growth of memory, and a digest of the weights."""
    started, before, samples = time.perf_counter(), anonymous_bytes(), []
    with h5py.File(path) as file:
        parts = ([x] if isinstance(x, h5py.Dataset) else x for x in (file["x"], file["y"]))
        net = layerwise.Regressor(["auto", 32, "auto"], device="cpu", memory_budget="256MiB")

        def watch(_):
            return samples.append(anonymous_bytes() - before) or 1.0

        options = (
            {"save_progress": progress, "save_every": 0.02, "resume": True} if progress else {}
        )
        net.finetune(
            layerwise.recordings(*parts, WINDOW, step), 0.02, epochs=1, schedule=watch, **options
        )
    return time.perf_counter() - started, max(samples), digest(net._state.weights)


def files(args):
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), size_in_bytes(args.size), args.chunks)
        found = {x: in_new_process(train, folder / f"{x}.h5", args.step) for x in ("one", "many")}
        for name, (seconds, peak, _) in found.items():
            print(f"{name:5}{seconds:7.1f} s{seconds / found['one'][0]:6.2f} x, {peak >> 20} MiB")
        arguments = folder / "many.h5", args.step, folder / "run.pkl"
        (
            victim := multiprocessing.get_context("spawn").Process(target=train, args=arguments)
        ).start()
        while victim.is_alive() and not arguments[-1].exists():
            time.sleep(0.1)
        time.sleep(2)
        victim.kill(), victim.join()
        is_same = in_new_process(train, *arguments)[2] == found["many"][2]
        print(f"Killed with status {victim.exitcode}, and resumed to the same bits: {is_same}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["frames", "files"])
    parser.add_argument("--size", default="2GB")
    parser.add_argument("--step", type=int, default=4, help="the frames between windows")
    parser.add_argument("--chunks", action="store_true", help="store the datasets in chunks")
    args = parser.parse_args()
    print(hardware())
    {"frames": frames, "files": files}[args.part](args)


if __name__ == "__main__":
    main()
