"""Every form of layer works with stages, accumulation, the remedies, files and resuming."""

import contextlib
import io
import itertools

import numpy as np
import pytest

import layerwise

from ..helpers import assert_same_weights, ignore_advice, learned, weights
from ..zoo import ROWS, ZOO

pytestmark = ignore_advice

SGD = {"learning_rate": 0.02, "momentum": 0.5, "keep_best": False, "epochs": 2}


@pytest.fixture(params=ZOO)
def specimen(request):
    return ZOO[request.param]


def test_accumulation_and_remedies_equal_the_large_batch(specimen):
    data = (*specimen.data(), np.arange(ROWS) % 3)
    options = SGD | {"hidden_dropout": 0.2, "hidden_l1": 0.1, "weight_l2": 0.1, "algo": "sgd"}
    options |= {"monitors": {"hid*": 0.1}, "adaptive_clipping": 0.3}
    whole = specimen.random(weighted=True).finetune(data, data, batch_size=12, **options)
    for split in (
        {"batch_size": 4, "accum_steps": 3},
        {"batch_size": 12, "micro_batch": 5, "recompute": True, "offload_weights": "disk"},
    ):
        net = specimen.random(weighted=True).finetune(data, data, **split, **options)
        assert_same_weights(net, whole, 1e-12)
        for side in "train", "valid":
            assert net.history[-1][side] == pytest.approx(whole.history[-1][side], abs=1e-12)
    start = weights(specimen.random())
    assert all((start[name] != value).any() for name, value in weights(whole).items())


@pytest.mark.parametrize("freeze", [False, True])
def test_stages_train_every_layer_and_lower_the_loss(specimen, freeze):
    net, data = specimen.new(), specimen.data()
    start, before = weights(net), net.evaluate(data)["err"]
    net.pretrain(
        data, data, epochs=3, batch_size=12, learning_rate=3e-3, keep_best=False, freeze=freeze
    )
    assert [row["stage"] for row in net.history[::3]] == list(range(1, specimen.stages + 1))
    assert all((start[name] != value).any() for name, value in weights(net).items())
    assert net.evaluate(data) == pytest.approx(net.history[-1]["valid"])
    assert net.evaluate(data)["err"] < before


@pytest.mark.filterwarnings("ignore:training was closed")
@pytest.mark.parametrize(
    "options", [{"algo": "layerwise"}, {"algo": "pretrain", "freeze": True}], ids=str
)
def test_a_run_stopped_in_any_stage_resumes_to_the_same_bits(specimen, options, path):
    if specimen.has_ids:
        options = options | {"algo": "layerwise"}
    data = specimen.data()
    options = options | SGD | {"batch_size": 12, "hidden_dropout": 0.1, "subalgo": "adam"}
    unbroken = specimen.new()
    unbroken.train(data, **options)
    for _ in range(len(unbroken.history) + 1):
        net = specimen.new()
        epochs = net.itertrain(data, save_progress=path, resume=True, **options)
        with contextlib.closing(epochs):
            list(itertools.islice(epochs, 1))
    assert_same_weights(net, unbroken)
    assert learned(net) == learned(unbroken)


def trained_offloaded(card, name, device):
    specimen, options = ZOO[name], {"offload": "cpu", "offload_weights": "cpu", "micro_batch": 3}
    net = specimen.new(device=device)
    net.train(specimen.data(4), algo="sample")
    net.pretrain(specimen.data(4), freeze=True, **SGD | options | {"epochs": 1})
    unheld = card.memory_allocated() - sum(
        p.get_value().nbytes for p in net.params if p.place.device.type == "card"
    )
    return weights(net) | net.feed_forward(specimen.data(2)[0]), unheld


@pytest.mark.parametrize("name", ZOO)
def test_a_card_agrees_with_the_cpu_and_is_left_with_only_weights(on_card, name):
    (on_cpu, _), (found, unheld) = (on_card(trained_offloaded, name, d) for d in ("cpu", "card"))
    assert_same_weights(found, on_cpu, 1e-12)
    assert unheld == 0


def test_a_file_gives_the_same_model(specimen):
    net, data, file = specimen.random(), specimen.data(), io.BytesIO()
    net.save(file)
    for load in layerwise.load, specimen.new(rng=1).load:
        loaded = load(io.BytesIO(file.getvalue()), "cpu")
        assert type(loaded) is type(net)
        assert loaded.evaluate(data) == net.evaluate(data)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close(specimen, precision, casts):
    data, options = specimen.data(), SGD | {"algo": "sgd", "epochs": 1, "batch_size": 0}
    full, half = (
        specimen.random(dtype="float32").finetune(data, precision=each, **options)
        for each in ("full", precision)
    )
    assert_same_weights(half, full, 0.01)


def test_feed_forward_names_every_output_with_its_shape(specimen):
    net, (x, *_) = specimen.random(), specimen.data()
    outputs = net.feed_forward(x)
    assert list(outputs) == [name for layer in net.layers for name in layer.output_names]
    for layer in net.layers:
        assert (f"{layer.name}:pre" in outputs) == bool(layer.params)
        assert outputs[f"{layer.name}:out"].shape[-1] == layer.output_shape[-1]
    last = getattr(net, "predict_proba", net.predict)(x)
    np.testing.assert_array_equal(outputs[f"{net.layers[-1].name}:out"], last)
