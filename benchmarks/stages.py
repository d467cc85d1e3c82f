"""Nets of every kind with no options, and what their stages gain: python -m benchmarks.stages

Each is pretrained and finetuned, and scored on its test sets. Some are also given to finetune
alone, for as many seconds. It needs Fashion-MNIST, as the examples do.
"""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path

import layerwise

from .contenders import REFERENCE, hardware

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import character_model
import fashion_mnist
import stft_denoise
from image_classifier import convolution


def speech(layers):
    train, valid, tests = stft_denoise.splits()
    data = stft_denoise.dataset(train, range(5)), stft_denoise.dataset(valid)
    tests = [stft_denoise.dataset(clips) for clips in tests.values()]
    return layerwise.Regressor(layers), data, lambda net: [net.evaluate(x)["err"] for x in tests]


def images(layers, shape=(784,)):
    *data, test = ((x.reshape(-1, *shape), y) for x, y in fashion_mnist.load(fashion_mnist.FOLDER))
    return layerwise.Classifier(layers), data, lambda net: list(net.evaluate(test).values())[1:]


def autoencoder():
    *data, test = (x for x, _ in fashion_mnist.load(fashion_mnist.FOLDER))
    layers = [784, 512, 256, (30, "linear"), "tied", "tied", ("tied", "logistic")]
    return layerwise.Autoencoder(layers), data, lambda net: [net.evaluate(test)["err"]]


def characters():
    whole = character_model.NOVEL.read_text("utf-8-sig")
    text = layerwise.recurrent.Text(whole[: (cut := len(whole) * 9 // 10)], min_count=10)
    parts = text, layerwise.recurrent.Text(whole[cut:], alpha=text.alpha)
    data = [part.classifier_batches(character_model.STEPS, 32, one_hot=False) for part in parts]
    embedding = {"form": "embedding", "size": 32, "vocabulary": (labels := 1 + len(text.alpha))}
    net = layerwise.Classifier([1, embedding, (256, "lstm"), labels])
    return net, data, lambda net: [net.evaluate(data[1])["err"] / math.log(2)]


FILTERS = [(28, 28, 1), convolution(16, 1), convolution(32, 2), convolution(32, 2)]
# Each case, its scores, and whether finetune alone is run too.
CASES = {
    "speech": (partial(speech, REFERENCE), "error on each voice", True),
    "speech-small": (partial(speech, [8192, 256, 256, 1025]), "error on each voice", True),
    "wide": (partial(images, [784, 2048, 2048, 10]), "log loss, accuracy", True),
    "deep": (partial(images, [784, *[(128, "logistic")] * 12, 10]), "log loss, accuracy", True),
    "autoencoder": (autoencoder, "squared error", False),
    "conv": (partial(images, [*FILTERS, "flat", 128, 10], (28, 28)), "log loss, accuracy", False),
    "lstm": (characters, "bits a character", False),
}


def report(name, started, net, score):
    seconds = time.perf_counter() - started
    print(f"  {name:20}{seconds:6.0f} s", *(f"{value:9.4f}" for value in score(net)), flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    print(hardware())
    for case in parser.parse_args().cases:
        make, scores, is_compared = CASES[case]
        print(f"{case}: {scores}")
        net, data, score = make()
        started = time.perf_counter()
        seconds = report("pretrain, finetune", started, net.pretrain(*data).finetune(*data), score)
        if is_compared:
            net, started = make()[0], time.perf_counter()
            net.finetune(*data, epochs=1000, patience=None, schedule="cosine", time_limit=seconds)
            report("finetune alone", started, net, score)


if __name__ == "__main__":
    main()
