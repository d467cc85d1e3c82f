"""Random jobs on the CPU, at the least budget and at twice that: python -m benchmarks.budget_sweep

It prints each job whose growth in memory that no file backs is over its budget, and the worst
ratio. Each run has a process of its own, forked from one that has only warmed up. It needs Linux.
"""

import argparse
import mmap
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerwise
from layerwise.optim.rules import RULES
from layerwise.system import host

MIB = 2**20
FORMS = "array", "tensor", "memmap", "hdf5", "dataset", "loader"
FORMS_OF_TABLES = "frame", "csr", "csc"


class Recurrent(nn.Module):
    def __init__(self, kind, inputs, size):
        super().__init__()
        self.inner = kind(inputs, size, batch_first=True)

    def forward(self, x):
        return self.inner(x)[0]


class Attention(nn.Module):
    def __init__(self, size, heads):
        super().__init__()
        self.inner = nn.MultiheadAttention(size, heads, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x)[0]


def random_net(draw):
    """A name, the shape of a row, and the hidden layers."""
    pick = draw.choice

    def dense(*sizes):
        activation = pick(["relu", "tanh", "prelu", "maxout:2", "relu+norm:z"])
        return {"size": pick(sizes), "activation": activation}

    def conv(form, *filters):
        more = {"border_mode": pick(["valid", "same"]), "stride": pick([1, 1, 2])}
        return {"form": form, "size": pick([1, 3, 16]), "filter_size": pick(filters), **more}

    def recurrent():
        return {"form": pick(["rnn", "gru", "lstm", "bidirectional"]), "size": pick([16, 128])}

    few, width, heads = pick([1, 3, 8]), pick([16, 32]), pick([2, 8])
    table = {"form": "embedding", "size": 32, "vocabulary": pick([100, 50000])}
    joining = {"form": "concat", "inputs": ["in", "hid2"]}
    nets = {
        "dense": lambda: ((pick([30, 1000]),), [dense(64, 1000) for _ in range(pick([1, 3]))]),
        "wide input": lambda: ((pick([20000, 100000]),), [dense(8, 32)]),
        "wide layer": lambda: ((8,), [(pick([50000, 400000]), "relu")]),
        "branches": lambda: ((500,), [dense(64, 700), dense(64, 700), joining, dense(64)]),
        "dense over time": lambda: ((pick([50, 1000]), 20), [dense(16, 128), "pool"]),
        "conv1": lambda: ((pick([2000, 20000]), few), [conv("conv1", 3, 31) for _ in "ab"]),
        "conv2": lambda: ((pick([32, 160]), 64, few), [conv("conv2", 1, 3, 5) for _ in "ab"]),
        "recurrent": lambda: ((pick([6, 16]), 200), [recurrent(), "pool"]),
        "embedding": lambda: ((pick([10, 300]),), [table, "flat", dense(32)]),
        "nn.Linear": lambda: ((800,), [nn.Sequential(nn.Linear(800, 900), nn.LayerNorm(900))]),
        "nn.Conv2d": lambda: (
            (few, 96, 96),
            [nn.Sequential(nn.Conv2d(few, 2, 5), nn.GroupNorm(1, 2), nn.MaxPool2d(4)), "flat"],
        ),
        "nn.ConvTranspose1d": lambda: (
            (few, 4000),
            [nn.ConvTranspose1d(few, pick([1, 4]), 9, stride=2), "flat"],
        ),
        "nn.LSTM": lambda: ((200, 8), [Recurrent(nn.LSTM, 8, 64), "pool"]),
        "nn.GRU": lambda: ((12, 8), [Recurrent(nn.GRU, 8, 256), "pool"]),
        "nn.MultiheadAttention": lambda: ((256, width), [Attention(width, heads), "pool"]),
        "nn.TransformerEncoderLayer": lambda: (
            (pick([64, 256]), width),
            [nn.TransformerEncoderLayer(width, heads, 64, pick([0, 0.1]), batch_first=True)],
        ),
    }
    name = pick(list(nets))
    row, hidden = nets[name]()
    return name, row, hidden + ["pool"] * (name in ("conv1", "conv2", "nn.TransformerEncoderLayer"))


