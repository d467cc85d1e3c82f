"""What pretrain and finetune choose, and that the choice depends only on the data and the net."""

import contextlib
import logging
import time

import numpy as np
import pytest
from torch import nn

import layerwise
from layerwise import ConfigurationError, TrainingWarning
from layerwise.core.errors import MismatchError
from layerwise.core.units import parse_seconds
from layerwise.training import clock, run

from ..helpers import assert_same_weights, classification, ignore_advice, learned, regression
from ..zoo import ZOO

REFERENCE = [8192, 8192, 4096, 2730, 2048, 1025, 1025]
DATA = regression(300)


def new(layers=(6, 24, 24, 3), kind=layerwise.Regressor, **arguments):
    return kind(list(layers), **{"device": "cpu", "dtype": "float64"} | arguments)


def stop_at(epoch):
    return lambda row: row["epoch"] == epoch


def test_no_options_give_a_good_model_from_raw_units(prices):
    train, test = prices
    net = new([4, 64, 64, 1], dtype="float32").pretrain(train, algo="layerwise").finetune(train)
    assert net.score(*test) > 0.95
    assert net.chosen["algo"] == "rmsprop" and net.chosen["valid"] == 0.2


def test_a_run_on_noise_stops_soon_near_the_mean():
    x, y = np.random.default_rng(0).normal(size=(2, 600, 3))
    with pytest.warns(TrainingWarning, match="does not hold for other rows"):
        net = new([3, 64, 3]).finetune((x[:300], y[:300]))
    assert len(net.history) < 100
    assert net.score(x[300:], y[300:]) > -0.05


def test_xor_trains_on_all_its_rows_until_it_is_learned():
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    net = new([2, 8, 2], layerwise.Classifier).finetune((x, y))
    assert net.predict(x).tolist() == y
    assert not any(row["valid"] or row["best"] for row in net.history)


X = DATA[0].astype(float)
AWKWARD = {
    "one row": (X[:1], [[5.0]], lambda net: net.predict(X[:1])[0, 0] == pytest.approx(5)),
    "a constant target": (X, np.full(300, 7.0), lambda net: (net.predict(X) == 7).all()),
    "a column of outliers": (
        np.where(np.arange(300)[:, None] % 150 == 7, [1e12, 0, 0, 0, 0, 0], X),
        X[:, 0],
        lambda net: net.score(X, X[:, 0]) > 0.95,
    ),
    "one class": (X, np.zeros(300, int), lambda net: not net.predict(X).any()),
    "a class with one row": (
        X,
        np.where(np.arange(300) == 9, 2, X[:, 0] > 0),
        lambda net: net.score(X, X[:, 0] > 0) > 0.95,
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data_gives_a_sensible_model(name):
    x, y, is_sensible = AWKWARD[name]
    net = new([6, 16, 3], layerwise.Classifier) if "class" in name else new([6, 16, 1])
    assert is_sensible(net.pretrain((x, y)).finetune((x, y)))


@pytest.mark.parametrize("name", ZOO)
@ignore_advice
def test_every_form_learns_with_no_options(name):
    net, data = ZOO[name].new(), ZOO[name].data(rows=64)
    before = net.evaluate(data)["err"]
    net.pretrain(data, callback=stop_at(3)).finetune(data, data, callback=stop_at(8))
    assert net.evaluate(data)["err"] < before


def test_stages_teach_a_deep_logistic_net():
    data = classification(600)
    net = new([6, *[(16, "logistic")] * 8, 3], layerwise.Classifier).pretrain(data)
    assert net.score(*data) > 0.9


def test_what_was_chosen_can_be_given_and_repeats_the_call():
    data = classification(300)
    first = new([6, 64, 3], layerwise.Classifier).finetune(data, callback=stop_at(4))
    again = new([6, 64, 3], layerwise.Classifier)
    assert_same_weights(again.finetune(data, callback=stop_at(4), **first.chosen), first)
    assert again.chosen == first.chosen == first.plan(rows=300).chosen
    assert all(first.chosen[name] for name in ("average", "hidden_dropout", "weight_decay"))
    with pytest.raises(TypeError):
        first.chosen["epochs"] = 1


def test_so_it_does_where_all_rows_train():
    first = new().finetune(DATA, epochs=2)
    assert_same_weights(new().finetune(DATA, **first.chosen), first)


def test_a_given_rate_is_kept_and_gets_nothing_else():
    net = new().finetune(DATA, learning_rate=3e-3, callback=stop_at(2))
    extras = "momentum", "weight_decay", "average", "schedule", "warmup_steps", "hidden_dropout"
    assert not any(net.chosen[name] for name in extras)
    assert [(row["learning_rate"], row["batch_size"]) for row in net.history] == [(3e-3, 32)] * 2


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, "whitened"),
        ({"epochs": 2}, "whitened"),
        ({"learning_rate": 1e-5}, "rmsprop"),
        ({"momentum": 0.5}, "rmsprop"),
        ({"weight_l2": 0.1}, "rmsprop"),
        ({"subalgo": "adam"}, "adam"),
    ],
    ids=str,
)
def test_wide_stages_are_whitened_unless_an_option_is_for_another_rule(options, rule):
    net = layerwise.Regressor([2048, 16, 16, 1], device="cpu")
    assert net.plan("layerwise", 30_000, **options).chosen["subalgo"] == rule


