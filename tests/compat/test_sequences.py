"""Callables as data, the helpers that make them, and sampling from a recurrent classifier."""

import contextlib
import itertools

import numpy as np
import pytest

from layerwise import ConfigurationError, DataError, recurrent

from ..helpers import assert_same_weights, classifier, ignore_advice, learned, regression, regressor
from ..zoo import ZOO, conv

pytestmark = ignore_advice

X, Y = regression(96)
SGD = {"algo": "sgd", "learning_rate": 0.05, "epochs": 2, "keep_best": False}


def in_turn(size):
    """Fills the same two arrays each time."""
    starts, x, y = itertools.cycle(range(0, 96, size)), X[:size].copy(), Y[:size].copy()

    def draw():
        rows = slice(start := next(starts), start + size)
        x[:], y[:] = X[rows], Y[rows]
        return x, y

    return draw


def test_a_callable_trains_as_its_batches_would_and_loses_none():
    options = SGD | {"hidden_dropout": 0.2}
    expected = regressor().finetune((X, Y), batch_size=24, shuffle=False, **options)
    net = regressor().finetune(in_turn(8), (X, Y), train_batches=12, accum_steps=3, **options)
    assert_same_weights(net, expected, 1e-12)


def test_an_epoch_and_a_validation_of_a_callable_are_100_batches():
    net = regressor([6, 3], standardize=True).finetune(in_turn(24), in_turn(24), epochs=1)
    assert net.history[0]["updates"] == 100
    assert net.history[0]["valid"] == pytest.approx(net.evaluate((X, Y)))
    assert net.evaluate(in_turn(24)) == pytest.approx(net.evaluate((X, Y)))


def test_a_bad_batch_is_refused_at_the_call_or_when_it_comes():
    with pytest.raises(DataError, match=r"must be \(x, y\)"):
        regressor().itertrain(lambda: X)
    batches = iter([(X, Y), (X, Y[:, :2])])
    with pytest.raises(DataError, match=r"\(96, 2\)"):
        regressor().finetune(lambda: next(batches), (X, Y))


def test_windows_are_aligned_and_reach_both_ends():
    time = np.arange(12)
    x, y = recurrent.batches([time[:, None], -time], steps=10, batch_size=50, rng=1)()
    assert (x.shape, y.shape) == ((50, 10, 1), (50, 10))
    assert (x[..., 0] == -y).all()
    assert (np.diff(y) == -1).all()
    assert set(x[:, 0, 0]) == {0, 1, 2}
    for arrays in [time, time[1:]], [time[:9]]:
        with pytest.raises(DataError, match="one length, of at least steps=10"):
            recurrent.batches(arrays, steps=10)


@pytest.mark.filterwarnings("ignore:training was closed")
def test_a_run_on_random_windows_resumes_to_the_same_bits(path):
    def run(**saving):
        net, windows = regressor([6, (4, "gru"), 4, 3]), recurrent.batches([X, Y], 5, 4)
        options = {"epochs": 2, "iteration_size": 3, "freeze": True, "learning_rate": 0.01}
        return net, net.itertrain(windows, algo="layerwise", **options, **saving)

    unbroken, epochs = run()
    list(epochs)
    for _ in range(5):
        net, epochs = run(save_progress=path, resume=True)
        with contextlib.closing(epochs):
            next(epochs, None)
    assert_same_weights(net, unbroken)
    assert learned(net) == learned(unbroken)
    with pytest.raises(ConfigurationError, match="training data holds other values"):
        net.pretrain(recurrent.batches([X, -Y], 5, 4), save_progress=path, resume=True)


def test_text_labels_common_characters_from_one():
    text = recurrent.Text("abracadabra é é", min_count=2)
    assert text.alpha == " abré"
    assert text.encode("cab") == [0, 2, 3]
    assert text.decode(np.array([0, 2, 5])) == "\0aé"
    assert recurrent.Text("abracadabra", 3).alpha == "a"
    x, y = text.classifier_batches(4, 9, rng=0)()
    assert (x.shape, y.shape) == ((9, 4, 6), (9, 4))
    for inputs, labels in zip(x.argmax(axis=-1), y, strict=True):
        assert text.decode([inputs[0], *labels]) in text.text
        assert (inputs[1:] == labels[:-1]).all()
    for attempt in lambda: text.decode([6]), lambda: text.classifier_batches(15, 1):
        with pytest.raises(DataError):
            attempt()


@pytest.mark.parametrize("hidden", [(16, "lstm"), conv("conv1", 16, 3, border_mode="full")])
def test_a_classifier_continues_as_its_predictions_of_the_whole_sequence_say(hidden):
    net = classifier([4, hidden, 4])
    net.find("out", "w").set_value(1e6 * np.random.default_rng(0).normal(size=(16, 4)))
    labels = [1, 3, 2]
    for label in net.predict_sequence(list(labels), 8):
        assert label == net.predict(np.eye(4)[None, labels])[0, -1]
        labels.append(label)
    assert len(labels) == 11


def test_streams_are_drawn_by_their_odds_and_repeat_with_a_seed():
    net = ZOO["embedding"].random()
    first, second = (list(net.predict_sequence([1, 2], 1, streams=300, rng=4)) for _ in range(2))
    assert first == second
    shares = np.bincount(first[0], minlength=9) / 300
    np.testing.assert_allclose(shares, net.predict_proba([[1, 2]])[0, -1], atol=0.07)


def test_predict_sequence_refuses_what_it_cannot_continue():
    with pytest.raises(DataError, match="from 0 to 8"):
        ZOO["embedding"].new().predict_sequence([9], 3)
    with pytest.raises(ConfigurationError, match="take all 5"):
        classifier([3, (4, "gru"), 5]).predict_sequence([0], 3)
