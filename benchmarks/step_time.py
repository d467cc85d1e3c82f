"""Seconds per update beside other trainers, interleaved: python -m benchmarks.step_time

It needs the extra ``benchmarks``. On a GPU, scikit-learn is left out. For the speed without a
compiler, set CC=false and give --trainers layerwise.
"""

import argparse
import itertools

from .contenders import (
    REFERENCE,
    hardware,
    layerwise_loop,
    made_up_data,
    median_seconds,
    plain_loop,
    sklearn_loop,
    skorch_loop,
)

# Layers, batch size, updates in an epoch, and epochs that are timed.
CASES = {
    "tiny": ([12, 24, 24, 1], 32, 500, 15),
    "small": ([784, 256, 256, 10], 32, 200, 15),
    "20M": ([2048, 4096, 2048, 1024, 1024], 32, 8, 7),
    "reference": (REFERENCE, 32, 4, 5),
    "reference-2048": (REFERENCE, 2048, 1, 3),
    "odd-tiny": ([13, 23, 25, 1], 27, 500, 15),
    "odd-small": ([783, 251, 259, 11], 37, 200, 15),
    "odd-20M": ([2047, 4099, 2053, 1021, 1023], 29, 8, 7),
}


def by_epochs(updates, count):
    while True:
        yield list(itertools.islice(updates, count))


def contenders(layers, batch_size, updates, device):
    """Each makes one epoch per ``next``, and none validates."""
    job = layers, made_up_data(layers, updates * batch_size), batch_size, device

    def ours(**options):
        return layerwise_loop(*job, train_batches=None, keep_best=False, **options)

    found = {
        "plain loop": by_epochs(plain_loop(*job), updates),
        "plain loop, compiled optimizer": by_epochs(plain_loop(*job, compiled=True), updates),
        "skorch": skorch_loop(*job),
        "layerwise": ours(),
        "layerwise, compile=False": ours(compile=False),
        "plain loop, fused Adam": by_epochs(plain_loop(*job, fused_adam=True), updates),
        "layerwise, adam": ours(algo="adam", momentum=0),
        "layerwise, whitened": ours(algo="whitened", momentum=0, learning_rate=0.01),
    }
    return found | ({"scikit-learn, adam": sklearn_loop(*job[:3])} if device == "cpu" else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--trainers", nargs="+", help="only these, beside the plain loop")
    args = parser.parse_args()
    print(hardware(args.device))
    for case in args.cases:
        layers, batch_size, updates, rounds = CASES[case]
        loops = contenders(layers, batch_size, updates, args.device)
        loops = {name: loops[name] for name in ["plain loop", *(args.trainers or loops)]}
        # The pause lets the threads of the last contender's BLAS go to sleep.
        seconds = median_seconds(loops, rounds, steps=1, pause=0.2)
        del loops  # Before the next case's nets are made.
        print(f"{layers}, batch {batch_size}")
        for name, median in seconds.items():
            speed = seconds["plain loop"] / median
            print(f"  {name:32}{1000 * median / updates:10.4g} ms{speed:8.2f} x", flush=True)


if __name__ == "__main__":
    main()
