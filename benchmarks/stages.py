"""Stages and then finetuning, beside finetuning alone for as long: python -m benchmarks.stages

It gives validation losses, as medians over the seeds. It needs what ``time_to_error`` does.
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict

import layerwise

from .contenders import REFERENCE, hardware
from .time_to_error import fashion, speech

# The data, the layers, the updates of the last stage, rmsprop's rate, and the number of seeds.
CASES = {
    "fashion": (fashion, [784, *[256] * 4, 10], 1500, 1e-3, 3),
    "fashion, deep": (fashion, [784, *[(64, "logistic")] * 8, 10], 1000, 3e-3, 3),
    "speech": (speech, [8192, 1024, 512, 512, 1025], 500, 1e-4, 3),
    "speech, reference": (speech, REFERENCE, 200, 3e-5, 1),
}
SHARED = {"epochs": 1, "schedule": "cosine", "keep_best": False, "progress": False}


def trained(data, layers, seed, *calls):
    """Return the seconds of these calls, and the validation loss after them."""
    train, valid = data()
    kind = layerwise.Classifier if train[1].dtype.kind == "i" else layerwise.Regressor
    net, started = kind(layers, rng=seed, device="cpu"), time.perf_counter()
    for options in calls:
        net.finetune(train, [part[:1] for part in valid], **SHARED | options)
    return time.perf_counter() - started, net.evaluate(valid)["loss"]


def compared(data, layers, updates, rate, seed):
    """Yield each way's name, seconds and loss. The last stage has most of the updates."""
    earlier = [{"train_batches": updates // 6}] * (len(layers) - 3)
    stages = {"algo": "layerwise", "subalgo": "whitened", "stage_options": earlier}
    ending = {"algo": "rmsprop", "learning_rate": rate / 10, "train_batches": updates // 6}
    seconds, loss = trained(data, layers, seed, stages | {"train_batches": updates}, ending)
    yield "whitened stages, then rmsprop", seconds, loss
    for rule in {"algo": "whitened"}, {"algo": "rmsprop", "learning_rate": rate}:
        few, more = (updates // 10, updates // 4) if layers is not REFERENCE else (2, 12)
        short, long = (
            trained(data, layers, seed, rule | {"train_batches": n})[0] for n in (few, more)
        )
        count = round(few + (seconds - short) * (more - few) / (long - short))
        yield f"{rule['algo']} alone", *trained(data, layers, seed, rule | {"train_batches": count})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    print(hardware())
    trained(
        fashion,
        [784, 8, 10],
        0,
        *({"algo": x, "train_batches": 1} for x in ("whitened", "rmsprop")),
    )
    for case in parser.parse_args().cases:
        *job, seeds = CASES[case]
        found = defaultdict(list)
        for name, *result in (row for seed in range(seeds) for row in compared(*job, seed)):
            found[name].append(result)
        print(case)
        for name, results in found.items():
            seconds, loss = map(statistics.median, zip(*results, strict=True))
            print(f"  {name:32}{seconds:6.1f} s{loss:9.4f}", flush=True)


if __name__ == "__main__":
    main()
