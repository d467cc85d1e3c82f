"""Traffic and speed of two processes on loopback: python -m benchmarks.processes

Each process has one thread. Bytes are those that it wrote to its sockets, which Linux counts.
"""

import argparse
import itertools
import math
import multiprocessing
import signal
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests import worker_pool

from .contenders import (
    LEARNING_RATE,
    MOMENTUM,
    REFERENCE,
    hardware,
    layerwise_loop,
    made_up_data,
    plain_net,
)

ARITHMETIC = [1024] * 5, 8192
LATENCY_SECONDS = 1e-4


def ddp_loop(layers, data, batch_size):
    net = torch.nn.parallel.DistributedDataParallel(plain_net(layers))
    optimizer = torch.optim.RMSprop(
        net.parameters(), LEARNING_RATE, centered=True, momentum=MOMENTUM
    )
    x, y = map(torch.from_numpy, data)
    for rows in itertools.cycle(torch.arange(len(x)).split(batch_size)):
        own = rows.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x[own]), y[own]).backward()
        optimizer.step()
        yield


def bytes_written():
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


def timed(contenders, warm_up, rounds, steps):
    """Seconds and bytes per update, as the medians of interleaved rounds."""
    found = {name: [] for name in contenders}
    for updates in contenders.values():
        list(itertools.islice(updates, warm_up))
    for _, (name, updates) in itertools.product(range(rounds), contenders.items()):
        dist.barrier()
        before = time.perf_counter(), bytes_written()
        list(itertools.islice(updates, steps))
        after = time.perf_counter(), bytes_written()
        found[name].append([(b - a) / steps for a, b in zip(before, after, strict=True)])
    for updates in contenders.values():
        updates.close()
    return {name: list(map(statistics.median, zip(*x, strict=True))) for name, x in found.items()}


def join(rank):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")


def traffic(rank, batch_size, rounds):
    job = REFERENCE, made_up_data(REFERENCE, 2 * max(batch_size, 256)), batch_size
    contenders = {
        "layerwise": layerwise_loop(*job, keep_best=False),
        "layerwise, each alone": layerwise_loop(*job, keep_best=False, distributed=False),
        "DistributedDataParallel": ddp_loop(*job),
    }
    return timed(contenders, warm_up=2, rounds=rounds, steps=2 if batch_size < 256 else 1)


def balance(rank):
    layers, batch_size = ARITHMETIC
    job = layers, made_up_data(layers, batch_size), batch_size
    contenders = {f"ratios={r!r}": layerwise_loop(*job, ratios=r) for r in ([1, 1], "auto")}
    contenders["each alone"] = layerwise_loop(*job, distributed=False)
    if rank:
        slow_down_threefold()
    return timed(contenders, warm_up=4, rounds=5, steps=1)


def slow_down_threefold():
    """From now on, this process spins for twice as long as it has computed. A core that slept
    would be slower still on waking."""
    paid_until = time.thread_time()

    def pay(*signalled):
        nonlocal paid_until
        paid_until += 3 * (time.thread_time() - paid_until)
        while time.thread_time() < paid_until:
            pass
        signal.setitimer(signal.ITIMER_PROF, 0.02)

    signal.signal(signal.SIGPROF, pay)
    pay()


def estimate(batch_size, machines, bits_per_second, fixed, per_row):
    """Seconds an update, if nothing overlaps. All but the products of factors is shared out."""
    received = repeated = weights = trips = 0
    for index, (inputs, outputs) in enumerate(itertools.pairwise(REFERENCE)):
        size, factors = inputs * outputs, batch_size * (inputs + outputs)
        weights += size * (3 if index else 2)  # The first layer needs no gradient of its input.
        received += 4 * (factors if factors < size else 2 * size) * (1 - 1 / machines)
        repeated += size * (factors < size)
        trips += 0 if factors < size else math.ceil(size / 2**22)
    computing = (
        fixed + per_row * batch_size * (repeated + (weights - repeated) / machines) / weights
    )
    waiting = LATENCY_SECONDS * (2 + 2 * (1 + trips) * (machines - 1))
    return computing + waiting + 8 * received / bits_per_second


def show(title, results, baseline):
    print(title)
    for name, (seconds, sent) in results.items():
        speed = results[baseline][0] / seconds
        print(f"  {name:26}{seconds:8.3f} s{speed:7.2f} x{sent / 1e6:10.2f} MB sent", flush=True)


def show_estimates(alone):
    (few, fast), (many, slow) = alone.items()
    per_row = (slow - fast) / (many - few)
    fixed = fast - few * per_row
    print(f"Estimated speed beside one machine, which takes {fixed:.2f} s + {per_row:.4f} s a row")
    for batch_size, gigabits in itertools.product((32, 512, 16384), (1, 10)):
        times = [estimate(batch_size, n, gigabits * 1e9, fixed, per_row) for n in (2, 8, 64)]
        speeds = "".join(f"{(fixed + per_row * batch_size) / each:8.1f} x" for each in times)
        print(f"  batch {batch_size:<6}{gigabits:3} Gbit/s{speeds}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["traffic", "balance"])
    only, alone, worker_pool.SECONDS = parser.parse_args().only, {}, 3600
    print(hardware())
    with worker_pool.WorkerPool(multiprocessing.get_context("spawn"), 2) as pair:
        pair.results(join)
        for batch_size, rounds in () if only == "balance" else ((32, 5), (512, 3)):
            results = pair.results(traffic, batch_size, rounds)[0]
            show(f"The reference net, batch {batch_size}", results, "DistributedDataParallel")
            alone[batch_size] = results["layerwise, each alone"][0]
        if alone:
            show_estimates(alone)
        if only != "traffic":
            fast, slow = pair.results(balance)
            slowdown = slow["each alone"][0] / fast["each alone"][0]
            show(f"{ARITHMETIC}, process 1 {slowdown:.1f} times slower", fast, "ratios=[1, 1]")


if __name__ == "__main__":
    main()
