import math
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from layerwise import ConfigurationError, DivergenceError, TrainingWarning, devices
from layerwise.optim import kernels
from layerwise.optim.formula import Formula
from layerwise.optim.rules import RULES
from layerwise.options.groups import Stepping
from layerwise.planning import search

from ..helpers import assert_same_weights, ignore_advice, randomized, regression, regressor
from ..oracle import PlainNet

pytestmark = ignore_advice

DATA = regression()
UPDATES = 6


def ours(layers=(6, 9, (8, "tanh"), 3), **options):
    net = randomized(regressor(layers))
    plain = PlainNet(net)
    net.finetune(DATA, **{"batch_size": 0, "epochs": UPDATES, "keep_best": False} | options)
    return net, plain


@pytest.mark.parametrize(
    ("options", "betas"),
    [({}, (2 ** (-1 / 7), 2 ** (-1 / 69))), ({"betas": (0.8, 0.9)}, (0.8, 0.9))],
)
def test_adam_agrees_with_torch(options, betas):
    net, plain = ours(algo="adam", learning_rate=0.01, rms_regularizer=1e-4, **options)
    optimizer = torch.optim.Adam(plain.params, lr=0.01, betas=betas, eps=1e-4)
    for _ in range(UPDATES):
        plain.descend(optimizer, plain.mse(*DATA))
    assert_same_weights(net, plain.weights(), 1e-12)


def test_clipping_goes_by_element_then_parameter_then_all_and_follows_the_penalty():
    limits = {"max_gradient_elem": 0.05, "max_gradient_norm": 0.12, "max_global_norm": 0.1}
    net, plain = ours(algo="sgd", learning_rate=0.5, weight_l1=0.3, weight_l2=0.7, **limits)

    def clip():
        for param in plain.params:
            param.grad.clamp_(-0.05, 0.05)
            param.grad *= min(1, 0.12 / param.grad.norm())
        total = torch.cat([param.grad.flatten() for param in plain.params]).norm()
        assert total > 0.1
        for param in plain.params:
            param.grad *= 0.1 / total

    for row in net.history:
        error = plain.mse(*DATA)
        penalty = sum(0.3 * w.abs().mean() + 0.7 * w.square().mean() for w in plain.params[::2]) / 3
        assert row["train"] == pytest.approx(
            {"err": error.item(), "loss": (error + penalty).item()}
        )
        plain.descend(torch.optim.SGD(plain.params, lr=0.5), error + penalty, clip)
    assert_same_weights(net, plain.weights(), 1e-12)


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({"schedule": "cosine"}, lambda n: (1 + math.cos(math.pi * n / UPDATES)) / 2),
        ({"schedule": lambda n: 0.5**n}, lambda n: 0.5**n),
        ({"warmup_steps": 4}, lambda n: min(1, (n + 1) / 4)),
    ],
)
def test_schedules_scale_each_update(options, factor):
    net, plain = ours(algo="sgd", learning_rate=0.1, **options)
    for update in range(UPDATES):
        plain.descend(torch.optim.SGD(plain.params, lr=0.1 * factor(update)), plain.mse(*DATA))
    assert_same_weights(net, plain.weights(), 1e-12)


def test_a_schedule_that_gives_no_number_is_refused():
    with pytest.raises(ConfigurationError, match="schedule gave None"):
        ours(schedule=lambda n: None)


@pytest.mark.parametrize("rule", RULES)
def test_the_tile_size_changes_nothing(rule, monkeypatch):
    options = {
        "algo": rule,
        "momentum": 0.5,
        "batch_size": 4,
        "train_batches": 6,
        "epochs": 1,
        "learning_rate": 0.01,
    }
    options |= {"weight_l2": 0.1, "max_global_norm": 0.5, "layers": [6, 3000, 7, 3]}
    whole, _ = ours(**options)
    monkeypatch.setattr(search.devices, "tile_elements", lambda device, rows: 5000)
    assert_same_weights(ours(**options)[0], whole, 1e-12)


def test_the_compiled_rule_agrees_with_the_eager_one_for_tiles_of_any_length():
    formula = Formula.of("rmsprop", Stepping(momentum=0.9))
    if not kernels.compiled(formula, torch.float64, devices.HOST):
        pytest.skip("needs a C++ compiler")
    options = {"layers": [6, 300, 301, 3], "momentum": 0.9, "schedule": "cosine"}
    compiled, _ = ours(compile=True, **options)
    assert_same_weights(compiled, ours(compile=False, **options)[0], 1e-9)
    w, g, *state = torch.ones(5, 1, dtype=torch.float64)
    kernels.compiled(formula, torch.float64, devices.HOST).update(Stepping(), 0.1, 1)(w, g, state)
    assert w.item() == pytest.approx(1 - 0.1 / 1e-8**0.5)