@dataclass
class Job:
    net: str
    row: tuple
    hidden: list
    kind: str
    dtype: str
    form: str
    call: str
    options: dict
    saves: bool

    @classmethod
    def random(cls, seed):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        net, row, hidden = random_net(draw)
        is_table = len(row) == 1 and net != "embedding"
        options = {"batch_size": draw.choice([4, 16, 32]), "epochs": 1, "progress": False}
        extras = {"momentum": 0.9, "hidden_dropout": 0.1, "precision": "bf16"}
        options |= {name: value for name, value in extras.items() if draw.random() < 0.15}
        if net == "nn.LSTM":  # On a CPU without bf16, torch's own fails under autocast.
            options.pop("precision", None)
        call, dtype = draw.choice(["pretrain", "finetune", "predict"]), "float32"
        if "precision" not in options and draw.random() < 0.4:
            dtype = "float64"
        options["subalgo" if call == "pretrain" else "algo"] = draw.choice(list(RULES))
        if call == "pretrain":
            options["freeze"] = draw.random() < 0.4
        form = draw.choice(FORMS + FORMS_OF_TABLES * 2 * is_table)
        if call == "predict" and form in ("dataset", "loader"):
            form = "array"
        kind, saves = draw.choice(["Regressor", "Classifier"]), draw.random() < 0.4
        return cls(net, row, hidden, kind, dtype, form, call, options, saves and call != "predict")

    def __str__(self):
        options = {k: v for k, v in self.options.items() if k not in ("epochs", "progress")}
        how = "" if self.call == "predict" else f" {options}" + " with a file" * self.saves
        return f"{self.net} {self.row}, {self.dtype}, {self.form}, {self.call}{how}"

    def data(self, folder):
        """What the call takes first."""
        values, rows = np.random.default_rng(0), 3 * self.options["batch_size"] // 2
        x = values.random((rows, *self.row), np.float32)
        x = (100 * x).astype(int) if self.net == "embedding" else x
        y = values.integers(3, size=rows) if self.kind == "Classifier" else values.random((rows, 3))
        if self.form in ("dataset", "loader"):
            dataset = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
            return dataset if self.form == "dataset" else DataLoader(dataset, 2 * rows // 3)
        if self.form == "memmap":
            np.save(folder / "x.npy", x)
            x = np.load(folder / "x.npy", mmap_mode="r")
        elif self.form == "hdf5":
            x = h5py.File(folder / "x.h5", "w").create_dataset("x", data=x, chunks=True)
        elif self.form in ("csr", "csc"):
            x = sparse.csr_matrix(x * (x < 0.01)).asformat(self.form)
        elif self.form != "array":
            x = torch.from_numpy(x) if self.form == "tensor" else pd.DataFrame(x)
        return x if self.call == "predict" else (x, y)

    def work(self, folder, budget):
        """Make the data and the model, and return the call."""
        first = self.row[0] if len(self.row) == 1 else self.row
        net = getattr(layerwise, self.kind)(
            [first, *self.hidden, 3], device="cpu", dtype=self.dtype, memory_budget=budget
        )
        data, options = self.data(folder), self.options if self.call != "predict" else {}
        if self.saves:
            options = options | {"save_progress": folder / "progress.pkl"}
        return lambda: getattr(net, self.call)(data, **options)


def anonymous_bytes(pid):
    pages = Path(f"/proc/{pid}/statm").read_text().split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE


class Run(NamedTuple):
    """A call's peak growth and CPU time, and what it needs if it was refused."""

    grown_bytes: int
    seconds: float
    needed_bytes: int


def growth(prepare):
    """Call ``prepare()()`` in a forked process, and measure the second call."""
    shared = np.frombuffer(mmap.mmap(-1, 24))  # The baseline, the time and the need.

    def child():
        work = prepare()
        host.release_freed_memory()  # Or the work would reuse it unseen.
        shared[0], start = anonymous_bytes(os.getpid()), time.process_time()
        try:
            work()
        except layerwise.MemoryBudgetError as error:
            shared[2] = error.needed_bytes
        except Exception:
            traceback.print_exc(-3)
            os._exit(1)
        shared[1] = time.process_time() - start
        os._exit(0)

    process, peak = multiprocessing.get_context("fork").Process(target=child), 0
    process.start()
    while process.is_alive():
        if shared[0]:
            peak = max(peak, anonymous_bytes(process.pid) - shared[0])
        time.sleep(0.001)
    if process.exitcode:
        raise ChildProcessError(f"it ended with status {process.exitcode}")
    return Run(int(peak), shared[1], int(shared[2]))


def warm_up():
    """Load what any first call loads. With one thread, torch has no pool for a fork to lose."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    layerwise.Regressor([2, 2, 1], device="cpu").finetune(
        (np.ones((8, 2)), np.ones(8)), epochs=1, progress=False
    )


def measure(seed, budget):
    with tempfile.TemporaryDirectory() as folder:
        grown, _, needed = growth(lambda: Job.random(seed).work(Path(folder), budget))
    return grown, needed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 200), metavar=("FIRST", "END"))
    parser.add_argument("--verbose", action="store_true", help="print every job")
    arguments = parser.parse_args()
    warm_up()
    worst, failures = (0.0, 0), 0
    for seed in range(*arguments.seeds):
        try:
            least = measure(seed, 1)[1]
            for budget in least, 2 * least:
                grown, needed = measure(seed, budget)
                worst = max(worst, (grown / budget, seed))
                failures += bool(needed) or grown > budget
                if needed or grown > budget or arguments.verbose:
                    result = f"needed {needed / MIB:.1f}" if needed else f"grew {grown / MIB:.1f}"
                    print(f"{seed}: {result} of {budget / MIB:.1f} MiB: {Job.random(seed)}")
        except ChildProcessError as error:
            failures += 1
            print(f"{seed}: {error}: {Job.random(seed)}")
        sys.stdout.flush()
    print(f"{failures} failed. The worst growth is {worst[0]:.2f} of a budget, at seed {worst[1]}.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
