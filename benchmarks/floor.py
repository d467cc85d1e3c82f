"""An update's speed as a share of the CPU's limit: python -m benchmarks.floor

There are two limits: the best of the machine's matrix products, and its memory's bandwidth. They
are measured just before and after each update, and a share is the median over such rounds. The
floor of the products counts whitening's own, but not its inverse. The floor of the memory reads
each weight in both passes, and then reads and writes it with its state. The higher one applies.
"""

import argparse
import collections
import itertools
import statistics
import time
from functools import partial
from unittest import mock

import torch

from layerwise.backend import torch_internals
from layerwise.backend.native import cpu
from layerwise.system import host

from .contenders import REFERENCE, hardware, layerwise_loop, made_up_data, plain_loop

NETS = {"reference": REFERENCE, "odd": [3000, 5000, 1111, 700]}
# The options of each rule, and the arrays that its update changes.
RULES = {"rmsprop": ({}, 4), "whitened": ({"algo": "whitened", "momentum": 0}, 1)}
ORDER = 1536


def seconds_of(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


class Machine:
    """A call returns the seconds of a multiplication, of reading a value, and of changing one."""

    def __init__(self):
        x, self.stream = torch.randn(ORDER, ORDER), host.zeros((2**26,), torch.float32).add_(1)
        routes = {"torch.mm": partial(torch.mm, x, x)}
        routes["layerwise"] = partial(cpu.products(torch.float32).multiply, x, x, False, None)
        if torch_internals.HAS_ONEDNN:
            packed = torch_internals.onednn_pack(x, ORDER)
            routes["oneDNN"] = partial(torch_internals.onednn_linear, x, packed)
        rounds = [{name: seconds_of(run) for name, run in routes.items()} for _ in range(9)]
        times = {name: statistics.median(x[name] for x in rounds) for name in routes}
        self.best = routes[min(times, key=times.get)]
        speeds = (f"{name} {2 * ORDER**3 / each / 1e9:.0f}" for name, each in times.items())
        _, reading, changing = map(statistics.median, zip(*(self() for _ in rounds), strict=True))
        print(f"GFLOP/s: {', '.join(speeds)}")
        print(f"GB/s: {4 / reading / 1e9:.0f} read, {8 / changing / 1e9:.0f} read and written")

    def __call__(self):
        passes = seconds_of(self.stream.max), seconds_of(self.stream.mul_, 1)
        return seconds_of(self.best) / ORDER**3, *(x / len(self.stream) for x in passes)


def floors(layers, rows, rule, multiplication, reading, changing):
    """Return the least seconds that the products take, and that the memory does."""
    sizes = [a * b for a, b in itertools.pairwise(layers)]
    passes = sum(sizes) + sum(sizes[1:])
    products = rows * (passes + sum(sizes))
    if rule == "whitened":  # A Gram matrix, and its inverse times the inputs.
        products += sum(2 * rows * width * min(rows, width) for width in layers[:-1])
    return products * multiplication, passes * reading + sum(sizes) * RULES[rule][1] * changing


def measure(machine, layers, rows, args):
    updates = max(1, 2**32 // (rows * sum(a * b for a, b in itertools.pairwise(layers))))
    job = layers, made_up_data(layers, updates * rows), rows
    loops = {
        (rule, precision): layerwise_loop(
            *job, train_batches=None, keep_best=False, precision=precision, **RULES[rule][0]
        )
        for rule, precision in itertools.product(args.rules, args.precisions)
    }
    peers = {"plain loop": plain_loop(*job), "fused Adam": plain_loop(*job, fused_adam=True)}
    spent, times, shares = collections.Counter(), *(collections.defaultdict(list) for _ in "12")

    def timed(function, job, *more, run=cpu._run):
        part = "update" if getattr(job, "scalars", None) else function.__name__
        spent[name, part.replace("product", "backward")] += seconds_of(run, function, job, *more)

    rounds = args.rounds or (7 if rows < 1000 else 3)
    for number, name in itertools.product(range(1 + rounds), loops):
        before = machine()
        with mock.patch.object(cpu, "_run", timed if number else cpu._run):
            times[name].append(seconds := seconds_of(next, loops[name]) / updates)
        limits = map(statistics.mean, zip(before, machine(), strict=True))
        shares[name].append([x / seconds for x in floors(layers, rows, name[0], *limits)])
        for peer in peers if args.peers and number < 3 and name == next(iter(loops)) else ():
            times[peer].append(seconds_of(next, peers[peer]))
    median = {name: statistics.median(each[1:]) for name, each in times.items()}
    for name in loops:
        products, memory = map(statistics.median, zip(*shares[name][1:], strict=True))
        line = f"{rows:6} {' '.join(name):14}{1000 * median[name]:7.0f} ms"
        if name[1] == "full":
            line += f", {products:4.0%} of the products' floor, {memory:4.0%} of the memory's"
            line += "".join(f", {median[x] / median[name]:.1f} x {x}" for x in peers if x in median)
        elif full := times.get((name[0], "full")):
            ratios = [a / b for a, b in zip(full, times[name], strict=True)]
            line += f", {statistics.median(ratios[1:]):.2f} x float32"
        total = sum(times[name][1:]) * updates
        parts = (f"{part} {x / total:.0%}" for (of, part), x in spent.items() if of == name)
        print(f"{line}; in C: {', '.join(parts)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=list(NETS))
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 128, 256, 2048])
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--precisions", nargs="+", default=["full", "bf16"])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    args = parser.parse_args()
    print(hardware())
    machine = Machine()
    for net in args.nets:
        print(NETS[net])
        for rows in args.batches:
            measure(machine, NETS[net], rows, args)


if __name__ == "__main__":
    main()
