"""Kills, interrupts and starves runs at random: python -m benchmarks.faults

After each fault the same script runs again in a new process. It must find whole files, repeat no
saved epoch, leave no litter, and end with the bits of an unbroken run. The seed decides where the
kills aim, and timing the instruction that they hit. Needs a POSIX system.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import layerwise

from . import victim
from .contenders import hardware
from .victim import EPOCHS, FILES, STAGES, Kill, Shortage

SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGINT
PHASES = "opening", "updating", "validating", "saving"
EVERY_BATCH = 1e-9
WORDS = {"full disk": "the disk is full", "file size limit": "too large"}
PATIENCE_SECONDS = 120


class Failure(Exception):
    pass


def require(holds, otherwise):
    if not holds:
        raise Failure(otherwise)


@dataclass
class Tally:
    """``kills`` are by stage, phase, signal and whether offload was on."""

    kills: list = field(default_factory=list)
    shortages: list = field(default_factory=list)
    half_written: int = 0
    runs: int = 0
    failures: list = field(default_factory=list)


class ModuleRunner:
    """``prepare`` is called in each process before it trains: a way to break the library."""

    def __init__(self, processes, root, seed=0, prepare=None):
        self.processes, self.root, self.prepare = processes, root, prepare
        self.random, self.tally = random.Random(seed), Tally()
        victim.write_data(root / "data.h5")
        self.unbroken = self.attempt(None, {})
        # Or a stage would end on earlier weights, and hide what went wrong after them.
        require(all(is_best for *_, is_best in self.unbroken["losses"]), "an epoch did not help")

    def attempt(self, folder, options, fault=None):
        """What one process reported, by topic."""
        receiver, sender = self.processes.Pipe(duplex=False)
        arguments = sender, self.root / "data.h5", folder, options, fault, self.prepare
        process = self.processes.Process(target=victim.attempt, args=arguments)
        process.start()
        sender.close()
        heard = {"epochs": []}
        with receiver:
            while receiver.poll(PATIENCE_SECONDS):
                try:
                    topic, value = receiver.recv()
                except EOFError:
                    process.join(PATIENCE_SECONDS)
                    break
                heard[topic] = value
                heard["epochs"] += [value] if topic == "epoch" else []
        if process.is_alive():
            process.kill()
            raise Failure("the process hung")
        return heard | {"exit": process.exitcode}

    def kill(self, count):
        """Each run is killed once for each stage. 96 kills aim at every combination."""
        ticks = self.attempt(Path(tempfile.mkdtemp(dir=self.root)), {"save_every": 1})["ticks"]
        decks = collections.defaultdict(self.deck)
        for number in range(count):  # More than enough, unless the kills miss.
            if not (left := count - len(self.tally.kills)):
                return
            offload, kills = bool(number % 2), []
            for stage in STAGES[:left]:
                phase, sent = next(decks[stage, offload])
                place = stage.split()[0] if phase == "opening" else stage, phase
                kills.append(Kill(sent, *place, int(self.random.random() * 0.8 * ticks[place])))
            self.run(kills, offload)
        if len(self.tally.kills) < count:
            self.tally.failures.append(f"only {len(self.tally.kills)} of {count} kills landed")

    def deck(self):
        cards = list(itertools.product(PHASES, SIGNALS))
        return itertools.cycle(self.random.sample(cards, len(cards)))

    def starve(self, count):
        cases = itertools.cycle(itertools.product((False, True), victim.SHORTAGES))
        for offload, kind in itertools.islice(cases, count):
            # A stage's last epoch, so that there is a previous file from within that stage.
            epoch = EPOCHS * self.random.randint(1, len(STAGES))
            room = self.random.randrange(victim.MIN_FILE_BYTES)
            self.run([Shortage(kind, epoch, room)], offload)

    def run(self, faults, offload):
        """One job from its start to its end, in as many processes as that takes."""
        self.tally.runs += 1
        folder, scratch = (Path(tempfile.mkdtemp(dir=self.root)) for _ in range(2))
        options = {"offload": "disk", "offload_weights": "disk"} if offload else {}
        options["scratch_dir"] = scratch
        try:
            for fault in [*faults, None]:
                heard = self.checked_attempt(folder, options, fault)
                require(not os.listdir(scratch), "there is litter in scratch_dir")
            require(heard["exit"] == 0 and "weights" in heard, f"the last attempt gave {heard}")
            require(sorted(os.listdir(folder)) == sorted(FILES), "there is litter beside the files")
            for topic in "weights", "losses":
                require(heard[topic] == self.unbroken[topic], f"the {topic} differ")
        except (Failure, layerwise.CheckpointError) as failure:
            self.tally.failures.append(f"{failure}, with offload={offload} and {faults}")

    def checked_attempt(self, folder, options, fault):
        saved, litter = saved_epochs(folder), strays(folder)
        heard = self.attempt(folder, options | {"save_every": self.save_every(fault)}, fault)
        require(heard["epochs"][:1] in ([], [saved + 1]), f"it did not go on after epoch {saved}")
        now_saved, new_litter = saved_epochs(folder), strays(folder) - litter
        require(now_saved >= saved, "saved epochs were lost")
        was_killed = heard["exit"] == -signal.SIGKILL
        partial = {name for name in new_litter if not name.endswith(".lock")}
        require(len(partial) <= was_killed, f"it left {partial}")
        require(heard["exit"] < 0 or not new_litter, f"it left {new_litter}")
        self.tally.half_written += len(partial)
        if isinstance(fault, Shortage):
            error = heard.get("error", "no error")
            require(error.startswith("CheckpointError") and WORDS[fault.kind] in error, error)
            require(heard["files"] == victim.digests(folder) != {}, "the previous file changed")
            self.tally.shortages.append(fault.kind)
            return heard
        require("error" not in heard, heard.get("error"))
        if "landed" in heard:
            self.tally.kills.append((*heard["landed"], fault.number.name, "offload" in options))
            expected = victim.INTERRUPTED if fault.number == signal.SIGINT else -fault.number
            require(heard["exit"] == expected, f"{fault.number.name} gave exit {heard['exit']}")
            # Before the first update and between two calls, there is nothing to save.
            if not was_killed and heard["landed"][1] in ("updating", "validating", "saving"):
                require(now_saved >= heard.get("epoch", 0), "the signal did not save the run")
        else:
            require(heard["exit"] == 0, f"it ended with exit {heard['exit']}")
        return heard

    def save_every(self, fault):
        if not isinstance(fault, Kill):
            return 1
        return self.random.choice([EVERY_BATCH, 1] + [0] * (fault.phase != "saving"))


def saved_epochs(folder):
    """Raises ``CheckpointError`` if a file cannot be read."""
    files = [folder / name for name in FILES if (folder / name).exists()]
    return max((len(layerwise.load(file, "cpu").history) for file in files), default=0)


def strays(folder):
    return set(os.listdir(folder)) - set(FILES)


def show(tally):
    print(f"{'where the kills landed':26}", *(f"{sent.name:>9}" for sent in SIGNALS), "  offload")
    for place in sorted({kill[:2] for kill in tally.kills}):
        here = [kill[2:] for kill in tally.kills if kill[:2] == place]
        counts = (sum(name == sent.name for name, _ in here) for sent in SIGNALS)
        offloaded = sum(offload for _, offload in here)
        print(f"{place[0]:13}{place[1]:13}", *(f"{n:9}" for n in (*counts, offloaded)))
    print(f"{len(tally.kills)} kills, of which {tally.half_written} left a half-written file")
    for kind, count in collections.Counter(tally.shortages).items():
        print(f"{kind}: {count} times")
    print(f"{tally.runs} runs, {len(tally.failures)} failures", *tally.failures, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--shortages", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([victim.__name__])
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        harness = ModuleRunner(processes, Path(root), arguments.seed)
        harness.kill(arguments.kills)
        harness.starve(arguments.shortages)
    print(f"{hardware()}; {time.monotonic() - started:.0f} s")
    show(harness.tally)
    sys.exit(bool(harness.tally.failures))


if __name__ == "__main__":
    main()
