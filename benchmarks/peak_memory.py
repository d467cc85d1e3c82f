"""Peak memory beside a hand-written loop: python -m benchmarks.peak_memory

Each figure comes from a process of its own. The device "card" is the simulated one.
"""

import argparse
import bisect
import gc
import itertools
import multiprocessing
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import layerwise
from tests import simulated_card

from .contenders import LEARNING_RATE, MOMENTUM, REFERENCE, hardware, made_up_data, plain_loop

UPDATES = 2  # The plain loop makes its state in the first.


def plain(data, batch_size, device, compiled=False):
    list(itertools.islice(plain_loop(REFERENCE, data, batch_size, device, compiled), UPDATES))


def ours(data, batch_size, device, pretrain=False, accum_steps=1, rule="rmsprop"):
    net = layerwise.Regressor(REFERENCE, device=device)
    options = {
        "batch_size": batch_size // accum_steps,
        "accum_steps": accum_steps,
        "train_batches": accum_steps,
        "valid_batches": 1,
        "epochs": 1,
        "learning_rate": LEARNING_RATE,
        "momentum": MOMENTUM,
        "progress": False,
    }
    if rule == "whitened":
        options |= {"learning_rate": 0.05, "momentum": 0}
    if pretrain:
        net.pretrain(data, subalgo=rule, **options)
    net.finetune(data, algo=rule, **options)


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def peak_bytes(job, batch_size, device):
    """On the CPU, the growth of the memory that no file backs, and of all that is resident."""
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    if device == "card":
        simulated_card.install(capacity=8 * 2**30)
    data = made_up_data(REFERENCE, max(256, batch_size))
    gc.disable()
    if device != "cpu":
        job(data, batch_size, device)
        return [torch.get_device_module(device).max_memory_allocated()]
    before, done = [resident_bytes(field) for field in ("RssAnon", "VmRSS")], threading.Event()

    def largest_sample():  # Linux keeps a peak only of all resident memory.
        samples = iter(lambda: done.wait(0.001) or resident_bytes("RssAnon"), True)
        return max(samples)

    with ThreadPoolExecutor(1) as pool:
        anonymous = pool.submit(largest_sample)
        try:
            job(data, batch_size, device)
        finally:
            done.set()
    return [anonymous.result() - before[0], resident_bytes("VmHWM") - before[1]]


def largest(rule):
    """The reference net with its hidden layers widened, as far as it fits without offload."""
    simulated_card.install(capacity=8 * 2**30)
    options = rule | {"offload": False, "offload_weights": False, "memory_budget": "4GB"}

    def net(first):
        hidden = [size * first // REFERENCE[1] for size in REFERENCE[1:-1]]
        return layerwise.Regressor([REFERENCE[0], *hidden, REFERENCE[-1]], device="card")

    def is_refused(first):
        try:
            net(first).plan("layerwise", **options)
        except layerwise.MemoryBudgetError:
            return True
        return False

    widths = range(8192, 65536, 256)
    found = net(widths[bisect.bisect(widths, False, key=is_refused) - 1])
    return [
        layer.size for layer in found.layers
    ], f"{sum(x.size for x in found.params):,} parameters"


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="card")
    device = parser.parse_args().device
    cases = [
        ("plain loop", 32, plain),
        ("plain loop, compiled optimizer", 32, partial(plain, compiled=True)),
        ("layerwise, pretrain and finetune", 32, partial(ours, pretrain=True)),
        ("the same, whitened", 32, partial(ours, pretrain=True, rule="whitened")),
        ("plain loop", 4096, plain),
        ("layerwise, 16 x 256 rows", 4096, partial(ours, pretrain=True, accum_steps=16)),
    ]
    print(f"{hardware(device)}; the reference net on {device}")
    if device == "cpu":
        print("Growth of RssAnon, sampled each millisecond, and of the resident peak")
    baselines = {}
    if device == "card":
        for rule in {"subalgo": "rmsprop", "momentum": MOMENTUM}, {"subalgo": "whitened"}:
            print(f"The largest such net in 4 GB under {rule}:", in_new_process(largest, rule))
    for name, batch_size, job in cases:
        if device == "card" and "compiled" in name:
            continue  # The simulated card has no compiler.
        peaks = in_new_process(peak_bytes, job, batch_size, device)
        pairs = zip(peaks, baselines.setdefault(batch_size, peaks), strict=True)
        figures = "".join(f"{peak / 2**20:8,.0f} MiB{peak / plain:6.2f} x" for peak, plain in pairs)
        print(f"{name:36} batch {batch_size:<6}{figures}", flush=True)


if __name__ == "__main__":
    main()
