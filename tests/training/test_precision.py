import numpy as np
import pytest

from layerwise import DivergenceError, TrainingWarning
from layerwise.optim.loss_scale import LossScale

from ..helpers import assert_same_weights, ignore_advice, randomized, regression, regressor, weights

pytestmark = ignore_advice

LAYERS = [6, 150, (150, "tanh"), 3]
X, Y = regression(96)
ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}


def start():
    return randomized(regressor(LAYERS, dtype="float32"))


def change(data=(X, Y), **options):
    """How far plain descent moves all the weights, as one vector."""
    options = {"algo": "sgd", "learning_rate": 0.01, "epochs": 1, "keep_best": False} | options
    before, after = weights(start()), weights(start().finetune(data, **options))
    return np.concatenate([(after[name] - before[name]).ravel() for name in before])


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_global_norm": 0.1},
        {"max_gradient_norm": 0.05, "max_gradient_elem": 0.01},
        {"weight_l2": 50},
        {"hidden_noise": 0.3},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "split", [{}, {"batch_size": 8, "accum_steps": 4, "recompute": True}], ids=str
)
def test_half_precision_follows_full_precision_with_accumulation_and_clipping(
    precision, options, split, casts
):
    full, half = change(**options), change(precision=precision, **options, **split)
    assert 0 < np.linalg.norm(half - full) < 30 * ROUNDING[precision] * np.linalg.norm(full)


def test_loss_scaling_keeps_small_gradients_alive():
    data = X, start().predict(X) + 1e-2
    full, half = (change(data, precision=p, batch_size=0, learning_rate=1) for p in (None, "fp16"))
    assert np.linalg.norm(half - full) < 0.05 * np.linalg.norm(full)
    tiny = regressor([1, 2000], dtype="float32")
    tiny.finetune(
        (np.ones((64, 1)), np.full((64, 2000), 1e-3)),
        algo="sgd",
        learning_rate=1,
        batch_size=0,
        epochs=1,
        precision="fp16",
    )
    np.testing.assert_allclose(
        weights(tiny)["out.w"], 1e-6, rtol=1e-2
    )  # Unscaled, each delta is 0.


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_one_overflow_skips_the_whole_update_and_leaves_the_state(where):
    x, y, clean = X.copy(), Y.copy(), np.r_[0:32, 64:96]
    (x if where == "forward" else y)[61] = 1e6
    options = {
        "algo": "adam",
        "momentum": 0.9,
        "precision": "fp16",
        "shuffle": False,
        "micro_batch": 8,
    }
    options |= {"epochs": 1, "learning_rate": 1e-3, "keep_best": False}
    skipped, without = (
        start().finetune(data, (X, Y), **options) for data in [(x, y), (X[clean], Y[clean])]
    )
    assert skipped.history[0]["updates"] == 2
    assert skipped.history[0]["train"] == without.history[0]["train"]
    assert_same_weights(skipped, without, 0 if where == "forward" else 2e-5)  # At half the scale.


def test_overflowing_for_good_is_a_divergence():
    net = start()
    with (
        pytest.warns(TrainingWarning, match="every batch"),
        pytest.raises(DivergenceError, match=r"update 1.*bf16"),
    ):
        net.finetune((X, Y * 1e15), precision="fp16", patience=None)
    assert_same_weights(net, start())


def test_the_scale_grows_again_after_a_calm_stretch():
    scale = LossScale(8.0)
    assert scale.update(is_finite=False)
    for _ in range(1999):
        scale.update(is_finite=True)
    assert scale.factor == 4
    scale.update(is_finite=True)
    assert scale.factor == 8


def test_a_batch_that_overflows_in_every_epoch_does_not_stall_the_others():
    x, y = X.copy(), Y.copy()
    x[5], y[40] = 1e6, 1e9
    net = start().finetune(
        (x, y), (X, Y), algo="sgd", learning_rate=0.01, precision="fp16", shuffle=False, epochs=40
    )
    losses = [row["train"]["loss"] for row in net.history]
    assert losses[-1] < 0.99 * losses[-2]
