"""Training from HDF5 files that are larger than their buffer: python -m benchmarks.large_data"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np

import layerwise
from examples import fashion_mnist

from .contenders import LEARNING_RATE, MOMENTUM, REFERENCE, hardware

LAYOUTS = {
    "contiguous": {},
    "gzip, 32 rows": {"compression": "gzip", "compression_opts": 1, "chunks": 32},
    "gzip, h5py's chunks": {"compression": "gzip", "compression_opts": 1, "chunks": True},
}

# Made-up data has nothing to learn.
warnings.simplefilter("ignore", layerwise.TrainingWarning)


def create(file, name, shape, layout, dtype="f4"):
    options = dict(LAYOUTS[layout])
    if options.get("chunks") not in (None, True):
        options["chunks"] = (options["chunks"], *shape[1:])
    return file.create_dataset(name, shape, dtype, **options)


def write_made_up(path, layers, rows, layout):
    """Rounded, so that gzip has something to do."""
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for name, width in ("x", layers[0]), ("y", layers[-1]):
            dataset = create(file, name, (rows, width), layout)
            step = (dataset.chunks or (1,))[0]
            step *= -(-1024 // step)
            for start in range(0, rows, step):
                shape = min(step, rows - start), width
                dataset[start : start + step] = random.standard_normal(shape, "f4").round(2)


def whole_job(path, layers):
    """Standardizing, a shuffled epoch, two validations on held-out rows, and predicting."""
    started = time.perf_counter()
    with h5py.File(path) as file, h5py.File(path.with_suffix(".out"), "w") as results:
        net = layerwise.Regressor(layers, standardize=True, device="cpu")
        net.finetune((file["x"], file["y"]), 0.1, epochs=1, batch_size=128, progress=False)
        net.predict(file["x"], out=results.create_dataset("y", file["y"].shape, "f4"))
    return time.perf_counter() - started, _peak_resident_bytes()


def _peak_resident_bytes():
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak.
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def growth(folder, args):
    """Narrow targets fill HDF5's cache of chunks only in the larger file."""
    spawn = multiprocessing.get_context("spawn")
    print(f"\n{'Ten times the rows':36}{'0.3 GB':>20}{'3 GB':>20}{'time':>9}{'memory':>9}")
    for layout, outputs in [*((layout, 128) for layout in LAYOUTS), ("gzip, 32 rows", 8)]:
        layers, found = [1024, 64, outputs], []
        for size in 3 * 10**8, 3 * 10**9:
            rows = size // (4 * (1024 + outputs))
            write_made_up(path := folder / "growth.h5", layers, rows, layout)
            with ProcessPoolExecutor(1, spawn) as pool:
                found.append(pool.submit(whole_job, path, layers).result())
        shown = "".join(f"{seconds:9.1f} s{size / 2**20:5.0f} MiB" for seconds, size in found)
        ratios = "".join(f"{large / small:7.2f} x" for small, large in zip(*found, strict=True))
        print(f"{layout:22}{outputs:6} outputs{shown}{ratios}", flush=True)


def epoch_seconds(layers, data, rounds):
    """The sources take turns."""
    times = {name: [] for name in data}
    options = {"learning_rate": LEARNING_RATE, "momentum": MOMENTUM, "progress": False}
    options |= {"epochs": 1, "keep_best": False}
    net = layerwise.Regressor(layers, device="cpu")
    valid = [part[:1] for part in data["memory"]]
    net.finetune(data["memory"], valid, train_batches=2, **options)  # To warm up.
    for _ in range(rounds):
        for name, source in data.items():
            started = time.perf_counter()
            net.finetune(source, valid, **options)
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def epochs(folder, args):
    print(f"\n{'A shuffled epoch':34}{'memory':>10}{'gzip':>10}")
    for layers, rows in (REFERENCE, 4096), ([784, 256, 256, 10], 60_000):
        write_made_up(path := folder / "epochs.h5", layers, rows, "gzip, 32 rows")
        with h5py.File(path) as file:
            stored = file["x"], file["y"]
            data = {"memory": [part[:] for part in stored], "file": stored}
            memory, gzip = epoch_seconds(layers, data, args.rounds).values()
        name = "the reference net" if layers is REFERENCE else str(layers)
        print(
            f"{name:21}{rows:8,} rows{memory:8.2f} s{gzip:8.2f} s{gzip / memory:7.2f} x", flush=True
        )


def sorted_labels(folder, args):
    (x, y), valid, test = fashion_mnist.load(args.fashion_mnist)
    print(f"\nFashion-MNIST's test accuracy after 3 epochs, for {args.rounds} seeds")
    orders = {"shuffled": np.arange(len(y)), "sorted by label": np.argsort(y, kind="stable")}
    for name, order in orders.items():
        with h5py.File(folder / "labels.h5", "w") as file:
            data = (
                create(file, "x", x.shape, "gzip, 32 rows"),
                create(file, "y", y.shape, "gzip, 32 rows", "u1"),
            )
            data[0][:], data[1][:] = x[order], y[order]
            nets = [layerwise.Classifier([784, 256, 10], rng=seed) for seed in range(args.rounds)]
            options = {"epochs": 3, "batch_size": 128, "learning_rate": 1e-3, "schedule": "cosine"}
            scores = [net.finetune(data, valid, "adam", **options).score(*test) for net in nets]
        print(f"{name:22}" + "".join(f"{score:8.2%}" for score in scores), flush=True)


PARTS = {"growth": growth, "epochs": epochs, "sorted": sorted_labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fashion-mnist", type=Path, default=fashion_mnist.FOLDER)
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            PARTS[part](Path(folder), args)


if __name__ == "__main__":
    main()
