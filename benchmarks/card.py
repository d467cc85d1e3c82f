"""Check the CUDA kernels, then time and profile an update: python -m benchmarks.card

It needs an NVIDIA card with 8 GB, or 4 GB with --cases tiny small 20M.
"""

import argparse
import time
import warnings

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

import layerwise
from layerwise.optim.rules import RULES

from .contenders import hardware, layerwise_loop, made_up_data, median_seconds, plain_loop
from .step_time import CASES, by_epochs

USUAL_CASES = "tiny", "small", "20M", "odd-20M", "reference", "reference-2048"


def check_kernels():
    """Print how far the native kernels end from the eager rule, in float64."""
    layers, gaps = [131, 259, 67, 5], {}
    data = made_up_data(layers, 320)
    for rule in RULES:
        nets = [layerwise.Regressor(layers, device="cuda", dtype="float64") for _ in range(2)]
        for net, compile in zip(nets, (True, False), strict=True):
            net.train(data, algo=rule, epochs=2, batch_size=16, momentum=0.5, compile=compile)
        if not repr(nets[0].plan(rule, momentum=0.5)).endswith("native"):
            raise SystemExit(f"{rule} has no native kernel on this card.")
        pairs = zip(*(net.params for net in nets), strict=True)
        gaps[rule] = max(np.abs(a.get_value() - b.get_value()).max() for a, b in pairs)
    print(f"{len(gaps)} rules agree with the eager ones to {max(gaps.values()):.1g}")
    if not max(gaps.values()) < 1e-8:
        raise SystemExit(f"That is too far: {gaps}")


def per_second(work, amount):
    """Return ``amount`` over the time that the card takes for ``work``."""
    for repeats in 3, 10:  # The first round warms up.
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    return amount * repeats / (time.perf_counter() - started)


def print_limits():
    a, b, c = torch.randn(3, 8192, 8192, device="cuda")
    moved = per_second(lambda: b.copy_(a), 2 * a.nbytes)
    multiplied = per_second(lambda: torch.mm(a, b, out=c), 2 * 8192**3)
    print(f"{moved / 1e9:.0f} GB/s in a copy, {multiplied / 1e12:.1f} TFLOP/s in float32")


def print_profile(loop, updates):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        next(loop)
        torch.cuda.synchronize()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    busy = sum(kernel.device_time_total for kernel in kernels)
    print(f"  Under layerwise the card works for {busy / updates / 1000:.3g} ms, most of it in:")
    for kernel in kernels[:4]:
        print(f"    {kernel.device_time_total / updates / 1000:8.3g} ms  {kernel.key[:70]}")


def compare(layers, batch_size, with_profile):
    updates = 100 if batch_size < 256 else 8
    job = layers, made_up_data(layers, updates * batch_size), batch_size, "cuda"
    ours = {"train_batches": None, "keep_best": False}
    whitened = {"algo": "whitened", "momentum": 0, "learning_rate": 0.01}
    loops = {
        "plain loop": by_epochs(plain_loop(*job), updates),
        "plain loop, fused Adam": by_epochs(plain_loop(*job, fused_adam=True), updates),
        "layerwise": layerwise_loop(*job, **ours),
        "layerwise, adam": layerwise_loop(*job, **ours, algo="adam", momentum=0),
        "layerwise, whitened": layerwise_loop(*job, **ours, **whitened),
    }
    seconds = median_seconds(loops, rounds=5, steps=1)
    print(f"{layers}, batch {batch_size}")
    for name, median in seconds.items():
        speed = seconds["plain loop"] / median
        print(f"  {name:26}{1000 * median / updates:10.3g} ms{speed:8.2f} x", flush=True)
    if with_profile:
        print_profile(loops["layerwise"], updates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=USUAL_CASES)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA card. The README says which build of it you need.")
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    print(hardware("cuda"))
    check_kernels()
    print_limits()
    for case in args.cases:
        compare(*CASES[case][:2], args.profile)


if __name__ == "__main__":
    main()
