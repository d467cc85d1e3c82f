"""Train one net on several devices. Nothing in it is written for them but the ratios.

    python examples/several_devices.py
    torchrun --nproc-per-node=2 examples/several_devices.py --ratios 4 3

Stop it at any moment and start it again, with any number of processes: it resumes.
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np

import layerwise


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ratios", type=float, nargs="+", help="measured if not given")
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--output", type=Path, default=Path("output/several-devices"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    random = np.random.default_rng(0)  # Seeded, because every process needs the same data.
    x = random.standard_normal((20_000, 32), np.float32)
    y = np.sin(x @ random.normal(0, 0.2, (32, 8)))
    train, test = (x[:18_000], y[:18_000]), (x[18_000:], y[18_000:])

    net = layerwise.Regressor([32, args.width, args.width, 8])
    shared = {"batch_size": 1024, "learning_rate": 2 / args.width**1.25, "resume": True}
    shared["ratios"] = args.ratios or "auto"
    folder = args.output
    net.pretrain(
        train, 0.1, subalgo="adam", epochs=2, save_progress=folder / "pretrain.pkl", **shared
    )
    net.finetune(train, 0.1, "adam", epochs=3, save_progress=folder / "finetune.pkl", **shared)

    if os.environ.get("RANK", "0") == "0":  # All have the same model, so one report will do.
        net.save(folder / "net.pkl")
        print(f"R² on held-out rows: {net.score(*test):.3f}")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("layerwise").setLevel(logging.INFO)
    main()
