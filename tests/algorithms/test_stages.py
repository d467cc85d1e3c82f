import logging

import numpy as np
import pytest
import torch

from layerwise import ConfigurationError, DataError, DivergenceError, TrainingWarning, load

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    learned,
    randomized,
    regression,
    regressor,
    weights,
)
from ..oracle import PlainNet

DATA = regression()
QUICK = {"epochs": 2, "learning_rate": 0.01}


def test_stages_equal_growing_the_net_by_hand():
    options = {"batch_size": 0, "epochs": 3, "learning_rate": 0.1, "momentum": 0.5}
    net = regressor([6, 9, (8, "tanh"), 3])
    expected = weights(net)
    for layers in [6, 9, 3], [6, 9, (8, "tanh"), 3]:
        shallow = regressor(layers)
        for param in shallow.params[:-2]:
            param.set_value(expected[param.name])
        plain = PlainNet(shallow)
        optimizer = torch.optim.SGD(plain.params, lr=0.1, momentum=0.5)
        for _ in range(3):
            plain.descend(optimizer, plain.mse(*DATA))
        expected |= plain.weights()
    assert_same_weights(net.pretrain(DATA, subalgo="sgd", **options), expected, 1e-12)


def test_history_has_one_plain_row_per_epoch():
    net = regressor().pretrain(DATA, algo="SUPERVISED", **QUICK).finetune(DATA, epochs=1)
    columns = "call", "algo", "stage", "epoch", "layer", "updates"
    assert [tuple(row[name] for name in columns) for row in net.history] == [
        *((1, "layerwise", s, e, f"hid{s}", 4 * e) for s in (1, 2, 3) for e in (1, 2)),
        (2, "rmsprop", 1, 1, "out", 4),
    ]
    others = "train", "valid", "best", "learning_rate", "batch_size", "seconds", "peak_bytes"
    assert set(net.history[0]) == {*columns, *others, "before"}
    assert all(row["seconds"] > 0 for row in net.history)


def test_without_a_hidden_layer_one_stage_trains_the_output():
    net = regressor([6, 3]).pretrain(DATA, **QUICK)
    assert_same_weights(net, regressor([6, 3]).finetune(DATA, **QUICK))
    assert weights(net)["out.w"].all()


def test_stage_options_override_stage_by_stage(caplog):
    caplog.set_level(logging.INFO, "layerwise")
    overrides = [{"max_updates": 1}, {"epochs": 3, "subalgo": "adam"}]
    net = regressor().pretrain(DATA, stage_options=overrides, **QUICK)
    assert [row["stage"] for row in net.history] == [1, 2, 2, 2, 3, 3]
    messages = [message for message in caplog.messages if message.startswith("stage")]
    assert messages[3] == (
        "stage 2/3: training hid1, hid2, a temporary head (170 parameters) with adam"
    )
    assert messages[6].startswith("stage 2/3, epoch 3: loss")
    assert messages[7].startswith("stage 2/3: freed")
    assert "head 216 B" in messages[7]
    with pytest.raises(ConfigurationError, match="4 entries"):
        net.pretrain(DATA, stage_options=[{}] * 4)


def finish(net):
    net.pretrain(DATA, **QUICK)


def break_in_stage_one(net):
    with pytest.warns(TrainingWarning, match="never trained hid2, hid3, out"):
        for _ in net.itertrain(DATA, algo="layerwise", **QUICK):
            break


def raise_in_stage_two(net):
    with pytest.raises(ZeroDivisionError):
        net.pretrain(DATA, callback=lambda row: 1 / (row["stage"] - 2) > 0, **QUICK)


@pytest.mark.parametrize("leave", [finish, break_in_stage_one, raise_in_stage_two])
def test_every_way_out_leaves_the_declared_net(leave, path):
    net, start = regressor(), weights(regressor())
    leave(net)
    assert {name: w.shape for name, w in weights(net).items()} == {
        n: w.shape for n, w in start.items()
    }
    assert (weights(net)["hid1.w"] != start["hid1.w"]).any()
    net.save(path)
    assert_same_weights(load(path, "cpu"), net)
    assert net.finetune(DATA, epochs=10, learning_rate=0.01).score(*DATA) > 0.5


