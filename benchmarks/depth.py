"""Activation memory against depth, on the simulated card: python -m benchmarks.depth

It is the peak less the weights, the rule's state and the gradients.
"""

import itertools
import warnings

import layerwise
from tests import simulated_card

from .contenders import made_up_data
from .peak_memory import in_new_process

WIDTH, ROWS = 512, 4096


def activation_bytes(algo, depth):
    warnings.simplefilter("ignore", layerwise.TrainingWarning)  # The data is noise.
    card, layers = simulated_card.install(8 * 2**30), [WIDTH] * (depth + 1) + [10]
    net, options = layerwise.Regressor(layers, device="card"), {"batch_size": ROWS, "epochs": 1}
    options["learning_rate"] = 1e-4
    held = net.plan(algo, **options).stages[0].footprint
    net.train(made_up_data(layers, ROWS), algo=algo, **options)
    return card.max_memory_allocated() - held.weights - held.head - held.state - held.gradients


def main():
    print(f"Hidden layers of {WIDTH}, batch {ROWS}")
    for algo, depth in itertools.product(("rmsprop", "local"), (4, 32)):
        size = in_new_process(activation_bytes, algo, depth)
        print(f"{algo:8}{depth:3} layers{size / 2**20:8.1f} MiB")


if __name__ == "__main__":
    main()
