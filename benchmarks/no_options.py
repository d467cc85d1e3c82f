"""The call with no options beside its peers, on public tables: python -m benchmarks.no_options

Regression is scored by RMSE over the targets' spread, and classification by log loss. Each seed
has its own split and weights. RealMLP needs ``pip install pytabkit``, and takes an hour; with
--results, a figure that the file holds already is not measured again.
"""

import argparse
import itertools
import json
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn import compose, ensemble, linear_model, neural_network, pipeline, preprocessing

import layerwise

from . import public_sets
from .contenders import hardware

WIDTHS = 256, 256


def scaled(model):
    return pipeline.make_pipeline(preprocessing.StandardScaler(), model)


def linear(x, y, seed):
    if y.ndim == 2:
        return scaled(linear_model.RidgeCV(np.logspace(-3, 5, 17))).fit(x, y)
    search = {"Cs": [0.003, 0.03, 0.3, 3], "cv": 3, "scoring": "neg_log_loss", "max_iter": 200}
    return scaled(linear_model.LogisticRegressionCV(**search)).fit(x, y)


def mlp(x, y, seed):
    options = {"hidden_layer_sizes": WIDTHS, "early_stopping": True, "random_state": seed}
    if y.ndim == 1:
        return scaled(neural_network.MLPClassifier(**options)).fit(x, y)
    model, scaler = scaled(neural_network.MLPRegressor(**options)), preprocessing.StandardScaler()
    return compose.TransformedTargetRegressor(model, transformer=scaler).fit(x, y.ravel())


def trees(x, y, seed):
    if y.ndim == 2:
        return ensemble.HistGradientBoostingRegressor(random_state=seed).fit(x, y.ravel())
    return ensemble.HistGradientBoostingClassifier(random_state=seed, early_stopping=True).fit(x, y)


def realmlp(x, y, seed):
    """With its own architecture and defaults, but judged by log loss, as it is scored."""
    import pytabkit

    shared = {"random_state": seed, "n_threads": 1, "device": "cpu"}
    if y.ndim == 2:
        return pytabkit.RealMLP_TD_Regressor(**shared).fit(x, y.ravel())
    by_log_loss = {"val_metric_name": "cross_entropy", "use_ls": False}
    return pytabkit.RealMLP_TD_Classifier(**shared, **by_log_loss).fit(x, y)


def new_net(x, y, seed):
    kind, outputs = (layerwise.Regressor, 1) if y.ndim == 2 else (layerwise.Classifier, y.max() + 1)
    return kind([x.shape[1], *WIDTHS, int(outputs)], rng=seed)


def ours(x, y, seed):
    return new_net(x, y, seed).pretrain((x, y), algo="layerwise").finetune((x, y))


def finetune_alone(x, y, seed):
    return new_net(x, y, seed).finetune((x, y))


TRAINERS = {x.__name__: x for x in (ours, finetune_alone, linear, mlp, trees, realmlp)}


def measure(name, trainer, seed):
    """Return the test error, and the seconds of training by the clock and of the CPU."""
    x, y, test_x, test_y = public_sets.split(name, seed)
    started = time.perf_counter(), time.process_time()
    model = TRAINERS[trainer](x, y, seed)
    seconds = time.perf_counter() - started[0], time.process_time() - started[1]
    if y.ndim == 2:
        misses = np.reshape(model.predict(test_x), test_y.shape) - test_y
        return float(np.sqrt(np.mean(misses**2)) / test_y.std()), *seconds
    of_truth = model.predict_proba(test_x)[np.arange(len(test_y)), test_y]
    return float(-np.log(of_truth.clip(1e-7, 1)).mean()), *seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=public_sets.MAIN)
    parser.add_argument("--others", dest="sets", action="store_const", const=public_sets.OTHERS)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS)[:-1])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a file of JSON lines, to read and add to")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    lines = args.results.read_text().splitlines() if args.results and args.results.exists() else []
    known = {tuple(key): result for key, result in map(json.loads, lines)}
    keys = list(itertools.product(args.sets, args.trainers, range(args.seeds)))
    for key in sorted(set(keys) - set(known), key=lambda key: key[::-1]):
        known[key] = measure(*key)
        if args.results:
            with args.results.open("a") as file:
                print(json.dumps([key, known[key]]), file=file)
    table = np.reshape([known[key] for key in keys], (len(args.sets), -1, args.seeds, 3))
    errors = table[..., 0].mean(axis=2)
    rows = dict(zip(args.sets, errors, strict=True))
    baseline = args.trainers.index("mlp") if "mlp" in args.trainers else 0
    ratios = errors / errors[:, [baseline]]
    rows[f"beside {args.trainers[baseline]}"] = np.exp(np.log(ratios).mean(axis=0))
    rows["longest seconds"] = table[..., 1].max(axis=(0, 2))
    rows["CPU seconds"] = table[..., 2].mean(axis=2).sum(axis=0)
    print(hardware(), f"\n{'':16}", *(f"{trainer:>14}" for trainer in args.trainers))
    for label, values in rows.items():
        print(f"{label:16}", *(f"{value:14.4f}" for value in values))


if __name__ == "__main__":
    main()
