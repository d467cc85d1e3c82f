"""Seconds per update beside a hand-written loop, interleaved: python -m benchmarks.step_time"""

import argparse
import statistics
import time

from .contenders import REFERENCE, hardware, layerwise_loop, made_up_data, plain_loop


def median_seconds(contenders, rounds, steps):
    """The contenders take turns, so that a noisy machine slows them all alike."""
    times = {name: [] for name in contenders}
    for updates in contenders.values():
        for _ in range(steps):  # To warm up.
            next(updates)
    for _ in range(rounds):
        for name, updates in contenders.items():
            started = time.perf_counter()
            for _ in range(steps):
                next(updates)
            times[name].append((time.perf_counter() - started) / steps)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=REFERENCE)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="updates in a round")
    args = parser.parse_args()

    data = made_up_data(args.layers, max(2048, 2 * args.batch_size))
    job = args.layers, data, args.batch_size, args.device
    contenders = {
        "plain loop": plain_loop(*job),
        "plain loop, compiled optimizer": plain_loop(*job, compiled=True),
        "layerwise": layerwise_loop(*job),
        "layerwise, compile=False": layerwise_loop(*job, compile=False),
    }
    seconds = median_seconds(contenders, args.rounds, args.steps)
    print(f"{hardware(args.device)}; {args.layers}, batch {args.batch_size}")
    for name, median in seconds.items():
        print(f"{name:32}{median:10.4g} s{seconds['plain loop'] / median:8.2f} x")


if __name__ == "__main__":
    main()
