import numpy as np
import pytest
import torch

import layerwise
from layerwise import ConfigurationError
from layerwise.network.noise import Noise

from ..helpers import (
    assert_same_weights,
    classifier,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)

pytestmark = ignore_advice


def perturbed(noise, key=(1,)):
    return noise.apply(key, 0, "a:out", torch.ones(400, 501, dtype=torch.float64)).numpy()


def test_dropout_keeps_the_mean():
    values = perturbed(Noise({}, {"a:out": 0.2}))
    assert np.unique(values).tolist() == [0, 1.25]
    assert values.mean() == pytest.approx(1, abs=0.005)
    assert len(np.unique(values, axis=0)) == len(values)


def test_noise_is_normal_and_new_for_each_key():
    first, second = (perturbed(Noise({"a:out": 0.5}, {}), (key,)).ravel() - 1 for key in (1, 2))
    assert (first.mean(), first.std()) == pytest.approx((0, 0.5), abs=0.005)
    assert (np.abs(first) > 1).mean() == pytest.approx(0.0455, abs=0.003)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def trained(**options):
    net = randomized(regressor())
    return net.finetune(regression(), epochs=1, keep_best=False, learning_rate=0.01, **options)


@pytest.mark.parametrize("kind", ["dropout", "noise"])
@pytest.mark.parametrize(
    ("role", "pattern"), [("input", "in:out"), ("hidden", "hid*"), ("output", "out:out")]
)
def test_roles_are_short_for_patterns(kind, role, pattern):
    by_role = trained(**{f"{role}_{kind}": 0.3})
    assert_same_weights(by_role, trained(**{kind: {pattern: 0.3}}))
    assert (weights(by_role)["out.w"] != weights(trained())["out.w"]).any()


def test_every_update_draws_anew_and_validation_not_at_all():
    data = regression()
    net = randomized(regressor())
    net.finetune(
        data, data, epochs=3, learning_rate=0, batch_size=0, shuffle=False, hidden_dropout=0.5
    )
    assert len({row["train"]["loss"] for row in net.history}) == 3
    assert net.history[-1]["valid"] == pytest.approx(net.evaluate(data))


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ConfigurationError, match="did you mean 'hid1:out'"):
        trained(dropout={"hid1:ot": 0.1})


def test_a_prediction_draws_anew_unless_it_has_a_seed():
    net, x = layerwise.Regressor([50, 50], device="cpu"), np.ones((600, 50))
    net.find("out", "w").set_value(np.eye(50))
    first, second = (net.predict(x, input_dropout=0.2) for _ in range(2))
    assert set(first.flat) == {0, 1.25} and first.mean() == pytest.approx(1, abs=0.02)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) > 1190
    seeded = net.predict(x, noise={"out": 2}, rng=1)
    assert seeded.std() == pytest.approx(2, rel=0.02)
    np.testing.assert_array_equal(net.predict(x[:300], output_noise=2, rng=1), seeded[:300])
    random = np.random.default_rng(0)
    assert (
        net.predict(x, input_noise=1, rng=random) != net.predict(x, input_noise=1, rng=random)
    ).any()
    np.testing.assert_array_equal(net.predict(x), x)


def test_a_classifiers_three_answers_share_a_seeds_noise():
    net, x = randomized(classifier()), regression()[0]
    noise = {"hidden_dropout": 0.5, "rng": 3}
    labels = net.predict(x, **noise)
    assert (labels != net.predict(x)).any()
    for scores in net.predict_proba, net.predict_logit:
        np.testing.assert_array_equal(scores(x, **noise).argmax(1), labels)
