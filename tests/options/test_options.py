import numpy as np
import pytest
import torch

import layerwise
from layerwise import ConfigurationError, TrainingWarning
from layerwise.optim.rules import RULES
from layerwise.options.declaration import options_in
from layerwise.options.groups import OptimizerOptions
from layerwise.sklearn import LayerwiseRegressor

from ..helpers import assert_same_weights, ignore_advice, regression, regressor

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
        ({"schedule": "cosine", "epochs": None}, "needs epochs"),
        ({"epochs": 1, "max_updates": 2}, "another name for epochs"),
        ({"resume": True}, "needs save_progress"),
        ({"resume": True, "save_progress": "a-{}.pkl"}, "one fixed file"),
        ({"stage_options": {"epochs": 1}}, "one dict of options per stage"),
        ({"stage_options": [{"epoch": 1}]}, "did you mean 'epochs'"),
        ({"stage_options": [{"resume": True}]}, "whole call"),
        ({"epochs": -1, "resume": True}, "(?s)epochs must.*needs save_progress"),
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


@ignore_advice
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subalgo": "adam"}, "subalgo has no effect with algo='rmsprop'"),
        ({"save_every": 5}, "save_every has no effect without save_progress"),
        ({"betas": (0.5, 0.5)}, "betas has no effect with the rule 'rmsprop'.* of adam, adamw"),
        ({"algo": "adadelta", "learning_rate": 0.1}, "learning_rate has no effect"),
        ({"algo": "adam", "betas": (0.5, 0.5), "beta1_halflife": 3}, "beta1_halflife .* betas"),
        ({"nesterov": True, "lr": 0.01}, "nesterov has no effect without momentum"),
        ({"algo": "nag", "nesterov": False, "momentum": 0.5}, "nesterov .* rule 'nag'"),
        ({"algo": "nag", "nesterov": None}, "nesterov .* rule 'nag'"),
        ({"algo": "sample", "momentum": None}, "momentum .* algo='sample'"),
        ({"freeze": True}, "freeze has no effect"),
        ({"algo": "local", "freeze": 1}, "freeze has no effect with algo='local'"),
        ({"head": lambda shape, size: None}, "head has no effect"),
        ({"algo": "local", "recompute": True}, "recompute has no effect"),
        ({"contractive": 0.1, "recompute": True}, "recompute has no effect with contractive"),
        ({"algo": "sample", "hidden_dropout": 0.1}, "hidden_dropout .* algo='sample'"),
        ({"algo": "sample", "momentum": 0.5}, "momentum .* algo='sample'"),
        ({"algo": "layerwise", "subalgo": "sgd", "gamma": 1}, "gamma .* rule 'sgd'"),
        ({"algo": "layerwise", "stage_options": [{"final_lr": 1}]}, "final_lr .* 'rmsprop'"),
    ],
)
def test_an_option_without_effect_draws_one_warning(options, message):
    with pytest.warns(TrainingWarning, match=message) as caught:
        regressor().finetune(DATA, epochs=1, **options)
    assert sum("has no effect" in str(warning.message) for warning in caught) == 1


@ignore_advice
@pytest.mark.parametrize(
    "options",
    [
        {"algo": "sgd", "rms_halflife": 14, "betas": None, "freeze": False},
        {"algo": "adam", "subalgo": "Adam"},
        {"algo": "sample", "weight_l2": 0.1},
        {"algo": "nag", "momentum": 0.5},
        {"algo": "layerwise", "betas": (0.5, 0.5), "stage_options": [{}, {"subalgo": "adam"}]},
    ],
)
def test_a_default_or_an_option_that_some_stage_uses_draws_none(options):
    assert regressor().train(DATA, epochs=1, **options)[0]["loss"] > 0


@ignore_advice
def test_optimizer_warns_once_and_an_estimator_not_of_its_own_rate():
    with pytest.warns(TrainingWarning, match="rms_regularizer has no effect") as caught:
        layerwise.Optimizer(torch.nn.Linear(2, 2), "sgd", eps=0.1).close()
    assert len(caught) == 1
    assert LayerwiseRegressor(8, 0, algo="adadelta", epochs=1).fit(*DATA).loss_curve_
    with pytest.warns(TrainingWarning, match="learning_rate has no effect"):
        LayerwiseRegressor(8, 0, algo="adadelta", epochs=1, learning_rate=1).fit(*DATA)


@ignore_advice
def test_no_warning_is_drawn_by_what_a_scheduler_or_the_other_call_may_use():
    layerwise.Optimizer(torch.nn.Linear(2, 2), "adadelta", lr=1.0, nesterov=True).close()
    options = {"subalgo": "adam", "betas": (0.5, 0.5)}
    fitted = LayerwiseRegressor((4, 4), 0, algo="adadelta", learning_rate=0.1, options=options)
    assert len(fitted.set_params(epochs=1).fit(*DATA).loss_curve_) == 3


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_declares_just_the_options_that_change_its_steps(rule):
    def scalars(**given):
        options = OptimizerOptions(**RULES[rule].defaults | given)
        found = [RULES[rule].scalars(options, options.learning_rate, update) for update in (1, 5)]
        if rest := RULES[rule].for_the_rest:  # Whitening itself reads the damping.
            found += [rest.scalars(options, rest.rate(options, 1), 5), options.damping]
        return found

    changed = {
        name: (0.5, 0.5) if name == "betas" else 0.5
        for name, _ in options_in(OptimizerOptions)
        if name not in ("schedule", "warmup_steps")
    }
    read = {name for name, value in changed.items() if scalars(**{name: value}) != scalars()}
    assert read == set(RULES[rule].options)
