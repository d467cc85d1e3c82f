import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_iris, make_friedman1
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import layerwise
from layerwise.data.sources.selections import hold_out
from layerwise.sklearn import LayerwiseClassifier, LayerwiseRegressor

from .helpers import ignore_advice

pytestmark = ignore_advice

# Few epochs, for speed; benchmarks/estimators.py runs the checks on the defaults.
QUICK = {"hidden_layer_sizes": (16,), "epochs": 12, "learning_rate": 0.1, "device": "cpu"}


@parametrize_with_checks([LayerwiseRegressor(**QUICK), LayerwiseClassifier(**QUICK)])
@pytest.mark.filterwarnings("default")
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_a_grid_search_over_a_pipeline_with_text_labels():
    iris = load_iris(as_frame=True)
    labels = pd.Series(iris.target_names[iris.target])
    pipeline = make_pipeline(StandardScaler(), LayerwiseClassifier(random_state=0, epochs=30))
    search = GridSearchCV(pipeline, {"layerwiseclassifier__learning_rate": [1e-6, 3e-2]}, cv=2)
    search.fit(iris.data, labels)
    assert search.best_params_ == {"layerwiseclassifier__learning_rate": 3e-2}
    assert search.best_score_ > 0.9
    assert search.predict(iris.data[:1]) == ["setosa"]


def test_the_defaults_learn_unscaled_data_and_pretrain_a_deep_net():
    x, y = make_friedman1(400, random_state=0)
    x = x * 1000 + 5000
    estimator = LayerwiseRegressor((32, 32), 0, epochs=100).fit(x[:300], y[:300] * 100)
    assert estimator.score(x[300:], y[300:] * 100) > 0.85
    assert [row["algo"] for row in estimator.net_.history[19:61:20]] == ["layerwise"] * 2 + [
        "rmsprop"
    ]


def test_a_clone_repeats_and_options_reach_the_model():
    x, y = make_friedman1(100, random_state=0)
    first = LayerwiseRegressor(
        random_state=3, epochs=50, validation_fraction=0.2, options={"callback": bool}
    )
    np.testing.assert_array_equal(first.fit(x, y).predict(x), clone(first).fit(x, y).predict(x))
    assert len(first.loss_curve_) == 1
    with pytest.raises(layerwise.ConfigurationError, match="did you mean 'momentum'"):
        first.set_params(options={"momentun": 0.9}).fit(x, y)


def test_options_go_to_the_call_that_they_are_for():
    x, y = make_friedman1(100, random_state=0)
    options = {
        "freeze": True,
        "stage_options": [{}, {"epochs": 3}],
        "subalgo": "adamw",
        "max_updates": 5,
    }
    estimator = LayerwiseRegressor((8, 8), 0, activation="identity", options=options)
    assert len(estimator.fit(x, y).loss_curve_) == 1 + 3 + 5


def test_targets_with_a_large_offset_survive_float32_features():
    x = make_friedman1(100, random_state=0)[0].astype(np.float32)
    y = x[:, 0].astype(float) + 1.7e9
    assert LayerwiseRegressor(8, 0, epochs=100).fit(x, y).score(x, y) > 0.8


def test_several_labels_a_row():
    x = make_friedman1(300, random_state=0)[0]
    y = x[:, :3] > 0.5
    estimator = LayerwiseClassifier(random_state=0, epochs=60).fit(x, y)
    assert estimator.predict(x).dtype == bool and estimator.score(x, y) > 0.9
    np.testing.assert_allclose(np.exp(estimator.predict_log_proba(x)), estimator.predict_proba(x))


def test_partial_fit_learns_chunk_by_chunk():
    x, y = load_iris(return_X_y=True)
    estimator, chunks = LayerwiseClassifier(random_state=0), np.arange(150).reshape(-1, 5).T
    with pytest.raises(ValueError, match="classes must be passed"):
        estimator.partial_fit(x, y)
    for rows in [*chunks] * 8:
        estimator.partial_fit(x[rows], y[rows] * 2, [4, 2, 0])
    assert estimator.score(x, y * 2) > 0.9 and len(estimator.loss_curve_) == 40
    with pytest.raises(ValueError, match="has the label"):
        estimator.partial_fit(x, y)


@pytest.mark.parametrize(
    ("kind", "mark"), [(LayerwiseClassifier, -1), (LayerwiseRegressor, np.nan)]
)
def test_unlabelled_rows_serve_only_unsupervised_pretraining(kind, mark):
    x, y = load_iris(return_X_y=True)
    few = np.where(has_label := np.arange(150) % 5 == 0, y, mark)
    estimator = kind(8, 0, epochs=5, batch_size=10, pretrain="pretrain", unlabelled=mark)
    rows = estimator.fit(x, few).net_.history
    assert [(row["algo"], row["updates"]) for row in rows[:2]] == [("pretrain", 15), ("rmsprop", 3)]
    np.testing.assert_array_equal(
        estimator.transform(x), estimator.net_.feed_forward(x)["hid1:out"]
    )
    with pytest.warns(layerwise.TrainingWarning, match="unlabelled rows are left out"):
        estimator.set_params(pretrain=None).fit(x, few)
    want = kind(8, 0, epochs=5, batch_size=10).fit(x[has_label], y[has_label])
    np.testing.assert_array_equal(estimator.predict(x), want.predict(x))


