"""Kills runs from outside, at random moments: python -m benchmarks.kills --kills 1000

This process sends SIGKILL to its children, which train on the native path, and starts each run
again until it ends. Every run must end with the bits of an unbroken one, and leave no litter beside
its files, in its scratch and temporary folders, or in the cache of kernels. Some runs start with an
empty cache, and are killed while they compile. Needs a POSIX system and a C compiler.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import layerwise
from layerwise.backend.native import compiler
from layerwise.training.progress_file import ProgressFile
from layerwise.training.stage import StageTrainer

from . import victim
from .contenders import hardware
from .faults import EVERY_BATCH, PATIENCE_SECONDS, Failure, require, saved_epochs, strays

FUNCTIONS = {
    "compiling": (compiler, "_build"),
    "opening the file": (ProgressFile, "open"),
    "updating": (StageTrainer, "_train_batch"),
    "saving": (ProgressFile, "save"),
}
PHASES = "planning", "elsewhere", *FUNCTIONS
AIMS = "planning", "opening the file", "updating", "updating", "saving", "saving", "elsewhere"
KILLS_PER_RUN = 20
COLD_EVERY_RUNS = 5
COMPILE_KILLS_PER_RUN = 4


class Phases:
    """The child's side. It keeps its phase in shared memory, and tells the parent of each one."""

    def __init__(self, shared, pipe):
        self.shared, self.pipe = shared, pipe
        for phase, (owner, name) in FUNCTIONS.items():
            setattr(owner, name, self.marked(getattr(owner, name), phase))

    def marked(self, function, phase):
        @functools.wraps(function)
        def call(*arguments):
            is_planning = phase in ("compiling", "opening the file")
            self.set(phase)
            try:
                return function(*arguments)
            finally:
                self.set("planning" if is_planning else "elsewhere")

        return call

    def set(self, phase):
        self.shared.value = PHASES.index(phase)
        self.pipe.send(("phase", (phase, time.monotonic())))

    def enter(self, call):
        self.set("planning")

    def stop(self):
        self.set("elsewhere")


def attempt(pipe, shared, data, root, options):
    """Runs the job once, with all its folders in ``root``."""
    os.environ["LAYERWISE_CACHE_DIR"] = str(root / "cache")
    os.environ["TMPDIR"] = tempfile.tempdir = str(root / "temporary")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    warnings.filterwarnings("error", ".*(cannot be compiled|planned again)")
    options = options | {"compile": True, "scratch_dir": root / "scratch"}
    net = victim.train(data, root / "run", options, Phases(shared, pipe), lambda epoch: None)
    weights = b"".join(param.get_value().tobytes() for param in net.params)
    pipe.send(("result", (weights, [(row["train"], row["valid"]) for row in net.history])))