def test_threads_compile_in_turn_and_leave_torch_as_it_was(monkeypatch):
    def slowly(graph, inputs, options):
        seen.append((torch.compiler.is_compiling(), turn.acquire(blocking=False)))
        time.sleep(0.1)
        turn.release()
        return graph

    seen, turn, call = [], threading.Semaphore(), torch.nn.Module.__call__
    monkeypatch.setattr("torch._inductor.compile", slowly)
    job = Formula.of("sgd", Stepping()), torch.float32, devices.HOST, 1
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: kernels._built.__wrapped__(*job), range(3)))
    assert seen == [(True, True)] * 3
    assert torch.nn.Module.__call__ is call and not torch.compiler.is_compiling()


@pytest.mark.parametrize(
    ("layers", "rows", "kernel"),
    [
        ([4096, 4097, 1], 32, "compiled"),
        ([1024, 1024, 10], 60_000, "compiled"),
        ([1024, 1024, 10], 6_000, "eager"),
        ([12, 24, 1], 10**9, "eager"),
    ],
)
def test_the_rule_is_compiled_where_it_pays_whatever_the_epochs(layers, rows, kernel):
    for epochs in 1, 1000:
        assert repr(regressor(layers).plan(rows=rows, epochs=epochs)).endswith(kernel)


def test_the_eager_rule_reaches_all_of_a_tile_that_outgrows_the_cache(monkeypatch):
    options = {"layers": [6, 3000, 7, 3], "momentum": 0.5, "epochs": 2}
    whole, _ = ours(**options)
    monkeypatch.setattr(kernels, "_CACHED_ELEMENTS", 5000)
    assert_same_weights(ours(**options)[0], whole, 1e-12)


def test_validation_counts_the_weight_penalty_once():
    net, _ = ours(weight_l2=0.5, epochs=1, micro_batch=10)
    squares = [np.mean(param.get_value() ** 2) for param in net.params if len(param.shape) == 2]
    valid = net.history[-1]["valid"]
    assert valid["loss"] - valid["err"] == pytest.approx(0.5 * np.mean(squares))


@pytest.mark.parametrize(
    ("size", "weight", "options"),
    [(1e12, 1, {"micro_batch": 1}), (1, 1e-42, {}), (0, 1, {"learning_rate": 1e39})],
    ids=["a product of sound factors", "the divisor", "the learning rate"],
)
def test_what_would_overflow_in_the_rule_changes_no_weight(size, weight, options):
    net = regressor([40, 40], dtype="float32", weighted=True)
    data = np.full((2, 40), size), np.full((2, 40), size), np.full(2, weight)
    with warnings.catch_warnings(), pytest.raises(DivergenceError, match="at update 1"):
        warnings.simplefilter("ignore", TrainingWarning)
        net.finetune(data, epochs=1, keep_best=False, **options)
    assert not net.find("out", "w").get_value().any()


def no_compiler(*args):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize("compiler", [no_compiler, lambda *args: lambda *tiles: None])
def test_without_a_sound_compiler_the_eager_rule_takes_over(monkeypatch, compiler):
    monkeypatch.setattr("torch._inductor.compile", compiler)
    monkeypatch.setattr(kernels, "_built", kernels._built.__wrapped__)
    with pytest.warns(TrainingWarning, match="cannot be compiled"):
        net, _ = ours(compile=True)
    assert_same_weights(net, ours(compile=False)[0])


@pytest.mark.parametrize("rule", RULES)
def test_the_state_of_a_dead_unit_never_turns_denormal(rule):
    options = Stepping(momentum=0.6, rms_halflife=1.0, betas=(0.6, 0.6))
    formula, w = Formula.of(rule, options), torch.zeros(4)
    state = [torch.zeros(4) for _ in formula.state]
    for update in range(1, 300):
        gradient = torch.full((4,), float(update == 1))
        kernels.Kernel(formula).update(options, 0.1, update)(w, gradient, state)
        sizes = torch.cat(state).abs()
        assert ((sizes == 0) | (sizes >= torch.finfo(torch.float32).tiny)).all()
    assert ((sizes == 0) | (sizes > 1e-20)).all()  # What decays has reached 0.


def test_rmsprop_survives_a_variance_that_rounds_below_zero():
    options = Stepping(rms_halflife=2.0)
    formula, gradient = Formula.of("rmsprop", options), torch.linspace(1, 100, 1000)
    w, mean, square = torch.zeros(3, 1000)
    for update in range(1, 100):
        formula.apply(w, gradient, [mean, square], formula.scalars(options, 1e-4, update))
    assert (square.double() - mean.double() ** 2).min() < -1e-8
    assert np.isfinite(w.numpy()).all()
