"""Whole jobs under small budgets, planned beside measured: python -m benchmarks.budgets

Each job runs in a process of its own. The cards are simulated; the CPU jobs need Linux.
"""

import argparse
import gc
import tempfile
import threading
import time
import warnings
from pathlib import Path

import layerwise
from layerwise.system import limits
from tests import simulated_card

from .contenders import LEARNING_RATE, MOMENTUM, REFERENCE, hardware, made_up_data
from .peak_memory import in_new_process

MIB = 2**20
BILLION = [8192, 16384, 16384, 16384, 16384, 8192]
OPTIONS = {"learning_rate": LEARNING_RATE, "momentum": MOMENTUM, "epochs": 1, "progress": False}


class Interrupted(Exception):
    pass


def interrupt(row):
    raise Interrupted


def whole_job(folder, device, batch_size, budget=None):
    """Pretrain, finetune, stop, resume on a new model, save, load and predict."""
    train, valid = made_up_data(REFERENCE, batch_size), made_up_data(REFERENCE, 64)

    def script(callback):
        net = layerwise.Regressor(REFERENCE, device=device, memory_budget=budget)
        shared = OPTIONS | {"batch_size": batch_size, "resume": True}
        peak = max(
            net.plan(algo, valid=True, **shared | {"resume": False}).peak_bytes
            for algo in ("layerwise", "rmsprop")
        )
        net.pretrain(train, valid, save_progress=folder / "pretrain.pkl", **shared)
        shared |= {"epochs": 2, "callback": callback}
        net.finetune(train, valid, save_progress=folder / "finetune.pkl", **shared)
        assert len(net.history) == 7
        net.save(folder / "net.pkl")
        return peak

    try:
        script(interrupt)
    except Interrupted:
        gc.collect()
    planned = script(None)
    layerwise.load(folder / "net.pkl", device, budget).predict(valid[0])
    return planned


def frozen(folder, device):
    net = layerwise.Regressor(REFERENCE, device=device)
    plan = net.plan("layerwise", rows=96, freeze=True, **OPTIONS)
    assert all(stage.layout.placement.weights == "device" for stage in plan.stages)
    net.pretrain(made_up_data(REFERENCE, 96), freeze=True, **OPTIONS)
    return plan.peak_bytes


def billion(folder, device, budget):
    net = layerwise.Regressor(BILLION, device=device, memory_budget=budget)
    plan = net.plan(rows=128, valid=True, **OPTIONS)
    net.finetune(made_up_data(BILLION, 128), made_up_data(BILLION, 32), **OPTIONS)
    row = net.history[-1]
    size = sum(param.shape[0] * param.shape[-1] for param in net.params[::2])
    print(
        f"  {size:,} weights, {plan.scratch_bytes / 2**30:.1f} GiB of scratch: {row['updates']} "
        f"updates and two validations in {row['seconds']:.0f} s"
    )
    return plan.peak_bytes


class AnonymousPeak(threading.Thread):
    """Samples the growth of the process's memory that no file backs, every millisecond."""

    def __init__(self):
        super().__init__(daemon=True)
        self.baseline, self.peak = limits.anonymous_bytes(), 0
        self.start()

    def run(self):
        while True:
            self.peak = max(self.peak, limits.anonymous_bytes() - self.baseline)
            time.sleep(0.001)


def measure(job, card_bytes, arguments):
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    card = simulated_card.install(card_bytes) if card_bytes else None
    sampler = None if card else AnonymousPeak()
    gc.disable()
    with tempfile.TemporaryDirectory() as folder:
        planned = job(Path(folder), "card" if card else "cpu", *arguments)
    return planned, card.max_memory_allocated() if card else sampler.peak


JOBS = {
    "card-1024": ("1,024 MiB card, whole job at batch 4096", whole_job, 1024 * MIB, [4096]),
    "card-384": ("384 MiB card, freeze=True", frozen, 384 * MIB, []),
    "card-128": ("128 MiB card, whole job at batch 32", whole_job, 128 * MIB, [32]),
    "cpu-1024": ("CPU, 1GiB, whole job at batch 32", whole_job, None, [32, "1GiB"]),
    "cpu-128": ("CPU, 128MiB, whole job at batch 32", whole_job, None, [32, "128MiB"]),
    "billion": ("CPU, 2GiB, a billion parameters", billion, None, ["2GiB"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS)[:-1])
    print(hardware())
    for name in parser.parse_args().jobs:
        title, *job = JOBS[name]
        planned, measured = in_new_process(measure, *job)
        print(
            f"{title:44}planned {planned / MIB:7,.1f} MiB, measured {measured / MIB:7,.1f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
