"""Saving and resuming beside writing, reading and hashing: python -m benchmarks.saving

The baseline moves as many bytes through one small buffer, and syncs what it writes, as we do. For
reading there is a second one, which keeps the bytes in memory, as a resumed run must.
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import layerwise

from .contenders import REFERENCE, hardware, layerwise_loop, made_up_data

BLOCK = bytearray(os.urandom(2**20))


def write_and_hash(path, size):
    checksum = hashlib.sha256()
    with path.open("wb") as file:
        for _ in range(size // len(BLOCK)):
            checksum.update(BLOCK)
            file.write(BLOCK)
        file.flush()
        os.fsync(file.fileno())


def read_and_hash(path):
    checksum = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(BLOCK):
            checksum.update(memoryview(BLOCK)[:count])


def keep_and_hash(path):
    return hashlib.sha256(whole := path.read_bytes()), whole


def seconds(work, *args):
    started = time.perf_counter()
    kept = work(*args)  # So that freeing it is not timed.
    return time.perf_counter() - started, kept


def one_round(folder, data):
    """For each task: the bytes of its file, our seconds, and those of each baseline."""
    progress, model, plain = (folder / name for name in ("progress.pkl", "net.pkl", "plain"))
    update_starts = []

    def note_update(done):
        update_starts.append(time.perf_counter())
        return 1.0

    def run():
        saving = {"save_progress": progress, "save_every": 0, "resume": True}
        return layerwise_loop(REFERENCE, data, 32, schedule=note_update, **saving)

    def beside_writing(ours, path):
        plain.unlink(missing_ok=True)
        return (size := path.stat().st_size), ours, seconds(write_and_hash, plain, size)[0]

    def beside_reading(ours, path):
        baselines = [seconds(read, path)[0] for read in (read_and_hash, keep_and_hash)]
        return path.stat().st_size, ours, *baselines

    next(first := run())
    yield "saving progress", beside_writing(seconds(first.close)[0], progress)
    started = time.perf_counter()
    next(second := run())
    yield "resuming, up to the first update", beside_reading(update_starts[-1] - started, progress)
    second.close()
    net = layerwise.load(progress, "cpu")
    yield "saving a model", beside_writing(seconds(net.save, model)[0], model)
    yield "loading a model", beside_reading(seconds(layerwise.load, model, "cpu")[0], model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; it needs 7 GB")
    parser.add_argument("--rounds", type=int, default=5)
    args, found = parser.parse_args(), defaultdict(list)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            for name, figures in one_round(Path(folder), made_up_data(REFERENCE, 64)):
                found[name].append(figures)
    print(f"{hardware()}; our seconds, then each baseline's, with ours over it")
    for name, rounds in found.items():
        size, ours, *baselines = map(statistics.median, zip(*rounds, strict=True))
        ratios = "".join(f"{plain:8.2f} s{ours / plain:6.2f} x" for plain in baselines)
        print(f"{name:35}{size / 2**20:6,.0f} MiB{ours:8.2f} s{ratios}")


if __name__ == "__main__":
    main()