def test_pretraining_without_data_runs_first_in_the_next_call(path):
    net = regressor().pretrain(**QUICK)
    for too_early in lambda: net.predict(DATA[0]), lambda: net.save(path):
        with pytest.raises(DataError, match="has not run yet"):
            too_early()
    with pytest.raises(ConfigurationError):
        net.finetune(DATA, epoch=1)
    net.finetune(DATA, epochs=1).finetune(DATA, epochs=1)
    direct = regressor().pretrain(DATA, **QUICK).finetune(DATA, epochs=1).finetune(DATA, epochs=1)
    assert_same_weights(net, direct)
    assert learned(net) == learned(direct)


def test_looking_at_the_model_during_a_run_changes_nothing():
    net = regressor()
    with pytest.warns(TrainingWarning, match="has not reached the output layer"):
        net.pretrain(DATA, callback=lambda row: net.score(*DATA) > 2, **QUICK)
    assert_same_weights(net, regressor().pretrain(DATA, **QUICK))


def test_a_new_call_closes_an_abandoned_run_but_a_callback_cannot_start_one():
    net = regressor()
    abandoned = net.itertrain(DATA, learning_rate=0.01)
    next(abandoned)
    net.finetune(DATA, **QUICK)
    assert list(abandoned) == []
    with pytest.raises(ConfigurationError, match="is being trained"):
        net.finetune(DATA, epochs=1, callback=lambda row: net.finetune(DATA, epochs=1))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_matter(mode):
    with mode():
        net = regressor(dtype="float32").pretrain(DATA, **QUICK)
    assert_same_weights(net, regressor(dtype="float32").pretrain(DATA, **QUICK))


@ignore_advice
@pytest.mark.parametrize("keep_best", [True, False])
@pytest.mark.parametrize(
    ("rule", "rate"), [("sgd", 1e3), ("sgd", 1e30), ("rmsprop", 1e12), ("adam", 1e37)]
)
def test_a_diverging_run_names_its_update_and_keeps_finite_weights(rule, rate, keep_best, path):
    net = regressor(dtype="float32")
    with pytest.raises(DivergenceError, match=r"stage 2/3 diverged (at|after) update \d+"):
        net.pretrain(
            DATA,
            stage_options=[QUICK, {"subalgo": rule, "learning_rate": rate}],
            keep_best=keep_best,
            momentum=0.9,
            save_progress=path,
        )
    assert all(np.isfinite(values).all() for values in weights(net).values())
    assert [row["stage"] for row in load(path).history] == [1, 1]
    if keep_best:
        assert_same_weights(net, load(path))


def test_a_loose_bound_alone_is_no_divergence():
    net, x, y = regressor([20, 20], dtype="float32"), np.zeros((2, 20)), np.zeros((2, 20))
    x[0, 0], y[1, 0] = 1e18, 1e4  # The large input and the large error are in different rows.
    with pytest.warns(TrainingWarning, match="badly scaled"):
        net.finetune((x, y), algo="sgd", learning_rate=1, epochs=1)
    assert net.find("out", "b").get_value()[0] == pytest.approx(500)


def test_dead_units_draw_a_warning_with_the_likely_cause():
    net = regressor()
    net.find("hid1", "b").set_value([-100] * 8 + [100])
    with pytest.warns(TrainingWarning, match="dead.*89% of hid1.*learning_rate") as caught:
        net.finetune(DATA, epochs=3, learning_rate=1e-5)
    assert len(caught) == 1


def test_a_stage_no_better_than_its_start_draws_a_warning():
    x, y = DATA
    with pytest.warns(TrainingWarning, match="no better than its start"):
        net = regressor().finetune((x, y), (x, -y), **QUICK)
    assert_same_weights(net, regressor())


@ignore_advice
def test_pretraining_with_data_replaces_a_request_that_failed():
    net = regressor().pretrain(subalgo="sgd", learning_rate=1e30)
    with pytest.raises(DivergenceError):
        net.finetune(DATA)
    assert net.pretrain(DATA, **QUICK).score(*DATA) > 0


@ignore_advice
def test_a_stage_on_the_real_output_layer_does_not_reset_its_weights():
    def flat_at_zero(output, targets):
        return (output.square() - targets).square()

    net = randomized(regressor([6, 7, 7, 3], loss=flat_at_zero))
    before = weights(net)
    net.pretrain(regression(), head="output", epochs=1, learning_rate=0.0, keep_best=False)
    assert_same_weights(net, before)
