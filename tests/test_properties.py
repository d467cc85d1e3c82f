"""What must hold for any layers, options and split. Each case is drawn from its seed alone."""

import io
import random
from dataclasses import fields

import numpy as np
import pytest

import layerwise
from layerwise import ConfigurationError
from layerwise.network import activations
from layerwise.network.specs import LayerSpec
from layerwise.optim.rules import RULES
from layerwise.options import groups

from .helpers import assert_same_weights, randomized, regression, regressor, suited, train_losses
from .zoo import ZOO

pytestmark = pytest.mark.filterwarnings("ignore::layerwise.TrainingWarning")

GARBAGE = [
    *(None, True, False, 0, 1, 3, -1, 0.5, 2.5, float("nan"), float("inf"), 1j, object()),
    *("", "x", "in", "hid1", "out:pre", "relu", "lstm", "tied", "flat", "maxout:0", "+", b"1"),
    *((), (2, 2), (None, 3), [[]], ["relu"], {}, {"size": 2}, {"hid1": 0.1}, {1: 2}, {3}),
    *(np.int64(2), np.float32(0.25)),
]
LAYER_KEYS = [field.name for field in fields(LayerSpec)]
OPTIONS = {
    "batch_size": [0, 1, 7, 100],
    "accum_steps": [1, 3],
    "train_batches": [None, 1, 4],
    "valid_batches": [None, 1],
    "shuffle": [False, True],
    "validate_every": [1, 2],
    "patience": [None, 0],
    "keep_best": [False, True],
    "momentum": [0, 0.9],
    "nesterov": [False, True],
    "betas": [None, (0.5, 0.9)],
    "schedule": [None, "cosine", lambda updates: 0.5],
    "warmup_steps": [0, 3],
    "max_global_norm": [None, 0.1],
    "adaptive_clipping": [0, 0.01],
    "weight_l2": [0, 0.1],
    "hidden_l1": [0, 0.1],
    "contractive": [0, 0.1],
    "hidden_dropout": [0, 0.5],
    "noise": [None, {"hid*": 0.1}],
    "monitors": [None, {"hid1": (0, 1)}],
    "freeze": [False, True],
    "micro_batch": [None, 5],
    "offload": [False, "cpu", "disk"],
    "recompute": ["auto", False, True],
}
# For three of them, garbage would pass as a path, a call for a compiler or a tiny budget.
OPTION_NAMES = [
    field.name
    for group in vars(groups).values()
    if hasattr(group, "__dataclass_fields__")
    for field in fields(group)
    if field.metadata and field.name not in ("save_progress", "compile", "memory_budget")
] + ["algo", "subalgo", "stage_options", "learnig_rate"]


