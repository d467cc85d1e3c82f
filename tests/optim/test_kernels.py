"""The native kernel beside the eager one, and the promises on the native path."""

import contextlib
import copy
import itertools

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import layerwise
from layerwise.backend import devices
from layerwise.optim import kernels
from layerwise.optim.expression import GRADIENT, array, sqrt
from layerwise.optim.formula import Adjustment, Formula
from layerwise.optim.kernels import eager
from layerwise.optim.kernels.base import Tile
from layerwise.optim.kernels.operators import EagerProgram
from layerwise.optim.rules import RULES
from layerwise.options.groups import OptimizerOptions
from layerwise.storage.gradient import AutogradGradient
from layerwise.storage.store import Store
from layerwise.storage.tiles import ALL_ROWS

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    learned,
    needs_compiler,
    randomized,
    regression,
    regressor,
    same_options_for_all_rules,
)

pytestmark = ignore_advice

# At batch 9, two gradients are factored and one is dense. The first matrix has several tiles.
LAYERS = [131, 207, (37, "tanh"), 3]
DATA = regression(40, LAYERS[0])
OPTIONS = {"epochs": 2, "batch_size": 9, "learning_rate": 1e-3, "keep_best": False}
ADJUSTED = [
    {"weight_l1": 0.5, "weight_l2": 0.5, "monitor_gradients": True},
    {"max_gradient_elem": 0.01, "max_gradient_norm": 0.2},
    {"adaptive_clipping": 0.05, "max_global_norm": 0.1, "weight_l2": 0.5},
]
NATIVE = pytest.param(True, marks=needs_compiler)


def new(dtype="float64"):
    return randomized(regressor(LAYERS, dtype=dtype))


def trained(dtype="float64", **options):
    return new(dtype).finetune(DATA, **OPTIONS | options)


@needs_compiler
@pytest.mark.parametrize("layers", [[1, 1], [12, 24, 1], [4096, 4097, 1]], ids=str)
def test_the_native_rule_is_the_default_at_every_size(layers):
    kernel = [repr(regressor(layers).plan(compile=x)).split()[-1] for x in (None, True, False)]
    assert kernel == ["native", "native", "eager"]


