"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf 2017) for the examples beside this file."""

import argparse
import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")
FILES = [
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
WHERE = (
    "Install Debian's or Ubuntu's dataset-fashion-mnist, or download the four files from "
    "https://github.com/zalandoresearch/fashion-mnist (data/fashion) and give their folder."
)


def parser(description):
    result = argparse.ArgumentParser(description=description, epilog=WHERE)
    result.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    return result


def load(folder):
    """Training, validation and test pairs of (rows, 784) pixels from 0 to 1, and labels."""
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise SystemExit(f"{folder} has no {missing[0]}. {WHERE}")
    x, y, test_x, test_y = (_read(folder / name) for name in FILES)
    x, test_x = (pixels.reshape(-1, 784) / np.float32(255) for pixels in (x, test_x))
    kept = len(x) - len(x) // 12
    return (x[:kept], y[:kept]), (x[kept:], y[kept:]), (test_x, test_y)


def _read(path):
    """After four bytes, the last of which counts the axes, each axis has four for its length."""
    raw = gzip.decompress(path.read_bytes())
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3])