def random_layers(draw):
    """A sound stack, and the shape of a row of its output, worked out apart from the library."""
    shape = tuple(draw.randint(2, 5) for _ in range(draw.randint(1, 3)))
    layers = [{"shape": shape}]
    for _ in range(draw.randint(1, 3)):
        forms = [["ff"], ["ff", "conv1", "rnn", "gru", "lstm", "bidirectional"], ["ff", "conv2"]]
        form = draw.choice(forms[len(shape) - 1] + ["flat", "pool"] * (len(shape) > 1))
        layer, size = {"form": form}, 2 * draw.randint(1, 3)
        if form in ("flat", "pool"):
            shape = (int(np.prod(shape)),) if form == "flat" else shape[-1:]
        else:
            layer |= {"size": size, "activation": draw.choice(activations.NAMES), "std": 0.5}
            shape = *shape[:-1], size
        if form.startswith("conv"):
            span, stride = draw.randint(1, min(shape[:-1])), draw.randint(1, 2)
            layer |= {"filter_size": span, "stride": stride}
            shape = *((length - span) // stride + 1 for length in shape[:-1]), size
        layers.append(layer)
    return layers, shape


def garble(layers, draw):
    index, garbage = draw.randrange(len(layers)), draw.choice(GARBAGE)
    layer = layers[index]
    layers[index] = draw.choice(
        [
            garbage,
            (3, garbage),
            layer | {draw.choice(list(layer)): garbage},
            layer | {draw.choice(LAYER_KEYS): garbage},
            dict(draw.sample(list(layer.items()), len(layer) - 1)),
            random_layers(draw)[0][-1],
        ]
    )


def assert_predicts_and_survives_a_file(net):
    x = np.random.default_rng(0).normal(size=(3, *(n or 7 for n in net.layers[0].output_shape)))
    y = net.predict(x)
    for size, declared in zip(y.shape, (3, *net.layers[-1].output_shape), strict=True):
        assert declared in (size, None)
    net.save(file := io.BytesIO())
    np.testing.assert_array_equal(layerwise.load(io.BytesIO(file.getvalue()), "cpu").predict(x), y)


def check_sound_layers(draw):
    layers, shape = random_layers(draw)
    net = regressor(layers)
    assert net.layers[-1].output_shape == shape
    assert_predicts_and_survives_a_file(net)


def check_garbled_layers(draw):
    layers, _ = random_layers(draw)
    garble(layers, draw)
    try:
        net = regressor(layers)
    except ConfigurationError as error:
        assert str(error).startswith("layer ")
    else:
        assert_predicts_and_survives_a_file(net)


def random_options(draw):
    options = {name: draw.choice(OPTIONS[name]) for name in draw.sample(list(OPTIONS), 6)}
    return suited(options | {"algo": draw.choice([*RULES, "layerwise", "pretrain"]), "epochs": 1})


def assert_trains(options):
    net = regressor([6, 5, 4, 3]).finetune(regression(12), **options)
    assert net.history[-1]["updates"] > 0
    assert np.isfinite(train_losses(net)).all()


def check_sound_options(draw):
    assert_trains(random_options(draw))


def check_garbled_options(draw):
    name, options = draw.choice(OPTION_NAMES), random_options(draw)
    options[name] = draw.choice(GARBAGE)
    if options["epochs"] is None:  # Or it might go on for long.
        options |= {"patience": 0, "min_improvement": 0.5}
    try:
        assert_trains(options)
    except ConfigurationError as error:
        assert name in str(error) or (name == "weight_decay" and "weight_l2" in str(error))


def check_split(draw):
    specimen = ZOO[draw.choice(list(ZOO))]
    data = specimen.data(draw.randint(5, 14))
    if is_weighted := draw.random() < 0.5:
        data += (np.array([1.0] + [draw.choice([0, 0.1, 30]) for _ in data[0][1:]]),)
    size, steps = draw.randint(2, 5), draw.randint(1, 3)
    options = {"algo": draw.choice(["sgd", "nag", "rmsprop", "adam"]), "epochs": 1}
    options |= {"learning_rate": 0.01, "momentum": 0.5, "keep_best": False, "weight_l2": 0.01}
    options |= {"hidden_dropout": draw.choice([0, 0.3]), "max_global_norm": draw.choice([0, 0.1])}
    # Without a floor, these rules would magnify the rounding in a gradient of zero.
    options["rms_regularizer"] = 1e-4
    whole, split = (randomized(specimen.new(weighted=is_weighted)) for _ in range(2))
    whole.finetune(data, batch_size=size * steps, **options)
    micro_batch = draw.randint(1, size - 1) if steps == 1 or draw.random() < 0.5 else None
    split.finetune(data, batch_size=size, accum_steps=steps, micro_batch=micro_batch, **options)
    assert_same_weights(split, whole, 1e-9)
    assert train_losses(split) == pytest.approx(train_losses(whole), abs=1e-9)


@pytest.mark.parametrize(
    ("check", "cases"),
    [
        (check_sound_layers, 40),
        (check_garbled_layers, 200),
        (check_sound_options, 25),
        (check_garbled_options, 100),
        (check_split, 12),
    ],
)
def test_it_holds_for_random_cases(check, cases):
    for seed in range(cases):
        print(f"seed {seed}")  # Shown on failure, where the last is the culprit.
        check(random.Random(seed))
