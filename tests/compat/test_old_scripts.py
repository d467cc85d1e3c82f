"""Scripts and files from theanets, as their owners would run them."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import layerwise as theanets

from ..helpers import assert_same_weights, classification, ignore_advice, regression, regressor
from ..theanets import old_pickles as old

pytestmark = ignore_advice

PICKLES = Path(__file__).parents[1] / "fixtures/theanets/pickles"
EXPECTED = json.loads((PICKLES / "expected.json").read_text())
DATA = list(regression())


def test_the_layerwise_then_rmsprop_script_runs_unchanged(path):
    n, out = 20, 2
    (x, y), (vx, vy) = (regression(rows, n, out, seed=rows) for rows in (96, 60))
    with pytest.warns(theanets.TrainingWarning, match="not a whole number; using 6"):
        layers = [n, n, n / 2, n / 3, n / 4, out, out]
        net = theanets.Experiment(theanets.Regressor, layers=layers).network
    options = {"learning_rate": 1e-3, "save_every": 25, "patience": 6, "min_improvement": 0.1}
    options |= {"save_progress": path, "momentum": 0.9}
    net.train([x, y], [vx, vy], algo="layerwise", batch_size=32, **options)
    pretrained = net.score(vx, vy)
    net.train([x, y], [vx, vy], algo="rmsprop", batch_size=4096, **options)
    assert net.score(vx, vy) >= pretrained > 0.3
    with open(path, "rb") as file:
        assert_same_weights(pickle.load(file), net)


@pytest.mark.parametrize("name", EXPECTED)
def test_an_old_pickle_gives_its_output_and_trains_on(name, path):
    case, net = EXPECTED[name], theanets.load(PICKLES / name)
    assert type(net).__name__ == case["model"]
    output = getattr(net, "predict_proba", net.predict)(case["x"])
    np.testing.assert_allclose(output, case["output"], atol=2e-6, rtol=0)
    data = [case["x"]] if case["model"] == "Autoencoder" else [case["x"], net.predict(case["x"])]
    net.finetune(data, epochs=1).save(path)
    assert_same_weights(theanets.load(path), net)
    net.load(PICKLES / name)
    np.testing.assert_array_equal(getattr(net, "predict_proba", net.predict)(case["x"]), output)


def test_an_old_model_with_an_unsupported_loss_predicts_and_asks_for_another():
    source = old.net(losses=[old.loss("theanets.losses.MaximumMeanDiscrepancy")])
    net = theanets.load(io.BytesIO(old.dumps(source)))
    x = np.ones((2, net.layers[0].size))
    with pytest.raises(theanets.ConfigurationError, match=r"'mmd'.*set_loss"):
        net.evaluate([x, net.predict(x)])
    net.set_loss("mse")
    assert net.evaluate([x, net.predict(x)])["loss"] == pytest.approx(0)


def test_training_never_writes_over_an_old_pickle(path):
    path.write_bytes(original := (PICKLES / "0.7.3-py2-regressor.pkl").read_bytes())
    with pytest.warns(theanets.TrainingWarning, match="moved"):
        regressor().finetune(DATA, epochs=1, save_progress=path)
    assert original in [file.read_bytes() for file in path.parent.iterdir()]


def test_the_long_paths_lead_to_the_same_classes():
    assert theanets.feedforward.Regressor is theanets.recurrent.Regressor is theanets.Regressor
    assert theanets.convolution.Classifier is theanets.Classifier
    assert theanets.main.Experiment is theanets.Experiment
    net = theanets.graph.Network.load(PICKLES / "0.6.2-py2-tied.pkl")
    assert isinstance(net, theanets.feedforward.Autoencoder)
    assert isinstance(net, theanets.Network)


@pytest.mark.parametrize(
    "older",
    [
        {"optimize": "rprop", "num_updates": 2, "hidden_dropouts": 0.1, "gradient_clip": 0.01},
        {"algorithm": "RProp", "max_updates": 2, "hidden_dropout": 0.1, "max_gradient_clip": 0.01},
    ],
)
def test_older_spellings_mean_the_same(older):
    expected, net = regressor(loss="mae"), regressor(loss="MeanAbsoluteError")
    today = {"epochs": 2, "hidden_dropout": 0.1, "input_dropout": 0.2, "max_gradient_elem": 0.01}
    assert net.train(DATA, input_dropouts=0.2, **older) == expected.train(
        DATA, None, "rprop", **today
    )
    assert_same_weights(net, expected)


def test_an_experiment_gives_its_options_as_defaults(path):
    x, labels = classification()
    experiment = theanets.Experiment(
        theanets.Classifier,
        layers=(6, 8, (7, "relu"), 3),
        hidden_activation="tanh",
        optimize="nag",
        momentum=0.5,
        num_updates=2,
        rng=5,
    )
    expected = theanets.Classifier([6, (8, "tanh"), 7, ("classifier", 3)], rng=5)
    assert experiment.train([x, labels]) == expected.train(
        [x, labels], algo="nag", momentum=0.5, epochs=2
    )
    later = experiment.itertrain(train_set=[x, labels], optimize="layerwise sgd", epochs=1)
    assert len(list(later)) == 3
    experiment.save(path)
    for other in theanets.Experiment(path), theanets.Experiment(experiment.network):
        assert_same_weights(other.network, experiment.network)
    assert experiment.load(PICKLES / "0.6.2-py2-tied.pkl") is experiment.network
    assert expected.classify([x[0]]).shape == (1,)


def test_an_experiment_ties_weights_and_sets_the_output_activation():
    arguments = {"tied_weights": True, "output_activation": "sigmoid"}
    net = theanets.Experiment(theanets.Autoencoder, (6, 4, 2, 4, 6), **arguments).network
    expected = theanets.Autoencoder([6, 4, 2, ("tied", 4), ("tied", "logistic")])
    np.testing.assert_array_equal(net.predict(DATA[0]), expected.predict(DATA[0]))


@pytest.mark.parametrize(
    ("name", "attempt"),
    [
        ("hf", lambda name: regressor().train(DATA, optimize=name)),
        ("esgd", lambda name: regressor().pretrain(DATA, subalgo=name)),
        ("arrnn", lambda name: regressor([3, (4, name), 2])),
        ("lrrnn", lambda name: regressor([3, {"form": "bidirectional", "worker": name}, 2])),
    ],
)
def test_what_is_not_supported_says_so_by_name(name, attempt):
    with pytest.raises(theanets.ConfigurationError, match=f"'{name}' is not supported"):
        attempt(name)
