"""Trains and predicts on a large CSV file under a budget, beside ``pandas.read_csv``.

    python -m benchmarks.large_table --size 2GB

Each step runs in a process of its own, on a file of that size and on a tenth of it. It prints the
seconds and the peak of anonymous memory, in all and above that of the imports. It needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd

from layerwise.cli import main as command
from layerwise.options.checks import size_in_bytes
from layerwise.system.limits import anonymous_bytes

BLOCK_ROWS = 50_000
STEPS = "pandas", "train", "predict"


def write_table(path: Path, size: int) -> int:
    """Write numbers with gaps, categories and a date, and return the number of rows."""
    random, rows = np.random.default_rng(0), 0
    days = pd.date_range("2020-01-01", periods=1000).strftime("%Y-%m-%d")
    with path.open("w", newline="") as file:
        while file.tell() < size:
            x = random.normal(size=(BLOCK_ROWS, 10)).round(4)
            shop = random.integers(0, 30, BLOCK_ROWS)
            block = pd.DataFrame(x).add_prefix("x")
            block["shop"] = np.char.add("shop ", shop.astype(str))
            block["sold"] = random.choice(days, BLOCK_ROWS)
            block["y"] = (x[:, 0] * x[:, 1] + shop % 3).round(4)
            block.loc[::50, "x9"] = None
            block.to_csv(file, index=False, header=not rows)
            rows += BLOCK_ROWS
    return rows


def run_step(step: str, budget: str) -> None:
    """Run a step on ``t.csv`` in the working folder, and print its figures as JSON."""
    samples, done = [anonymous_bytes()] * 2, threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples[1] = max(samples[1], anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    shared, start = f"--memory-budget {budget} --device cpu", time.perf_counter()
    one_pass = "--epochs 1 --valid 0.02 --batch-size 1024"
    lines = {
        "train": f"train t.csv --target y {one_pass} --output net.pkl",
        "predict": "predict net.pkl --x t.csv --output y.csv",
    }
    if step == "pandas":
        pd.read_csv("t.csv")
    elif status := command(f"{lines[step]} {shared}".split()):
        sys.exit(status)
    done.set()
    print(json.dumps([time.perf_counter() - start, *samples]))


def measure(size: int, budget: str, folder: str | None) -> dict[str, float]:
    """Print a line for each step on a file of this size, and return the seconds of each."""
    seconds = {}
    root = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    with tempfile.TemporaryDirectory(dir=folder) as own:
        rows = write_table(path := Path(own, "t.csv"), size)
        print(f"{path.stat().st_size / 1e6:,.0f} MB, {rows:,} rows", flush=True)
        for step in STEPS:
            words = [sys.executable, "-m", __spec__.name, "--step", step, "--budget", budget]
            done = subprocess.run(
                words, cwd=own, env=os.environ | root, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(f"{step} failed: {done.stderr}")
            *said, figures = done.stdout.splitlines()
            seconds[step], before, peak = json.loads(figures)
            memory = f"peak {peak / 2**20:6,.0f} MiB, growth {(peak - before) / 2**20:6,.0f} MiB"
            print(f"  {step:8} {seconds[step]:7.1f} s, {memory}  {' '.join(said)}", flush=True)
        with Path(own, "y.csv").open() as predictions:
            assert sum(1 for _ in predictions) == rows + 1
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="200MB")
    parser.add_argument("--budget", default="512MiB")
    parser.add_argument("--folder", help="where the file is written")
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.step:
        run_step(given.step, given.budget)
        return
    size = size_in_bytes(given.size)
    small, large = (measure(each, given.budget, given.folder) for each in (size // 10, size))
    print("Ratio of the times:", ", ".join(f"{x} {large[x] / small[x]:.1f}" for x in STEPS))


if __name__ == "__main__":
    main()