class Killer:
    """The parent's side. ``kills`` counts by the phase in which the child died."""

    def __init__(self, processes, root, seed=0):
        self.processes, self.root, self.random = processes, root, random.Random(seed)
        self.shared = processes.RawValue("i")
        self.kills, self.failures = collections.Counter(), []
        self.runs = self.cold_runs = self.left_files = 0
        victim.write_data(root / "data.h5")
        self.first = self.new_folders()
        heard = self.attempt(self.first, {"save_every": 1})
        require("result" in heard, "the unbroken run failed")
        self.unbroken = heard["result"]
        self.kernels = sorted(os.listdir(self.first / "cache"))
        require(self.kernels, "nothing was compiled")
        self.seconds = collections.defaultdict(list)
        for (phase, start), (_, end) in zip(heard["phases"], heard["phases"][1:], strict=False):
            self.seconds[phase].append(end - start)

    def new_folders(self):
        root = Path(tempfile.mkdtemp(dir=self.root))
        for name in "run", "scratch", "temporary", "cache":
            (root / name).mkdir(0o700)
        return root

    def attempt(self, root, options, aim=None):
        """What one process reported. It is killed at a random time after it enters ``aim``."""
        receiver, sender = self.processes.Pipe(duplex=False)
        arguments = sender, self.shared, self.root / "data.h5", root, options
        process = self.processes.Process(target=attempt, args=arguments)
        process.start()
        sender.close()
        heard, skipped = {"phases": []}, self.random.randrange(1 if aim == "compiling" else 3)
        with receiver:
            while receiver.poll(PATIENCE_SECONDS):
                try:
                    topic, value = receiver.recv()
                except EOFError:
                    break
                heard[topic] = value
                if topic == "phase":
                    heard["phases"].append(value)
                    if value[0] == aim and (skipped := skipped - 1) < 0:
                        time.sleep(self.random.uniform(0, statistics.mean(self.seconds[aim])))
                        break
            if "result" not in heard:
                process.kill()
            process.join(PATIENCE_SECONDS)
        process.kill()
        return heard | {"exit": process.exitcode, "was_aimed": skipped < 0}

    def kill(self, count):
        while (left := count - self.kills.total()) and len(self.failures) < 10:
            root, is_cold = self.new_folders(), self.runs % COLD_EVERY_RUNS == 0
            if not is_cold:
                shutil.copytree(self.first / "cache", root / "cache", dirs_exist_ok=True)
            aims = ["compiling"] * COMPILE_KILLS_PER_RUN * is_cold
            aims += self.random.choices(AIMS, k=KILLS_PER_RUN - len(aims))
            offload = {"offload": "disk", "offload_weights": "disk"} if self.runs % 2 else {}
            self.runs, self.cold_runs = self.runs + 1, self.cold_runs + is_cold
            try:
                self.run(root, offload, aims[:left])
            except (Failure, layerwise.CheckpointError) as failure:
                self.failures.append(f"run {self.runs}: {failure}")
            shutil.rmtree(root, ignore_errors=True)

    def run(self, root, options, aims):
        """One job from its start to its end, in as many processes as that takes."""
        saved = 0
        for aim in *aims, None:
            every = self.random.choice([EVERY_BATCH, EVERY_BATCH, 1]) if aim else 1
            heard = self.attempt(root, options | {"save_every": every}, aim)
            before, saved = saved, saved_epochs(root / "run")
            require(saved >= before, "saved epochs were lost")
            require(not os.listdir(root / "scratch"), "there is litter in scratch_dir")
            if heard["exit"] == 0:
                break
            is_ours = heard["exit"] == -signal.SIGKILL and heard["was_aimed"]
            require(is_ours, f"it failed or hung, with exit {heard['exit']}")
            self.kills[PHASES[self.shared.value]] += 1
            self.left_files += any(name.endswith(".partial") for name in strays(root / "run"))
        if "result" not in heard:  # It ended before the kill, which had stopped us listening.
            heard = self.attempt(root, options)
        require(heard.get("result") == self.unbroken, "the weights or losses differ")
        require(not (found := strays(root / "run")), f"it left {found} beside its files")
        require(not (found := os.listdir(root / "temporary")), f"it left temporary files {found}")
        found = sorted(os.listdir(root / "cache"))
        require(found == self.kernels, f"the cache holds {found}")


def show(killer):
    print(f"{'where the kills landed':24}{'kills':>6}")
    for phase in PHASES:
        print(f"{phase:24}{killer.kills[phase]:6}")
    print(f"{killer.kills.total()} kills; after {killer.left_files} a half-written file lay there")
    runs = f"{killer.runs} runs, {killer.cold_runs} of them from an empty cache"
    print(f"{runs}; {len(killer.failures)} failures", *killer.failures, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([victim.__name__, "benchmarks.faults"])
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        killer = Killer(processes, Path(root), arguments.seed)
        ready = time.monotonic()
        killer.kill(arguments.kills)
    print(f"{hardware()}; {ready - started:.0f} s to start, {time.monotonic() - ready:.0f} s since")
    show(killer)
    sys.exit(bool(killer.failures))


if __name__ == "__main__":
    main()