@pytest.mark.parametrize(
    ("kind", "layers", "rows", "rule"),
    [
        (layerwise.Classifier, [4096, 8192, 16, 2], 300, "rmsprop"),
        (layerwise.Classifier, [4096, 8192, 16, 2], 2000, "whitened"),
        (layerwise.Classifier, [2048, 16, 2], 2000, "rmsprop"),
        (layerwise.Regressor, [2048, 16, 2], 2000, "whitened"),
        (layerwise.Regressor, [2048, 16, 2], 300, "rmsprop"),
        (layerwise.Regressor, [16, 2048, 2], 2000, "rmsprop"),
    ],
)
def test_stages_are_whitened_for_a_costly_net_or_a_wide_regression(kind, layers, rows, rule):
    assert kind(layers, device="cpu").plan("layerwise", rows).chosen["subalgo"] == rule


def test_a_wider_layer_gets_a_lower_rate_and_momentum_is_allowed_for():
    net = new([20, 2000, 1])
    rates, without = (net.plan(momentum=m).chosen["learning_rate"] for m in (0.9, 0))
    assert rates["hid1"] > 10 * rates["out"]
    assert without == pytest.approx({name: 10 * rate for name, rate in rates.items()})


def reference_plans(card):
    net = layerwise.Regressor(REFERENCE, device="card")
    plans = [net.plan(algo, 30_000) for algo in ("layerwise", "rmsprop")]
    tight = [net.plan(algo, 30_000, memory_budget="300MB") for algo in ("layerwise", "rmsprop")]
    return [[(x.chosen, x.peak_bytes, x.host_bytes) for x in some] for some in (plans, tight)]


def test_the_reference_net_fits_4_gb_and_a_budget_changes_no_choice(on_card):
    for (chosen, peak, _), (tight, least, offloaded) in zip(*on_card(reference_plans), strict=True):
        assert chosen == tight
        assert least <= 300e6 < peak < 4e9 and offloaded


def trained(rank=0, device="cpu", **options):
    data = classification(400)
    net = new([6, 64, 64, 3], layerwise.Classifier, device=device)
    net.pretrain(data, callback=stop_at(1), **options)
    return net.finetune(data, callback=stop_at(2), **options)


def weights_and_choices(*arguments, **options):
    net = trained(*arguments, **options)
    return {param.name: param.get_value() for param in net.params}, dict(net.chosen)


def on_a_tight_card(card):
    return weights_and_choices(device="card", memory_budget=320_000)


def test_a_budget_a_device_and_two_processes_give_the_same_run(on_card, worker_pools):
    alone = trained()
    shared = worker_pools[2].results(weights_and_choices)
    for found, chosen in on_card(on_a_tight_card), *shared:
        assert chosen == alone.chosen
        assert_same_weights(found, alone, 1e-9)


@pytest.mark.parametrize("call", ["pretrain", "finetune"])
def test_a_run_stopped_after_every_epoch_ends_with_the_same_bits(call, path):
    def interrupt(row):
        if row["epoch"] < 4:
            raise KeyboardInterrupt
        return True

    unbroken, net = getattr(new(), call)(DATA, callback=stop_at(4)), None
    while net is None:
        with contextlib.suppress(KeyboardInterrupt):
            net = getattr(new(), call)(DATA, callback=interrupt, save_progress=path, resume=True)
    assert_same_weights(net, unbroken)
    assert learned(net) == learned(unbroken)
    assert layerwise.load(path).chosen == net.chosen == unbroken.chosen


@pytest.mark.parametrize("valid", [None, regression(50, seed=1)], ids=["all train", "validated"])
def test_more_epochs_extend_a_run_that_averages(valid, path):
    new().finetune(DATA, valid, epochs=2, save_progress=path)
    net = new().finetune(DATA, valid, epochs=4, save_progress=path, resume=True)
    assert_same_weights(net, new().finetune(DATA, valid, epochs=4))


@pytest.mark.parametrize(("first", "second"), [({"lr": 1e-3}, {}), ({}, {"lr": 1e-3})])
def test_a_resumed_call_cannot_drop_or_add_an_option(first, second, path):
    new().finetune(DATA, epochs=1, save_progress=path, **first)
    with pytest.raises(MismatchError, match="learning_rate was"):
        new().finetune(DATA, epochs=2, save_progress=path, resume=True, **second)


def test_a_resumed_call_without_epochs_gets_an_end(path):
    new().finetune(DATA, epochs=3, save_progress=path)
    net = new().finetune(DATA, save_progress=path, resume=True, callback=stop_at(5))
    assert len(net.history) == 5 < net.chosen["epochs"] and net.chosen["patience"]