def test_class_weights_go_by_the_callers_labels():
    x, y = load_iris(return_X_y=True)
    net = LayerwiseClassifier(8, 0, epochs=9, options={"class_weight": {2: 5}}).fit(x, y + 1)
    want = LayerwiseClassifier(8, 0, epochs=9).fit(x, y, np.where(y == 1, 5, 1))
    np.testing.assert_allclose(net.predict_proba(x), want.predict_proba(x))


def test_class_weights_may_name_a_class_that_a_fold_lacks():
    x, y = (part[:100] for part in load_iris(return_X_y=True))

    def fitted(weights):
        return LayerwiseClassifier(8, 0, epochs=2, options={"class_weight": weights}).fit(x, y)

    got, want = fitted({0: 1, 1: 3, 2: 5}), fitted({0: 1, 1: 3})
    np.testing.assert_array_equal(got.predict_proba(x), want.predict_proba(x))
    with pytest.raises(layerwise.ConfigurationError, match="has the label 2"):
        fitted({1: 3, 2: 5})


def test_the_net_knows_the_columns_by_name():
    x, y = load_iris(return_X_y=True, as_frame=True)
    estimator = LayerwiseClassifier(8, 0, epochs=5).fit(x, y)
    np.testing.assert_array_equal(estimator.net_.predict(x.iloc[:, ::-1]), estimator.predict(x))


@pytest.mark.parametrize("budget", [None, "1GB"])
def test_partial_fit_carries_on_as_torchs_adam_does_even_through_a_pickle(budget):
    x, y = make_friedman1(128, random_state=0)
    rule = {"algo": "adam", "learning_rate": 0.01, "weight_decay": 0, "dropout": 0}
    rule |= {"batch_size": 128, "memory_budget": budget, "device": "cpu"}
    options = {"momentum": 0, "betas": (0.9, 0.999), "rms_regularizer": 1e-8}
    estimator = LayerwiseRegressor(4, 0, activation="tanh", options=options, **rule)
    for _ in range(5):
        estimator = pickle.loads(pickle.dumps(estimator.partial_fit(x, y)))
    start = layerwise.Regressor([10, (4, "tanh"), 1], rng=estimator.net_._state.seed)
    params = [torch.tensor(p.get_value()).double().requires_grad_() for p in start.params]
    scales, optimizer = estimator.net_._state.preprocessor, torch.optim.Adam(params, 0.01)
    inputs = torch.tensor((x - scales.input_scale.mean) / scales.input_scale.spread)
    targets = torch.tensor((y - y.mean()) / y.std())[:, None]
    for _ in range(5):
        optimizer.zero_grad()
        output = (inputs @ params[0] + params[1]).tanh() @ params[2] + params[3]
        (output - targets).square().mean().backward()
        optimizer.step()
    for ours, theirs in zip(estimator.net_.params, params, strict=True):
        np.testing.assert_allclose(ours.get_value(), theirs.detach(), atol=1e-5)


def test_partial_fit_row_by_row_learns_the_mean_in_any_units():
    random = np.random.default_rng(0)
    x, estimator = random.normal(size=(200, 2)), LayerwiseRegressor(random_state=0)
    y = 1000 * np.stack([x[:, 0], random.random(200) < 0.25], axis=1)
    for row in range(200):
        estimator.partial_fit(500 + 100 * x[row : row + 1], y[row : row + 1])
    found = estimator.predict(500 + 100 * x)
    assert np.mean((found[:, 0] - y[:, 0]) ** 2) < 0.25 * y[:, 0].var()
    assert found[:, 1].mean() == pytest.approx(y[:, 1].mean(), rel=0.4)


def test_metrics_get_the_callers_labels():
    x, y = load_iris(return_X_y=True)
    y, options = 1 + (y > 0), {"metrics": {"f1": f1_score, "auc": roc_auc_score}}
    estimator = LayerwiseClassifier(8, 0, epochs=2, options=options).fit(x, y)
    found = [row for row in estimator.net_.history if row["best"]][-1]["valid"]
    held = hold_out(0.2, 150, estimator.net_._state.seed)[1].all_rows()
    x, y = x[held], y[held]
    assert found["f1"] == f1_score(y, estimator.predict(x))
    assert found["auc"] == roc_auc_score(y, estimator.predict_proba(x)[:, 1])


@pytest.mark.filterwarnings("ignore:the unlabelled rows are left out")
@pytest.mark.parametrize(
    ("gap", "mark"), [(np.nan, np.nan), (None, np.nan), (pd.NA, np.nan), (-1, -1)]
)
def test_the_mark_is_never_a_class(gap, mark):
    x, y = load_iris(return_X_y=True)
    labels = ["abc"[label] if row % 2 else gap for row, label in enumerate(y)]
    estimator = LayerwiseClassifier(8, 0, unlabelled=mark).partial_fit(x, labels, [gap, *"abc"])
    assert estimator.classes_.tolist() == list("abc")
    assert estimator.score(x, labels) == np.mean(estimator.predict(x[1::2]) == labels[1::2])
