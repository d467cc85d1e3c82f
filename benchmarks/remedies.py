"""What each remedy saves and costs: python -m benchmarks.remedies

Memory is the peak on the simulated card. Time is per update on the CPU, interleaved.
"""

import argparse
import gc
import warnings

import layerwise
from tests import simulated_card

from .contenders import REFERENCE, hardware, layerwise_loop, made_up_data, median_seconds
from .peak_memory import in_new_process

FOR_WEIGHTS = {
    "none": {},
    "offload": {"offload": "disk"},
    "offload and offload_weights": {"offload": "disk", "offload_weights": "disk"},
    "bf16": {"precision": "bf16"},
}
FOR_ACTIVATIONS = {
    "none": {},
    "micro_batch=256": {"micro_batch": 256},
    "recompute": {"recompute": True},
    "bf16": {"precision": "bf16"},
}
# Layers, batch size, remedies, and the rounds and updates per round that are timed.
CASES = {
    "reference-32": (REFERENCE, 32, FOR_WEIGHTS, (12, 5)),
    "reference-4096": (REFERENCE, 4096, FOR_ACTIVATIONS, (2, 1)),
    "deep-4096": ([512] * 26, 4096, FOR_ACTIVATIONS, (5, 1)),
}


def peak_on_card(layers, batch_size, options):
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    card = simulated_card.install(capacity=8 * 2**30)
    gc.disable()
    next(layerwise_loop(layers, made_up_data(layers, batch_size), batch_size, "card", **options))
    return card.max_memory_allocated()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print(hardware())
    for case in args.cases:
        layers, batch_size, remedies, repeats = CASES[case]
        if args.only != "time":
            peaks = {
                name: in_new_process(peak_on_card, layers, batch_size, options) / 2**20
                for name, options in remedies.items()
            }
            show(case, peaks, "MiB")
        if args.only != "memory":
            job = layers, made_up_data(layers, 4096), batch_size
            loops = {
                name: layerwise_loop(*job, keep_best=False, **o) for name, o in remedies.items()
            }
            show(case, median_seconds(loops, *repeats), "s")


def show(case, figures, unit):
    for name, figure in figures.items():
        share = figure / figures["none"]
        print(f"{case:16}{name:30}{figure:10.4g} {unit:4}{share:6.2f} x", flush=True)


if __name__ == "__main__":
    main()
