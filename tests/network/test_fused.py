"""The one-node passes of "lstm" and "gru", in torch's operators and in C."""

import numpy as np
import pytest
import torch

from layerwise.backend.native import cpu
from layerwise.network.layers import recurrent

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    needs_compiler,
    randomized,
    regressor,
    weights,
)
from ..planning import cases
from ..zoo import cell

pytestmark = ignore_advice

SGD = {"algo": "sgd", "learning_rate": 0.1, "epochs": 2, "batch_size": 13, "keep_best": False}


def trained(layer, dtype, scale=1.0, **options):
    x, y = (np.random.default_rng(0).normal(size=(13, 4, n)) for n in (3, 2))
    net = randomized(regressor([3, (5, "tanh"), layer, 2], dtype=dtype))
    net.find("hid2", 0).set_value(scale * net.find("hid2", 0).get_value())
    return net.finetune((x, y), **SGD | options)


@pytest.mark.parametrize("form", ["lstm", "gru"])
@pytest.mark.parametrize("options", [{}, {"algo": "whitened"}, {"trainable": ["hid1"]}], ids=str)
def test_one_node_trains_as_the_steps_do(monkeypatch, form, options):
    layer = cell("bidirectional", 6, worker=form)
    fused = trained(layer, "float64", **options)
    monkeypatch.setattr(recurrent, "FUSED", {})
    assert_same_weights(fused, trained(layer, "float64", **options), 1e-12)


@needs_compiler
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("units", [1, 19, cpu.MAX_LSTM_UNITS, cpu.MAX_LSTM_UNITS + 3])
def test_the_native_passes_agree_with_float64_wherever_the_matrix_is(monkeypatch, units, scale):
    def noting(self, weights, *tensors):
        calls.add((weights is None, len(tensors)))
        lstm(self, weights, *tensors)

    cpu.products(torch.float32)
    calls, lstm, layer = set(), cpu.CpuProducts.lstm, cell("lstm", units)
    monkeypatch.setattr(cpu.CpuProducts, "lstm", noting)
    found = trained(layer, "float32", scale, epochs=1)
    assert calls == {(units > cpu.MAX_LSTM_UNITS, count) for count in (3, 4)}
    for name, value in weights(trained(layer, "float64", scale, epochs=1)).items():
        np.testing.assert_allclose(weights(found)[name], value, rtol=1e-6, atol=2e-6 * scale)
    assert_same_weights(found, trained(layer, "float32", scale, epochs=1, offload_weights="disk"))


@needs_compiler
def test_the_native_gates_keep_their_precision_and_pass_nan_on():
    values = torch.logspace(-20, 1.8, 500)
    pre = torch.cat([-values, values, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    gates, state = pre.repeat(4).view(1, 1, -1), torch.zeros(2, 2, 1, len(pre))
    cpu.products(torch.float32).lstm(None, gates, *state)
    expected = torch.cat([f(pre.double()) for f in (torch.sigmoid, torch.tanh)])
    found = gates.view(4, -1)[1:3].flatten().double()
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=1e-30, equal_nan=True)


@needs_compiler
def test_threads_change_no_bit_of_the_native_passes():
    def on(threads):
        torch.set_num_threads(threads)
        return trained(cell("lstm", 100), "float32")

    before = torch.get_num_threads()
    try:
        assert_same_weights(on(3), on(1))
    finally:
        torch.set_num_threads(before)


@needs_compiler
def test_tensors_that_do_not_fit_never_reach_c():
    gates, state = torch.zeros(2, 1, 8), torch.zeros(3, 1, 2)
    for matrix, outputs in (
        (None, state),
        (torch.zeros(8, 3), state),
        (torch.zeros(8, 2), state[1:]),
    ):
        with pytest.raises(RuntimeError, match="do not fit"):
            cpu.products(torch.float32).lstm(matrix, gates, state, outputs)


def planned_and_measured(card, layer, steps):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cases, "random_graph", lambda seed: ([40, layer, 9], (steps, 40)))
        return cases.graph_planned_and_measured(card, 2)


@pytest.mark.parametrize(
    "layer",
    [cell("lstm", 64), cell("gru", 64), cell("scrn", 64), cell("clockwork", 64, periods=(1, 5))],
    ids=lambda layer: layer["form"],
)
def test_the_plan_counts_a_long_sequence(on_card, layer):
    planned, measured, budget = on_card(planned_and_measured, layer, 101)
    assert measured <= planned <= min(budget, 1.1 * measured)
