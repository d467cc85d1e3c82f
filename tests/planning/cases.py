"""Random nets and options, and their planned and measured peaks on the simulated card."""

import random
from unittest import mock

import numpy as np

import layerwise
from layerwise.backend import device_memory
from layerwise.optim.rules import RULES

from ..helpers import suited

OTHER_RULES, WHITENED = [rule for rule in RULES if rule != "whitened"], 1000
WIDTHS = 3, 10, 33, 64, 200, 500, 900, 1700
ACTIVATIONS = "relu", "relu", "tanh", "logistic", "linear"


def random_case(seed):
    """A seed from ``WHITENED`` on has that rule."""
    draw = random.Random(seed)

    def sometimes(chance, **options):
        return {
            name: draw.choice(values) for name, values in options.items() if draw.random() < chance
        }

    hidden = [(draw.choice(WIDTHS), draw.choice(ACTIVATIONS)) for _ in range(draw.randrange(6))]
    model = {"layers": [draw.choice(WIDTHS), *hidden, draw.choice(WIDTHS[:-1])]}
    if draw.random() < 0.15:
        model["layers"][-1] = {"size": model["layers"][-1], "activation": "softmax"}
        model["loss"] = "xe"
    model |= sometimes(0.3, loss=["mse", "mae"], weighted=[True], dtype=["float64"])
    options = {"batch_size": draw.choice([1, 8, 32, 100, 512]), "algo": draw.choice(OTHER_RULES)}
    options |= {"algo": "whitened"} if seed >= WHITENED else {}
    if draw.random() < 0.4:
        options |= {"algo": "layerwise", "subalgo": options["algo"]} | sometimes(0.5, freeze=[True])
    options |= sometimes(0.6, momentum=[0.9])
    options |= sometimes(
        0.3, offload=["cpu", "disk"], offload_weights=["cpu", "disk"], recompute=[True]
    )
    options |= sometimes(0.3, accum_steps=[2, 3], micro_batch=[max(1, options["batch_size"] // 3)])
    options |= sometimes(0.2, precision=["bf16", "fp16"], hidden_dropout=[0.2], hidden_noise=[0.1])
    options |= sometimes(0.1, input_noise=[0.1], input_dropout=[0.1], output_dropout=[0.1])
    options |= sometimes(0.1, weight_l1=[0.1], weight_l2=[0.1], max_global_norm=[1e-3])
    options |= sometimes(0.1, max_gradient_elem=[1e-3], keep_best=[False])
    kind = draw.choice([layerwise.Regressor, layerwise.Classifier])
    return kind, model, suited(options), draw.choice([1, 1, 0.8, 0.5, 0.2])


def planned_and_measured(card, seed):
    """The budget is a share of what the job would take without one."""
    kind, model, options, share = random_case(seed)
    net, rows = kind(**model, device="card"), options["batch_size"] * options.get("accum_steps", 1)
    options["epochs"] = 2
    budget = int(share * net.plan(rows=rows, **options).peak_bytes)
    try:
        plan = net.plan(rows=rows, memory_budget=budget, **options)
    except layerwise.MemoryBudgetError as error:
        budget = error.needed_bytes
        plan = net.plan(rows=rows, memory_budget=budget, **options)
    values = np.random.default_rng(seed)
    x, y = (values.normal(size=(rows, net.layers[end].size)) for end in (0, -1))
    data = x, y, np.ones(rows if model.get("loss") == "xe" else y.shape)
    if kind is layerwise.Classifier:
        data = x, y.argmax(axis=1), np.ones(rows)
    # Or the update's own test of its room would make the plan come true.
    with mock.patch.object(device_memory, "require_room"):
        net.finetune(data[: 2 + model.get("weighted", 0)], memory_budget=budget, **options)
    return plan.peak_bytes, card.max_memory_allocated(), budget


def random_graph(seed):
    """A net of the other forms, and the shape of a row of its input."""
    draw = random.Random(seed)

    def size():
        return draw.choice([8, 20, 64, 150])

    def activation():
        return draw.choice([*ACTIVATIONS, "prelu", "maxout:3", "softplus", "relu+norm:z"])

    def dense(**more):
        return {"size": size(), "activation": activation(), **more}

    def convolution(form):
        mode = draw.choice(["valid", "same"])
        return dense(form=form, filter_size=draw.choice([2, 3]), border_mode=mode)

    def recurrent():
        form = draw.choice(["rnn", "gru", "lstm", "bidirectional"])
        return {"form": form, "size": size(), "activation": draw.choice(["tanh", "prelu"])}

    width, steps = draw.choice([5, 40, 300]), draw.choice([7, 20, 70])
    embedding = {"form": "embedding", "size": size(), "vocabulary": draw.choice([50, 5000])}
    joining = {"form": "concat", "inputs": ["in", "hid2"]}, dense(inputs=["hid1:pre", "hid3"])
    return draw.choice(
        [
            ([width, dense(), dense(), "tied", "tied"], (width,)),
            ([width, dense(), dense(), *joining, 9], (width,)),
            ([width, dense(), dense(), 9], (steps, width)),
            ([width, recurrent(), dense(), 9], (steps, width)),
            ([width, convolution("conv1"), recurrent(), "pool", 9], (steps, width)),
            ([1, embedding, recurrent(), 9], (steps, 1)),
            ([(9, 8, 3), convolution("conv2"), convolution("conv2"), "flat", 9], (9, 8, 3)),
        ]
    )


def graph_planned_and_measured(card, seed):
    draw, (layers, row) = random.Random(-seed), random_graph(seed)
    _, _, options, share = random_case(seed)
    options["batch_size"] = min(options["batch_size"], 32)
    has_ids = layers[0] == 1
    extras = {"hidden_l1": 0.1, "adaptive_clipping": 0.1, "monitor_gradients": True}
    extras |= {"monitors": {"hid*": 0}, "contractive": 0.1 * (not has_ids)}
    options |= {name: value for name, value in extras.items() if draw.random() < 0.15}
    options = suited(options) | {"epochs": 1}
    if has_ids:
        options |= {"input_noise": 0, "input_dropout": 0}
    elif options["algo"] == "layerwise" and draw.random() < 0.4:
        options["algo"] = "pretrain"
    kind = layerwise.Autoencoder if layers[-1] == "tied" else layerwise.Classifier
    loss = None if layers[-1] == "tied" else draw.choice(["xe", "mse", "kl", "hinge"])
    net, rows = (
        kind(layers, loss, device="card"),
        options["batch_size"] * options.get("accum_steps", 1),
    )
    sizes = {"rows": rows, "input_shape": row}
    budget = int(share * net.plan(**sizes, **options).peak_bytes)
    try:
        plan = net.plan(**sizes, memory_budget=budget, **options)
    except layerwise.MemoryBudgetError as error:
        budget = error.needed_bytes
        plan = net.plan(**sizes, memory_budget=budget, **options)
    x = np.random.default_rng(seed).normal(size=(rows, *row))
    x = np.abs(x).astype(int) if has_ids else x
    labels = np.ones((rows, *kind(layers, device="cpu").predict(x[:1]).shape[1:]), int)
    with mock.patch.object(device_memory, "require_room"):
        net.finetune([x, labels][: 2 if loss else 1], memory_budget=budget, **options)
    return plan.peak_bytes, card.max_memory_allocated(), budget
