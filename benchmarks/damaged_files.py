"""Loads damaged files under a cap on memory and time: python -m benchmarks.damaged_files

A file of our own with changed bytes must be refused. A theanets pickle has no checksum, and a
forged header has a correct one, so those may also give a model, which must then predict, save and
resume. Nothing may crash, hang or run code. Needs Linux.
"""

import argparse
import codecs
import collections
import io
import multiprocessing
import resource
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

import layerwise
from tests.checkpoint.test_old_formats import new_regressor, pretraining

from . import damage
from .contenders import hardware
from .peak_memory import resident_bytes

MIB = 2**20
MEMORY_CAP = 1024 * MIB
BUDGET = 256 * MIB
SECONDS_CAP = 10
STARTING_SECONDS = 120

REFUSED, WORKED, TOO_LARGE = "CheckpointError", "a working model", "MemoryBudgetError"
ALLOWED = {
    "own format": {REFUSED},
    "theanets": {REFUSED, WORKED},
    # A header can describe a sound model whose rows are too long for the budget.
    "forged header": {REFUSED, WORKED, TOO_LARGE},
    "forged, resumed": {REFUSED, WORKED},
}
_RUNS_CODE = (
    *("exec", "compile", "import", "pickle.find_class", "marshal.loads", "ctypes.", "socket."),
    *("os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "subprocess."),
)


@dataclass
class Tally:
    outcomes: collections.Counter = field(default_factory=collections.Counter)
    failures: list = field(default_factory=list)
    slowest: tuple = 0.0, 0  # Its seconds, and its number.
    growth_bytes: int = 0

    def add(self, seed, number, family, outcome):
        if outcome not in ALLOWED[family]:
            description = damage.case(seed, number).description
            self.failures.append(f"case {number}, {family}, {description}: {outcome}")
            outcome = "failed"
        self.outcomes[family, outcome] += 1


def load(content):
    return layerwise.load(io.BytesIO(content), "cpu", BUDGET)


class Examiner:
    """Lives in the capped process, which its audit hook never leaves."""

    def __init__(self, loader, path):
        self.loader, self.path, self.events = loader, path, []
        sys.addaudithook(self._audit)

    def _audit(self, event, arguments):
        if event.startswith(_RUNS_CODE):
            self.events.append(f"{event} {arguments[:1]!a:.80}")

    def outcome(self, action, content):
        try:
            return action(content) or WORKED
        except layerwise.CheckpointError:
            return REFUSED
        except layerwise.MemoryBudgetError:
            return TOO_LARGE
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            return f"{error!a:.150} in {Path(where.filename).name}:{where.lineno}"

    def loading(self, content):
        self.events.clear()
        nets = []
        outcome = self.outcome(lambda content: nets.append(self.loader(content)), content)
        if self.events:
            return f"it ran code ({self.events[0]})"
        if nets and (used := self.outcome(use, nets[0])) != WORKED:
            return f"it loaded, but then gave {used}"
        return outcome

    def resuming(self, content):
        self.path.write_bytes(content)
        return self.outcome(self._resume, content)

    def _resume(self, content):
        net = new_regressor()
        list(pretraining(net, self.path))
        use(net)


def use(net):
    """Changed weights may be NaN, so only the shape is judged."""
    x = np.zeros((2, *(size or 8 for size in net.layers[0].output_shape)), np.float32)
    if columns := net._state.preprocessor.columns:
        x = np.full((2, len(columns)), None)
    outputs = net.feed_forward(x)  # A net whose pretraining was stopped refuses to predict.
    assert len(outputs[net.layers[-1].out]) == 2
    net.save(file := io.BytesIO())
    assert len(load(file.getvalue()).params) == len(net.params)


def examine(pipe, seed, numbers, loader, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    examiner = Examiner(loader, Path(folder) / "progress.pkl")
    # Whole files must pass, and what they import on first use is then not held against others.
    for file in damage.OWN + damage.THEANETS:
        load(file.read_bytes())
    codecs.lookup("raw-unicode-escape")
    assert examiner.resuming(damage.PROGRESS[-1].read_bytes()) == WORKED
    cap, baseline = resident_bytes("VmSize") + MEMORY_CAP, resident_bytes("VmRSS")
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    pipe.send("ready")
    for number in numbers:
        case, started = damage.case(seed, number), time.perf_counter()
        outcomes = {case.family: examiner.loading(case.content)}
        if case.is_resumable:
            outcomes["forged, resumed"] = examiner.resuming(case.content)
        pipe.send((outcomes, time.perf_counter() - started, resident_bytes("VmHWM") - baseline))


def survey(processes, numbers, seed=0, loader=load, seconds_cap=SECONDS_CAP):
    """A process that dies or hangs is charged with its case, and another takes the rest."""
    tally, left = Tally(), collections.deque(numbers)
    while left:
        receiver, sender = processes.Pipe(duplex=False)
        with receiver, tempfile.TemporaryDirectory() as folder:
            arguments = sender, seed, list(left), loader, folder
            process = processes.Process(target=examine, args=arguments)
            process.start()
            sender.close()
            try:
                if _next(receiver, STARTING_SECONDS) != "ready":
                    raise RuntimeError("the whole files could not be loaded")
                _collect(receiver, seed, left, tally, seconds_cap)
            finally:
                process.kill()
                process.join()
    return tally


def _next(receiver, seconds):
    try:
        return receiver.recv() if receiver.poll(seconds) else "it hung"
    except EOFError:
        return "it crashed"


def _collect(receiver, seed, left, tally, seconds_cap):
    while left:
        number, message = left.popleft(), _next(receiver, seconds_cap)
        if isinstance(message, str):
            tally.add(seed, number, damage.case(seed, number).family, message)
            return
        outcomes, seconds, growth = message
        for family, outcome in outcomes.items():
            tally.add(seed, number, family, outcome)
        tally.slowest = max(tally.slowest, (seconds, number))
        tally.growth_bytes = max(tally.growth_bytes, growth)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--seed", type=int, default=0)
    arguments, started = parser.parse_args(), time.monotonic()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["layerwise"])
    numbers = range(arguments.first, arguments.first + arguments.files)
    tally = survey(processes, numbers, arguments.seed)
    print(f"{hardware()}; {time.monotonic() - started:.0f} s")
    columns = REFUSED, WORKED, TOO_LARGE, "failed"
    print(" " * 16, *(f"{column:>18}" for column in columns))
    for family in ALLOWED:
        print(f"{family:16}", *(f"{tally.outcomes[family, column]:18,}" for column in columns))
    print(
        f"slowest: {tally.slowest[0]:.2f} s of {SECONDS_CAP}, for "
        f"{damage.case(arguments.seed, tally.slowest[1]).description}",
        f"growth of the process: {tally.growth_bytes / MIB:,.0f} MiB of {MEMORY_CAP // MIB:,}",
        *tally.failures,
        sep="\n",
    )
    sys.exit(bool(tally.failures))


if __name__ == "__main__":
    main()
