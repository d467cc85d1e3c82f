"""What each remedy saves and costs on the reference net: python -m benchmarks.remedies

Memory is the peak on the simulated card. Time is per update on the CPU, interleaved.
"""

import argparse
import gc
import warnings

import layerwise
from tests import simulated_card

from .contenders import REFERENCE, hardware, layerwise_loop, made_up_data
from .peak_memory import in_new_process
from .step_time import median_seconds

REMEDIES = {
    32: {
        "none": {},
        "offload": {"offload": "disk"},
        "offload and offload_weights": {"offload": "disk", "offload_weights": "disk"},
        "bf16": {"precision": "bf16"},
    },
    4096: {
        "none": {},
        "micro_batch=256": {"micro_batch": 256},
        "recompute": {"recompute": True},
        "bf16": {"precision": "bf16"},
    },
}


def peak_on_card(batch_size, options):
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    card = simulated_card.install(capacity=8 * 2**30)
    gc.disable()
    next(
        layerwise_loop(
            REFERENCE, made_up_data(REFERENCE, batch_size), batch_size, "card", **options
        )
    )
    return card.max_memory_allocated()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "time"])
    only = parser.parse_args().only
    print(hardware())
    for batch_size, remedies in REMEDIES.items():
        if only != "time":
            peaks = {
                name: in_new_process(peak_on_card, batch_size, o) for name, o in remedies.items()
            }
            show(batch_size, {name: peak / 2**20 for name, peak in peaks.items()}, "MiB")
        if only != "memory":
            job = REFERENCE, made_up_data(REFERENCE, 4096), batch_size
            loops = {
                name: layerwise_loop(*job, keep_best=False, **o) for name, o in remedies.items()
            }
            rounds, steps = (12, 5) if batch_size == 32 else (2, 1)
            show(batch_size, median_seconds(loops, rounds, steps), "s")


def show(batch_size, figures, unit):
    for name, figure in figures.items():
        share = figure / figures["none"]
        print(f"batch {batch_size:<6}{name:30}{figure:10.4g} {unit:4}{share:6.2f} x", flush=True)


if __name__ == "__main__":
    main()
