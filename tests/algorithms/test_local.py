"""algo="local": all layers at once, each from its own head."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import layerwise
from layerwise.algorithms import local

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)
from ..zoo import ROWS, ZOO

pytestmark = ignore_advice

LAYERS = [6, (9, "tanh"), (8, "tanh"), (7, "tanh"), 3]
SGD = {"algo": "local", "subalgo": "sgd", "learning_rate": 0.1, "keep_best": False, "epochs": 3}


@pytest.mark.parametrize("similarity", [0, 0.7])
def test_it_equals_a_plain_loop_with_detached_layers(similarity, monkeypatch):
    x, labels = classification(20)
    net, made, build = randomized(classifier(LAYERS)), {}, local._with_local_heads

    def noting(*given):
        network = build(*given)
        made.update(
            {p.name: torch.tensor(p.get_value(), requires_grad=True) for p in network.params}
        )
        return network

    monkeypatch.setattr(local, "_with_local_heads", noting)
    net.train((x, labels), (x, labels), batch_size=0, similarity=similarity, **SGD)

    def dense(name, rows):
        return rows @ made[f"{name}.w"] + made[f"{name}.b"]

    y, optimizer = torch.tensor(labels), torch.optim.SGD(made.values(), 0.1)
    assert not made["hid1:head for out.w"].any()
    for row in net.history:
        optimizer.zero_grad()
        hidden = torch.tensor(x).double()
        for name in "hid1", "hid2":
            hidden = dense(name, hidden.detach()).tanh()
            loss = functional.cross_entropy(dense(f"{name}:head for out", hidden), y)
            if similarity:
                pair = dense(f"{name}:similarity", hidden), functional.one_hot(y).double()
                loss = (1 - similarity) * loss + similarity * functional.mse_loss(
                    *map(torch.corrcoef, pair)
                )
            loss.backward()
        loss = functional.cross_entropy(dense("out", dense("hid3", hidden.detach()).tanh()), y)
        loss.backward()
        optimizer.step()
        assert row["train"]["loss"] == pytest.approx(loss.item(), abs=1e-12)
    assert_same_weights(net, {name: made[name].detach().numpy() for name in weights(net)}, 1e-12)
    assert net.history[-1]["valid"] == pytest.approx(net.evaluate((x, labels)))


def test_a_head_reads_before_dropout_and_the_next_layer_after_it():
    clean, dropped = (
        weights(regressor(LAYERS).pretrain(regression(), dropout={"hid1": rate}, **SGD))
        for rate in (0, 0.5)
    )
    assert (clean["hid1.w"] == dropped["hid1.w"]).all()
    assert (clean["hid2.w"] != dropped["hid2.w"]).all()


@pytest.mark.parametrize("name", ZOO)
def test_every_form_learns_and_a_split_changes_nothing(name):
    data = (*ZOO[name].data(), np.arange(ROWS) % 3)
    options = SGD | {
        "learning_rate": 0.01,
        "hidden_dropout": 0.1,
        "hidden_l1": 1e-3,
        "batch_size": 12,
    }
    whole, split = (
        ZOO[name].new(weighted=True).pretrain(data, **options, **more)
        for more in ({}, {"micro_batch": 5, "offload_weights": "disk"})
    )
    assert_same_weights(split, whole, 1e-12)
    start = ZOO[name].new(weighted=True)
    assert whole.evaluate(data)["err"] < start.evaluate(data)["err"]
    assert all((value != weights(start)[key]).any() for key, value in weights(whole).items())


def test_a_loss_on_a_side_output_trains_that_output():
    net = regressor([6, 9, 8, {"name": "side", "size": 3}, {"size": 7, "inputs": "hid2"}, 3])
    net.add_loss("mae", output_name="side")
    start = weights(net)
    net.pretrain(regression(), regression(), **SGD)
    assert all((value != start[name]).any() for name, value in weights(net).items())
    assert net.history[-1]["valid"] == pytest.approx(net.evaluate(regression()))


@pytest.mark.parametrize("name", ["conv2", "lstm", "dense over time"])
def test_under_the_similarity_loss_weight_2_is_a_repeated_row(name):
    (x, y), counts = ZOO[name].data(), np.arange(ROWS) % 3
    options = SGD | {"batch_size": 0, "similarity": 0.9}
    weighted = ZOO[name].new(weighted=True).pretrain((x, y, counts), **options)
    repeated = ZOO[name].new().pretrain((x.repeat(counts, 0), y.repeat(counts, 0)), **options)
    assert_same_weights(weighted, repeated, 1e-10)


def peak(card, depth, rows, options):
    net = layerwise.Regressor([32] * (depth + 1) + [4], device="card")
    options = options | {"batch_size": rows, "epochs": 1, "lr": 1e-4}
    planned = net.plan(**options).peak_bytes
    card.reset_peak_memory_stats()
    net.train(regression(rows, 32, 4), **options)
    return card.max_memory_allocated(), planned


def test_activations_do_not_grow_with_depth(on_card):
    def activations(depth, algo):
        few, many = (on_card(peak, depth, rows, {"algo": algo})[0] for rows in (1024, 2048))
        return many - few

    assert activations(32, "local") <= 1.2 * activations(4, "local")
    assert activations(32, "rmsprop") > 4 * activations(32, "local")


@pytest.mark.parametrize("rows", [8, 500])
@pytest.mark.parametrize("similarity", [0, 0.5])
def test_the_plan_covers_it(on_card, rows, similarity):
    options = {"algo": "local", "similarity": similarity, "hidden_dropout": 0.1}
    measured, planned = on_card(peak, 3, rows, options)
    assert measured <= planned <= 1.3 * measured


@pytest.mark.parametrize(
    ("outputs", "options", "words"),
    [
        (3, {"algo": "layerwise", "similarity": 0.5}, "a loss of algo='local'"),
        (3, {"algo": "local", "similarity": 2}, "from 0 to 1"),
        (1, {"algo": "local", "similarity": 0.5}, "two outputs or more"),
        (3, {"algo": "local", "contractive": 0.1}, "through all layers"),
    ],
)
def test_what_cannot_work_is_refused(outputs, options, words):
    with pytest.raises(layerwise.ConfigurationError, match=words):
        regressor([6, 5, 4, outputs]).plan(**options)


def test_splitting_a_batch_under_the_similarity_loss_warns():
    with pytest.warns(layerwise.TrainingWarning, match="similarity loss couples rows"):
        regressor().pretrain(regression(), similarity=0.5, micro_batch=7, **SGD)
