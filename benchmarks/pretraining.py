"""Where pretraining pays, on Fashion-MNIST: python -m benchmarks.pretraining PART

Where there are several candidates, the validation images choose one, and its test score is given.
It needs scikit-learn, and the images as the examples do.
"""

import argparse
import copy
import sys
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.special import expit
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import BernoulliRBM
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import layerwise

from .contenders import hardware

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist
import few_labels

ADAM = {"subalgo": "adam", "lr": 3e-3, "batch_size": 100}
BCE = {"algo": "pretrain", "reconstruction_loss": "bce"}
DEEP = {
    "none": None,
    "rbm": {"algo": "rbm"},
    "layerwise, adam": ADAM,
    "layerwise, adam, head='output'": ADAM | {"head": "output"},
    "pretrain, adam": ADAM | {"algo": "pretrain"},
    "pretrain, adam, frozen": ADAM | {"algo": "pretrain", "freeze": True},
    "pretrain, adam, frozen, bce": ADAM | BCE | {"freeze": True},
}


def deep(train, valid, test):
    """Twelve logistic layers: one epoch a stage, and then three of the whole net."""
    for name, options in DEEP.items():
        net = layerwise.Classifier([784, *[(128, "logistic")] * 12, 10], standardize=False)
        if options:
            net.pretrain(train, valid, epochs=1, **options)
        spread = net.feed_forward(valid[0])["hid12:out"].std(axis=0).mean()
        net.finetune(train, valid, "adam", lr=3e-3, batch_size=100, epochs=3, schedule="cosine")
        scores = f"valid {net.score(*valid):.1%}, test {net.score(*test):.1%}"
        print(f"{name:32}top layer's spread {spread:.1e}; {scores}", flush=True)


def _candidates(train, machine, components, count, seed):
    """Yield each kind of model, a description, and the function that scores it."""
    few = few_labels.some_of(train, count, seed)
    regularized = {"label_smoothing": 0.1, "input_dropout": 0.1}
    for hidden in [1000], [500, 500], [(1000, "logistic")]:
        for more in {}, regularized, regularized | {"hidden_dropout": 0.3}:
            net = layerwise.Classifier([784, *hidden, 10], rng=seed)
            yield "alone", f"{hidden} {more}", few_labels.finetuned(net, few, lr=1e-3, **more).score
    for more in {"lr": 1e-2, "trainable": "out"}, {"lr": {"out": 1e-2, "*": 3e-4}}:
        yield "rbm", str(more), few_labels.finetuned(copy.deepcopy(machine), few, **more).score
    for size, strength in ((size, c) for size in (30, 100, 200) for c in (0.1, 1)):
        first = FunctionTransformer(lambda x, size=size: components.transform(x)[:, :size])
        model = make_pipeline(first, LogisticRegression(C=strength, max_iter=500)).fit(*few)
        yield "PCA", f"{size}, C={strength}", model.score


def few(train, valid, test):
    """100 and 1,000 labels, over five seeds of the labels, the weights and the pretraining."""
    components = PCA(200, svd_solver="covariance_eigh").fit(train[0])
    found = defaultdict(lambda: defaultdict(list))
    for seed in range(5):
        machine = few_labels.pretrained(train[0], valid[0], seed)
        for count in 100, 1000:
            for kind, name, score in _candidates(train, machine, components, count, seed):
                found[count, kind][name].append((score(*valid), score(*test)))
    for (count, kind), by_name in found.items():
        name = max(by_name, key=lambda name: np.mean(by_name[name], axis=0)[0])
        scores = 100 * np.array(by_name[name])[:, 1]
        print(f"{count:5} labels, {kind:6}{scores.mean():6.2f} ± {scores.std(ddof=1):.2f}  {name}")


def autoencoder(train, valid, test):
    """Hinton and Salakhutdinov's (2006) sizes, with tied decoders and four epochs of finetuning."""
    (x, _), (valid, _), (test, _) = train, valid, test
    pca = PCA(30, svd_solver="covariance_eigh").fit(x)
    print(f"{'PCA':20}{np.mean((pca.inverse_transform(pca.transform(test)) - test) ** 2):.5f}")
    for name, units, code in [
        ("logistic, rbm", "logistic", "logistic"),
        ("logistic", "logistic", "logistic"),
        ("relu", "relu", "linear"),
    ]:
        encoder = [(1000, units), (500, units), (250, units), (30, code)]
        net = layerwise.Autoencoder([784, *encoder, *[("tied", units)] * 3, ("tied", "logistic")])
        if name.endswith("rbm"):
            net.pretrain(x, valid, "rbm", epochs=3, schedule="cosine")
        rate = 1e-3 if units == "relu" else 3e-3
        net.finetune(x, valid, "adam", lr=rate, batch_size=100, epochs=4, schedule="cosine")
        print(f"{name:20}{net.evaluate(test)['loss']:.5f}", flush=True)


def machine(train, valid, test):
    """One machine of 256 units, for three epochs at batch 100, beside scikit-learn's."""

    def error(x, w, b, c):
        return np.mean((expit(expit(x @ w + b) @ w.T + c) - x) ** 2)

    def ours():
        net = layerwise.Autoencoder([784, (256, "logistic"), ("tied", "logistic")])
        return [p.get_value() for p in net.pretrain(train[0], valid[0], "rbm", epochs=3).params]

    def theirs(rate):
        model = BernoulliRBM(256, learning_rate=rate, batch_size=100, n_iter=3, random_state=0)
        model.fit(train[0])
        return model.components_.T, model.intercept_hidden_, model.intercept_visible_

    runs = {"layerwise": ours} | {
        f"BernoulliRBM {r}": lambda r=r: theirs(r) for r in (0.03, 0.1, 0.3)
    }
    for name, run in runs.items():
        started = time.perf_counter()
        params, seconds = run(), time.perf_counter() - started
        errors = f"valid {error(valid[0], *params):.4f}, test {error(test[0], *params):.4f}"
        print(f"{name:20}{seconds:6.1f} s; {errors}", flush=True)


def main():
    parts = {part.__name__: part for part in (deep, few, autoencoder, machine)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    warnings.simplefilter("ignore", layerwise.TrainingWarning)
    part = parts[parser.parse_args().part]
    print(f"{hardware()}\n{part.__doc__}")
    part(*fashion_mnist.load(fashion_mnist.FOLDER))


if __name__ == "__main__":
    main()
