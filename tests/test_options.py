import numpy as np
import pytest

from layerwise import ConfigurationError, TrainingWarning

from .helpers import assert_same_weights, regression, regressor

DATA = regression()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rte": 0.1}, "did you mean 'learning_rate'"),
        ({"algo": "rmsprob"}, "did you mean 'rmsprop'"),
        ({"algo": "layerwise", "subalgo": "layerwise"}, "unknown subalgo"),
        ({"momentum": 1}, "momentum must be at least 0 and below 1, not 1"),
        ({"learning_rate": "0.1"}, "learning_rate must be"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"learning_rate": 10**400}, "learning_rate must be"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"epochs": True}, "epochs must be"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"dropout": 0.5}, "dropout must be a dict"),
        ({"schedule": "cosine"}, "needs epochs"),
        ({"epochs": 1, "max_updates": 2}, "another name for epochs"),
        ({"resume": True}, "needs save_progress"),
        ({"resume": True, "save_progress": "a-{}.pkl"}, "one fixed file"),
        ({"stage_options": {"epochs": 1}}, "one dict of options per stage"),
        ({"stage_options": [{"epoch": 1}]}, "did you mean 'epochs'"),
        ({"stage_options": [{"resume": True}]}, "whole call"),
        ({"epoch": 1, "momentum": -1}, "(?s)'epoch'.*momentum"),
    ],
)
def test_a_bad_option_is_refused_at_the_call(options, message):
    with pytest.raises(ConfigurationError, match=message):
        regressor().itertrain(DATA, **options)
    with pytest.raises(ConfigurationError, match=message):
        regressor().pretrain(**options)


@pytest.mark.parametrize(
    "arguments",
    [
        {"loss": "mes"},
        {"dtype": "int8"},
        {"device": "gpu"},
        {"device": "cuda:99"},
        {"device": "meta"},
        {"rng": 0.5},
    ],
)
def test_a_bad_model_argument_is_refused_by_name(arguments):
    with pytest.raises(ConfigurationError, match=next(iter(arguments))):
        regressor(**arguments)


def test_other_names_and_numpy_scalars_mean_the_same(path):
    plain = {"epochs": 2, "train_batches": 2, "valid_batches": 2, "weight_l2": 0.5}
    other = {"max_updates": np.int64(2), "iteration_size": 2.0, "weight_decay": np.float32(0.5)}
    with pytest.warns(TrainingWarning, match="weight_decay means weight_l2"):
        net = regressor(dtype=np.float64).finetune(
            DATA, algo="RMSProp", save_progress=path, **other
        )
    assert_same_weights(net, regressor().finetune(DATA, **plain))


@pytest.mark.parametrize("options", [{"subalgo": "adam"}, {"save_every": 5}])
def test_an_option_without_effect_draws_a_warning(options):
    with pytest.warns(TrainingWarning, match="has no effect"):
        regressor().finetune(DATA, epochs=1, **options)
