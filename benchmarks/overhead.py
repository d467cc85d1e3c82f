"""What a call spends outside its batches: python -m benchmarks.overhead

It pretrains, finetunes and saves with no options, on the public tables. Then it plans ever deeper
nets, whose layers all differ.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import layerwise
from layerwise.training.stage import StageTrainer

from . import no_options, public_sets
from .contenders import hardware


def whole_call(x, y, folder):
    """Return the seconds in all, and those outside the batches."""
    in_batches = []

    def timed(*args, train=StageTrainer._try_batch):
        started = time.perf_counter()
        found = train(*args)
        in_batches.append(time.perf_counter() - started)
        return found

    started = time.perf_counter()
    with mock.patch.object(StageTrainer, "_try_batch", timed):
        no_options.ours(x, y, seed=0).save(Path(folder, "net.pkl"))
    return (total := time.perf_counter() - started), total - sum(in_batches)


def planning(depth, algo):
    net = layerwise.Regressor([8, *range(16, 16 + depth), 1])
    started = time.perf_counter()
    net.plan(algo, rows=1000)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="*", default=public_sets.MAIN)
    parser.add_argument("--depths", nargs="*", type=int, default=[8, 16, 32, 64])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        whole_call(*public_sets.split("diabetes", 1)[:2], folder)  # It compiles and imports.
        found = {name: whole_call(*public_sets.split(name, 0)[:2], folder) for name in args.sets}
    if found:
        found["all"] = map(sum, zip(*found.values(), strict=True))
    for name, (total, outside) in found.items():
        print(f"{name:12}{total:7.2f} s, {outside / total:4.0%} outside the batches")
    for depth in args.depths:
        each = (f"{x} {1000 * planning(depth, x) / depth:.1f}" for x in ("layerwise", "rmsprop"))
        print(f"planning {depth} layers, ms for each: {', '.join(each)}")


if __name__ == "__main__":
    main()