def test_a_head_gets_the_rate_of_its_own_width():
    rates = new([6, 4096, 64, 1]).plan("layerwise", 500).chosen["learning_rate"]
    assert rates["out"] == rates["hid2"] < rates["hid1"] / 10


def test_deferred_pretraining_chooses_as_the_two_calls_do():
    deferred = new().pretrain().finetune(DATA, callback=stop_at(2))
    assert_same_weights(deferred, new().pretrain(DATA).finetune(DATA, callback=stop_at(2)))


def test_theanets_calls_choose_and_scale_nothing():
    net, plain = new(), new(standardize=False)
    assert net.train(DATA, epochs=2) == plain.train(DATA, epochs=2)
    assert_same_weights(net, plain)
    assert (net.chosen["learning_rate"], net.chosen["momentum"]) == (1e-4, 0)
    assert net.history[-1]["valid"] is None


def test_the_log_and_the_plan_say_what_was_chosen(caplog):
    caplog.set_level(logging.INFO, "layerwise")
    net = new().finetune(DATA, callback=stop_at(1))
    scaling, *choices = caplog.messages[:4]
    assert scaling == "Inputs are standardized. Targets are standardized."
    assert choices[0] == "20% of the rows are held out for validation."
    assert f"learning_rate={net.chosen['learning_rate']:g}, momentum=0.9" in choices[1]
    assert "\n".join(choices) in str(new().plan(rows=300))


def test_the_log_names_a_stage_that_is_worse_than_a_shallower_one(caplog):
    caplog.set_level(logging.INFO, "layerwise")
    new([6, 32, 1, 3]).pretrain(DATA, 0.2, epochs=5, learning_rate=0.01)
    assert any(x.startswith("stage 2/2 is worse than stage 1") for x in caplog.messages)


@pytest.mark.parametrize("limit", [2, "0.5min"])
def test_a_time_limit_ends_in_time_with_every_layer_trained(limit, monkeypatch):
    class Clock:  # Each update takes a tenth of a second.
        now, perf_counter = 0.0, time.perf_counter

        @classmethod
        def monotonic(cls):
            return cls.now

    def schedule(updates):
        Clock.now += 0.1
        return 1.0

    for module in clock, run:
        monkeypatch.setattr(module, "time", Clock)
    net = new().pretrain(DATA, epochs=10**6, schedule=schedule, time_limit=limit)
    seconds = 30 if isinstance(limit, str) else limit
    assert 0.3 * seconds < Clock.now <= seconds
    assert {row["stage"] for row in net.history} == {1, 2}
    assert net.score(*DATA) > 0.1


@ignore_advice
def test_with_no_time_at_all_each_stage_makes_one_update():
    net = new().pretrain(DATA, time_limit=1e-9)
    assert [row["updates"] for row in net.history] == [1, 1]
    assert net.predict(DATA[0]).std(axis=0).all()


def test_times_are_read_as_people_write_them():
    times = {"90": 90, "90s": 90, "10min": 600, " 1.5 Hours": 5400, "1h 30min": 5400, "2h30m": 9000}
    assert {text: parse_seconds(text) for text in times} == times
    for bad in "soon", "10ms", "-1s", "1 month", 0, True:
        with pytest.raises(ConfigurationError, match="time_limit must be seconds above 0"):
            new().finetune(DATA, time_limit=bad)


def test_batch_norm_is_not_averaged():
    net = new([6, nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)), 3]).finetune(DATA, epochs=2)
    assert (net.chosen["average"], net.chosen["schedule"]) == (0, "cosine")


@pytest.mark.filterwarnings("ignore:training was closed")
@pytest.mark.parametrize("algo", ["layerwise", "pretrain"])
def test_a_model_whose_output_was_never_trained_refuses_to_predict(algo, path):
    epochs = (net := new()).itertrain(DATA, algo=algo, save_progress=path)
    next(epochs)
    epochs.close()
    for stopped in net, layerwise.load(path):
        with pytest.raises(ConfigurationError, match="has not reached the output layer"):
            stopped.predict(DATA[0])
        assert stopped.feed_forward(DATA[0])["hid1:out"].any()
    assert net.finetune(DATA, epochs=20).score(*DATA) > 0.5


def test_advice_names_only_causes_that_hold():
    x, y = np.random.default_rng(0).normal(size=(2, 400, 8))
    with pytest.warns(TrainingWarning, match=r"learning_rate=0\.3 is high") as caught:
        new([8, 64, 8], standardize=True).finetune((x, y), 0.25, lr=0.3, epochs=2)
    assert not any("standardize" in str(each.message) for each in caught)
    with pytest.warns(TrainingWarning) as caught:
        new([8, 64, 8], standardize=False).finetune((1e3 * x, y), 0.25, lr=3e-3, epochs=1)
    (said,) = [str(x.message) for x in caught if "no better" in str(x.message)]
    assert "inputs are around" in said and "learning_rate" not in said
