import numpy as np
import pytest

from layerwise import DataError
from layerwise.optim.rules import RULES

from ..helpers import (
    assert_same_weights,
    classification,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
    same_options_for_all_rules,
    suited,
    train_losses,
)

pytestmark = ignore_advice

# At batch 32 the gradient of the middle matrix is factored, and the others' are dense.
LAYERS = [6, 70, (80, "tanh"), 3]
EVERYTHING = {
    "epochs": 2,
    "keep_best": False,
    "momentum": 0.9,
    "learning_rate": 0.003,
    "input_noise": 0.1,
    "hidden_dropout": 0.3,
    "weight_l2": 0.1,
    "weight_l1": 0.01,
    "max_gradient_elem": 0.05,
    "max_gradient_norm": 0.2,
    "max_global_norm": 0.3,
}


def uneven_weights(*shape):
    weights = 10 ** np.random.default_rng(2).uniform(-3, 3, shape)
    weights[10:20] = 0
    return weights


def trained(data, build=regressor, **options):
    net = randomized(build(LAYERS, weighted=len(data) == 3))
    return net.finetune(data, **suited(EVERYTHING | options))


def assert_same_run(split, whole):
    assert_same_weights(split, whole, 1e-9)
    for ours, theirs in zip(split.history, whole.history, strict=True):
        assert ours["updates"] == theirs["updates"]
        assert ours["train"] == pytest.approx(theirs["train"], abs=1e-9)
        assert ours["valid"] == pytest.approx(theirs["valid"], abs=1e-9)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "split",
    [
        {"micro_batch": 10},
        {"micro_batch": 7},
        {"micro_batch": 1},
        {"batch_size": 8, "accum_steps": 4},
        {"batch_size": 16, "accum_steps": 2, "micro_batch": 5},
    ],
    ids=str,
)
@same_options_for_all_rules
def test_any_split_equals_the_whole_batch(rule, split):
    data = *regression(), uneven_weights(103)
    assert_same_run(trained(data, algo=rule, **split), trained(data, algo=rule))


@pytest.mark.parametrize(
    ("build", "data", "options"),
    [
        (regressor, regression(), {}),
        (regressor, (*regression(), uneven_weights(103)), {"shuffle": False}),
        (regressor, (*regression(), uneven_weights(103, 3)), {}),
        (classifier, (*classification(), uneven_weights(103)), {}),
        (regressor, regression(), {"algo": "layerwise", "subalgo": "sgd"}),
    ],
    ids=["unweighted", "a piece without weight", "weights per output", "classifier", "stages"],
)
def test_splitting_holds_for_every_kind_of_job(build, data, options):
    options = {"algo": "sgd", "learning_rate": 0.1} | options
    assert_same_run(
        trained(data, build, micro_batch=10, **options), trained(data, build, **options)
    )


def test_train_batches_counts_batches_before_accumulation():
    split = trained(regression(), batch_size=8, accum_steps=2, train_batches=6)
    assert_same_run(split, trained(regression(), batch_size=16, train_batches=3))


def test_the_reported_loss_is_a_mean_over_weights_not_batches():
    x, y, w = *regression(), uneven_weights(103)
    net = randomized(regressor(weighted=True)).finetune((x, y, w), epochs=1, learning_rate=0)
    expected = np.average(((net.predict(x) - y) ** 2).mean(axis=1), weights=w)
    assert train_losses(net) == pytest.approx([expected], abs=1e-12)


def test_a_batch_without_weight_makes_no_update():
    x, y, w = *regression(96), np.repeat([1.0, 0.0, 1.0], 32)
    options = {"shuffle": False, "input_noise": 0, "hidden_dropout": 0, "algo": "adam"}
    net = trained((x, y, w), **options)
    assert net.history[-1]["updates"] == 4
    last = np.argsort(-w, kind="stable")
    assert_same_weights(net, trained((x[last], y[last], w[last]), **options), 1e-12)


def test_data_without_any_weight_is_refused():
    x, y = regression()
    for valid in None, (x, y, np.ones(103)):
        with pytest.raises(DataError, match="every weight"):
            regressor(weighted=True).finetune((x, y, np.zeros(103)), valid)