@needs_compiler
@pytest.mark.parametrize(
    "momentum", [{}, {"momentum": 0.5}, {"momentum": 0.5, "nesterov": True}], ids=str
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float32", 2e-5)])
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_native_agrees_with_eager(rule, dtype, tolerance, momentum):
    options = {"algo": rule, "rms_regularizer": 1e-4} | momentum
    native, eager = (trained(dtype, compile=each, **options) for each in (True, False))
    assert_same_weights(native, eager, tolerance)
    assert np.abs(native.params[0].get_value() - new().params[0].get_value()).max() > 10 * tolerance


@needs_compiler
@pytest.mark.parametrize(
    "options", [*ADJUSTED, {"precision": "fp16"}, {"precision": "bf16"}], ids=str
)
@pytest.mark.parametrize("rows", [9, 200])
def test_so_it_does_with_every_adjustment(options, rows, monkeypatch, casts):
    monkeypatch.setattr(devices, "tile_elements", lambda device, rows: 2**14)
    data, layers = regression(2 * rows, 700), [700, 401, 3]
    options = OPTIONS | options | {"algo": "sgd", "learning_rate": 0.01, "batch_size": rows}
    native, eager = (
        randomized(regressor(layers)).finetune(data, compile=each, **options)
        for each in (True, False)
    )
    assert_same_weights(native, eager, 1e-12)
    assert native.history[-1]["train"] == pytest.approx(eager.history[-1]["train"], rel=1e-11)


@needs_compiler
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_splits_offload_and_resuming_hold_on_the_native_path(rule, path):
    options = OPTIONS | {"algo": rule, "momentum": 0.5, "compile": True, "hidden_dropout": 0.1}
    options |= {"epochs": 6, "validate_every": 1, "patience": None}
    whole = new()
    whole.train(DATA, **options)
    for split in {"batch_size": 3, "accum_steps": 3}, {"micro_batch": 4, "recompute": True}:
        assert_same_weights(trained(**options | split), whole, 1e-10)
    assert_same_weights(trained(offload="disk", offload_weights="disk", **options), whole)
    for epochs in 1, 5:  # The unbroken run has begun to replay in between.
        net = new()
        run = net.itertrain(DATA, save_progress=path, resume=True, **options)
        with contextlib.closing(run):
            list(itertools.islice(run, epochs))
    assert_same_weights(net, whole)
    assert learned(net) == learned(whole)


@needs_compiler
def test_optimizer_takes_the_same_kernels():
    torch.manual_seed(0)
    first = torch.nn.Sequential(
        torch.nn.Linear(400, 400), torch.nn.Tanh(), torch.nn.Linear(400, 400)
    )
    modules, x = [first.double(), copy.deepcopy(first)], torch.randn(9, 400).double()
    for module, native in zip(modules, (True, False), strict=True):
        with layerwise.Optimizer(module, "adam", compile=native, max_global_norm=0.1) as optimizer:
            for _ in range(3):
                module(x).square().mean().backward()
                versions = [param._version for param in module.parameters()]
                optimizer.step()
                assert all(
                    p._version > v for p, v in zip(module.parameters(), versions, strict=True)
                )
    pairs = list(zip(*(module.parameters() for module in modules), strict=True))
    assert all(torch.allclose(*pair, rtol=0, atol=1e-11) for pair in pairs)
    assert not all(torch.equal(*pair) for pair in pairs)


def states_of(rule, options, native, gradients, learning_rate):
    """The weights and their state, after each of these gradients."""
    formula, size = Formula.of(rule, options), len(gradients[0])
    kernel = kernels.choose(formula, torch.float32, devices.HOST, native)
    weights, *state = arrays = torch.zeros(1 + len(formula.state), size)
    gradient = AutogradGradient(Store(torch.zeros(size)))
    for update, values in enumerate(gradients, start=1):
        gradient.write(ALL_ROWS, values)
        scalars = Adjustment() + formula.scalars(options, learning_rate, update)
        kernel.update(Tile(None, gradient, ALL_ROWS, weights), state, scalars)
        yield arrays


@pytest.mark.parametrize("native", [NATIVE, False])
@pytest.mark.parametrize("rule", RULES)
def test_the_state_of_a_dead_unit_never_turns_denormal(rule, native):
    options = OptimizerOptions(momentum=0.6, rms_halflife=1.0, betas=(0.6, 0.6))
    for arrays in states_of(rule, options, native, [torch.ones(4), *torch.zeros(298, 4)], 0.1):
        sizes = arrays[1:].abs()
        assert ((sizes == 0) | (sizes >= torch.finfo(torch.float32).tiny)).all()
    assert ((sizes == 0) | (sizes > 1e-20)).all()  # What decays has reached 0.


@pytest.mark.parametrize("native", [NATIVE, False])
def test_rmsprop_survives_a_variance_that_rounds_below_zero(native):
    gradients = [torch.linspace(1, 100, 1000)] * 99
    *_, (w, mean, square) = states_of(
        "rmsprop", OptimizerOptions(rms_halflife=2.0), native, gradients, 1e-4
    )
    assert (square.double() - mean.double() ** 2).min() < -1e-8
    assert w.isfinite().all()


def test_the_eager_rule_reaches_all_of_a_tile_that_outgrows_the_cache(monkeypatch):
    whole = trained(compile=False, momentum=0.5)
    monkeypatch.setattr(eager, "_CACHED_ELEMENTS", 5000)
    assert_same_weights(trained(compile=False, momentum=0.5), whole, 1e-12)


def test_an_eager_program_reads_old_values_and_spares_the_gradient():
    a, b = array(0), array(1)
    program = EagerProgram({a: sqrt(b + GRADIENT) * a, b: (a + 1) * (a - b)})
    gradient, first, second = torch.tensor([[5.0], [2.0], [4.0]])
    program(gradient, [first, second], ())
    assert (gradient.item(), first.item(), second.item()) == (5, 6, -6)


class Wrapped(torch.Tensor):
    """Keeps its values in another tensor, as distributed and quantized tensors do."""

    @staticmethod
    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})
        return cls(result) if op.is_view or op is torch.ops.aten.clone.default else result


@pytest.mark.parametrize("odd", ["gradient", "weights"])
def test_tensors_that_only_torch_can_read_are_updated_rightly(odd):
    weights = torch._neg_view(torch.ones(5, 3)) if odd == "weights" else -torch.ones(5, 3)
    module = torch.nn.ParameterList([weights])
    module[0].grad = Wrapped(torch.ones(5, 3)) if odd == "gradient" else torch.ones(5, 3)
    layerwise.Optimizer(module, "sgd", lr=0.5, max_global_norm=100.0).step()
    assert (module[0] == -1.5).all()


def test_a_tracer_of_the_callers_sees_the_products():
    module, x = torch.nn.Linear(512, 512), torch.ones(8, 512)
    with layerwise.Optimizer(module, "sgd"):
        with FlopCounterMode(display=False) as counter:
            module(x)
        outside = module(x.requires_grad_()).sum()
        with FlopCounterMode(display=False) as backward:
            outside.backward()
    assert counter.get_total_flops() == backward.get_total_flops() == 2 * 8 * 512 * 512


@needs_compiler
def test_the_tightest_budget_does_without_the_threads_scratch(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    needed = {}
    for compile in None, True, False:
        with pytest.raises(layerwise.MemoryBudgetError) as caught:
            regressor([64, 32, 1]).plan(memory_budget=1, compile=compile)
        needed[compile] = caught.value.needed_bytes
    assert needed[None] == needed[False] < needed[True]
    assert repr(regressor([64, 32, 1]).plan(memory_budget=needed[None])).endswith("eager")
