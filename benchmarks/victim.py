"""The job that ``benchmarks.faults`` mistreats, and the faults, which strike in its process.

A timer looks at the stack a few thousand times a second and sends the signal itself, so a kill
lands on an arbitrary instruction, and it is known exactly where.
"""

import collections
import errno
import hashlib
import io
import logging
import os
import re
import resource
import signal
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import torch

import layerwise
from layerwise.data.loading import slabs
from layerwise.data.sources import readers
from layerwise.training.progress_file import ProgressFile
from layerwise.training.stage import StageTrainer

LAYERS = [12, 48, 40, 32, 4]
EPOCHS = 2
STAGES = "pretrain 1", "pretrain 2", "pretrain 3", "finetune 1"
FILES = "pretrain.pkl", "finetune.pkl"
MIN_FILE_BYTES = 4 * 48 * 40
INTERRUPTED = 130

_PHASES = {
    StageTrainer._train_batch.__code__: "updating",
    StageTrainer._validate.__code__: "validating",
    ProgressFile.save.__code__: "saving",
}
_TICK_SECONDS = 0.0004


@dataclass(frozen=True)
class Kill:
    """Sent after so many ``ticks`` in that place, or else as soon as the stage is over."""

    number: signal.Signals
    stage: str
    phase: str
    ticks: int


@dataclass(frozen=True)
class Shortage:
    """From the end of this epoch of the whole job, a file cannot grow past ``room`` bytes."""

    kind: str
    epoch: int
    room: int


def write_data(path):
    x = np.random.default_rng(0).normal(size=(150, LAYERS[0])).astype(np.float32)
    y = np.tanh(x[:, :4] + x[:, 4:8])
    with h5py.File(path, "w") as file:
        for name, values in {"x": x[:110], "y": y[:110], "vx": x[110:], "vy": y[110:]}.items():
            file.create_dataset(name, data=values, chunks=(16, values.shape[1]), compression="gzip")


def digests(folder):
    files = (folder / name for name in FILES)
    return {f.name: hashlib.sha256(f.read_bytes()).hexdigest() for f in files if f.exists()}


class Sniper(logging.Handler):
    """Follows the stages in the log and the phases on the stack, and counts ticks in each."""

    def __init__(self, kill, report):
        super().__init__()
        self.kill, self.report = kill, report
        self.ticks = collections.Counter()
        self.enter("pretrain")
        logging.getLogger("layerwise").setLevel(logging.INFO)
        logging.getLogger("layerwise").addHandler(self)
        signal.signal(signal.SIGALRM, self.tick)
        sys.unraisablehook = self.try_again
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS)

    def enter(self, call):
        self.call, self.stage = call, None

    def emit(self, record):
        if begun := re.match(r"stage (\d+)/\d+: training", record.getMessage()):
            self.stage = f"{self.call} {begun[1]}"

    def try_again(self, unraisable):
        """Python drops a ``KeyboardInterrupt`` that lands in a finalizer."""
        if unraisable.exc_type is KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS)
        else:
            sys.__unraisablehook__(unraisable)

    def tick(self, number, frame):
        while frame and frame.f_code not in _PHASES:
            frame = frame.f_back
        phase = _PHASES[frame.f_code] if frame else "elsewhere"
        place = (self.stage, phase) if self.stage else (self.call, "opening")
        self.ticks[place] += 1
        if self.kill and self.is_due():
            self.report("landed", place)
            os.kill(os.getpid(), self.kill.number)
        else:
            signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS)

    def is_due(self):
        kill = self.kill
        if self.ticks[kill.stage, kill.phase] > kill.ticks:
            return True
        if kill.phase == "opening":
            return self.call == kill.stage and self.stage is not None
        return self.stage in STAGES[STAGES.index(kill.stage) + 1 :]

    def stop(self):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)


def limit_file_size(room):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def fill_disk(room):
    """Imitated, since a real small disk takes a mount. Writes stop short, and then fail."""

    class OnFullDisk(io.FileIO):
        def write(self, data):
            if self.tell() >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(data[: room - self.tell()])

    def open_file(path, mode="r", *rest, **more):
        if mode == "wb":
            return io.BufferedWriter(OnFullDisk(path, mode))
        return usual(path, mode, *rest, **more)

    usual, Path.open = Path.open, open_file


SHORTAGES = {"full disk": fill_disk, "file size limit": limit_file_size}


def train(data, folder, options, sniper, after_epoch):
    """The script of a user who expects to be interrupted."""
    net = layerwise.Regressor(LAYERS, device="cpu", standardize=True)
    options = options | {"epochs": EPOCHS, "learning_rate": 0.0005, "momentum": 0.5}
    options |= {"hidden_dropout": 0.2, "shuffle": True, "micro_batch": 16, "progress": False}
    options["prefetch"] = True
    options["callback"] = lambda row: after_epoch(len(net.history))
    with h5py.File(data) as file:
        for call, name in zip((net.pretrain, net.finetune), FILES, strict=True):
            sniper.enter(call.__name__)
            saving = {"save_progress": folder / name, "resume": True} if folder else {}
            call((file["x"], file["y"]), (file["vx"], file["vy"]), **options, **saving)
        sniper.stop()
    return net


def attempt(pipe, data, folder, options, fault, prepare):
    """Runs the job once, and sends pairs of a topic and a value through ``pipe``."""

    def report(*message):
        pipe.send(message)

    def after_epoch(epoch):
        report("epoch", epoch)
        if isinstance(fault, Shortage) and epoch == fault.epoch:
            report("files", digests(folder))
            SHORTAGES[fault.kind](fault.room)

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # So few updates learn little.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    # So that this small file is shuffled as a large one is: in windows, loaded by a thread.
    slabs.WINDOW_BYTES, slabs.MIN_SLABS, readers.MIN_SLAB_BYTES = 1, 2, 1
    if prepare:
        prepare()
    try:
        sniper = Sniper(fault if isinstance(fault, Kill) else None, report)
        net = train(data, folder, options, sniper, after_epoch)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except layerwise.Error as error:
        sniper.stop()
        report("error", f"{type(error).__name__}: {error}")
        return
    report("ticks", sniper.ticks)
    report("weights", b"".join(param.get_value().tobytes() for param in net.params))
    report("losses", [(row["train"], row["valid"], row["best"]) for row in net.history])
