"""theanets' cells against their formulas, and how recurrent matrices start."""

import numpy as np
import pytest
import torch

from layerwise.core.errors import ConfigurationError, MismatchError

from ..helpers import classifier, ignore_advice, randomized, regressor, weights
from ..zoo import cell
from .test_forms import SEQUENCES, assert_acts_like

pytestmark = ignore_advice

sigmoid, f = torch.sigmoid, torch.nn.functional.softplus


def formula(layer, p, xs):
    """The outputs of one forward layer of softplus units, whose parameters ``p`` gives by name."""
    form, outputs = layer["form"], []
    h = s = torch.zeros(len(xs), 6, dtype=xs.dtype)
    for t, x in enumerate(xs.unbind(1)):
        if layer.get("rate") in ("uniform", "log"):
            z = p("rate")
        elif form == "scrn" or layer.get("rate") == "vector":
            z = sigmoid(p("r"))
        elif form == "rrnn":
            z = sigmoid(x @ p("xr") + p("r"))
        if form == "rrnn":
            y = h = (1 - z) * h + z * f(x @ p("xh") + h @ p("hh") + p("b"))
        elif form == "mrnn":
            gates = x @ p("xf") + (p("bf") if layer.get("factor_bias", True) else 0)
            y = h = f(x @ p("xh") + (gates * (h @ p("hf"))) @ p("fh") + p("b"))
        elif form in ("mut1", "gru"):
            r, new = sigmoid(x @ p("xr") + h @ p("hr") + p("br")), x @ p("xh") + p("bh")
            z = sigmoid(x @ p("xz") + p("bz") + (h @ p("hz") if form == "gru" else 0))
            new = new if form == "gru" else new.tanh()
            y = h = (1 - z) * h + z * f(new + (r * h) @ p("hh"))
        elif form == "scrn":
            inner, outer = (f, torch.clone) if "activates" in layer else (sigmoid, f)
            s = (1 - z) * s + z * (x @ p("xs"))
            h = inner(x @ p("xh") + h @ p("hh") + s @ p("sh"))
            y = outer(h @ p("ho") + s @ p("so") + p("b"))
        elif form == "clockwork":
            period = torch.tensor(layer["periods"]).repeat_interleave(2)
            new = f(x @ p("xh") + h @ (p("hh") * (period[:, None] >= period)) + p("b"))
            y = h = torch.where(t % period == 0, new, h)
        else:
            i, k, u, o = (x @ p("xh") + h @ p("hh") + p("b")).chunk(4, 1)
            s = sigmoid(k + s * p("cf")) * s + sigmoid(i + s * p("ci")) * f(u)
            y = h = sigmoid(o + s * p("co")) * f(s)
        outputs.append(y)
    return torch.stack(outputs, 1)


CELLS = [
    *({"form": "rrnn", "rate": rate} for rate in (None, "vector", "uniform")),
    {"form": "mrnn"},
    {"form": "mrnn", "factor_bias": False},
    {"form": "mut1"},
    {"form": "scrn"},
    {"form": "scrn", "rate": "log", "activates": "state"},
    *({"form": "clockwork", "periods": periods} for periods in [(1, 2, 4), (3, 2, 3)]),
    {"form": "gru", "reset": "before"},
    {"form": "lstm", "peepholes": True},
]


def net_of(layer, **more):
    return randomized(regressor([3, {"size": 6, "activation": "softplus"} | layer | more]))


@pytest.mark.parametrize("layer", CELLS, ids=str)
@pytest.mark.parametrize("ways", ["forward", "both", "left reversed"])
def test_outputs_gradients_and_exports_agree_with_the_formula(layer, ways):
    both = {"form": "bidirectional", "worker": layer["form"], "size": 12}
    more = {} if ways == "forward" else both | {"leaves_reversed": ways == "left reversed"}
    net = net_of(layer, **more)
    fixed = {x.name: torch.tensor(x.get_value()) for x in net.layers[1].params}

    def expected(params, x):
        def run(way, x):
            return formula(layer, lambda name: (fixed | params)[f"out.{way}{name}"], x)

        if ways == "forward":
            return run("", x)
        back = run("bw_", x.flip(1))
        return torch.cat([run("fw_", x), back.flip(1) if ways == "both" else back], dim=-1)

    exported = net.to_torch(SEQUENCES.shape[1:])(torch.tensor(SEQUENCES)).detach()
    np.testing.assert_allclose(exported, expected({}, torch.tensor(SEQUENCES)), atol=1e-12)
    assert_acts_like(net, SEQUENCES, expected)


def test_an_export_of_written_out_steps_refuses_another_length():
    with pytest.raises(RuntimeError, match="unflatten"):
        net_of({"form": "mut1"}).to_torch((4, 3))(torch.tensor(SEQUENCES))


def test_torchs_own_cell_is_exported_with_its_outputs_left_reversed():
    net = randomized(regressor([3, cell("lstm", direction="backward", leaves_reversed=True)]))
    plain = randomized(regressor([3, cell("lstm")])).predict(SEQUENCES[:, ::-1])
    np.testing.assert_allclose(net.predict(SEQUENCES), plain, atol=1e-12)
    np.testing.assert_allclose(net.to_torch()(torch.tensor(SEQUENCES)).detach(), plain, atol=1e-12)


@pytest.mark.parametrize("layer", CELLS, ids=str)
def test_a_sampled_sequence_carries_the_state_and_the_clock(layer):
    net = randomized(classifier([5, cell(size=6, **layer), 5]))
    for param in net.params:  # So that the samples depend on the state.
        param.set_value(3 * param.get_value())
    labels, random = [1, 2, 0], np.random.default_rng(3)
    found = list(net.predict_sequence(labels, 12, rng=np.random.default_rng(3)))
    for _ in found:
        total = net.predict_proba(np.eye(5)[labels][None])[0, -1].cumsum()
        labels.append(np.searchsorted(total, random.random()))
    assert found == labels[3:]


def test_an_mrnn_learns_to_repeat_an_input_that_lies_around_zero():
    x = np.random.default_rng(0).normal(size=(200, 6, 1))
    y = np.concatenate([0 * x[:, :1], x[:, :-1]], axis=1)
    net = regressor([1, (16, "mrnn"), 1]).finetune((x, y), epochs=30)
    assert net.score(x, y) > 0.97


def test_defaults_are_those_of_theanets():
    forms = "rrnn", "mrnn", "scrn", "mut1"
    net = regressor([3, *((10, form) for form in forms), 2])
    assert [x.spec.activation for x in net.layers[1:-1]] == ["relu"] * 3 + ["tanh"]
    assert net.find("hid2", "hf").shape == (10, 4)


@pytest.mark.parametrize(("rate", "median"), [("uniform", 0.5), ("log", np.exp(-3))])
def test_drawn_rates_are_saved_and_never_trained(rate, median, path):
    net = regressor([3, cell("rrnn", 400, rate=rate), 3])
    before = net.find("hid1", "rate").get_value()
    assert 0 < before.min() < before.max() < 1
    assert np.median(before) == pytest.approx(median, rel=0.4)
    net.finetune((SEQUENCES, SEQUENCES), epochs=2, keep_best=False).save(path)
    other = regressor([3, cell("rrnn", 400, rate=rate), 3], rng=1)
    assert (other.find("hid1", "rate").get_value() != before).any()
    np.testing.assert_array_equal(other.load(path).find("hid1", "rate").get_value(), before)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (cell("clockwork", periods=(1, 2)), {"periods": (2, 1)}),
        (cell("scrn"), {"activates": "state"}),
        (cell("rnn", direction="backward"), {"leaves_reversed": True}),
    ],
)
def test_a_file_is_not_loaded_into_another_cell_with_the_same_shapes(saved, other, path):
    regressor([3, saved, 2]).save(path)
    with pytest.raises(MismatchError, match=next(iter(other))):
        regressor([3, saved | other, 2]).load(path)


def test_a_loss_does_not_take_a_gated_cells_output_for_logits():
    net, labels = randomized(classifier([3, (3, "rrnn")])), SEQUENCES.argmax(axis=-1)
    chosen = np.take_along_axis(net.predict_proba(SEQUENCES), labels[..., None], -1)
    assert net.evaluate((SEQUENCES, labels))["loss"] == pytest.approx(-np.log(chosen).mean())
    net, marks = randomized(classifier([3, (3, "rrnn")], loss="bce")), SEQUENCES > 0
    chosen = np.where(marks, net.predict_proba(SEQUENCES), 1 - net.predict_proba(SEQUENCES))
    assert net.evaluate((SEQUENCES, marks))["loss"] == pytest.approx(-np.log(chosen).mean())


def test_diagonal_sets_each_square_on_the_state_and_leaves_the_rest():
    plain, found = (weights(regressor([4, cell("lstm", diagonal=x), 2])) for x in (0, -0.3))
    np.testing.assert_array_equal(found.pop("hid1.hh"), -0.3 * np.tile(np.eye(4), 4))
    assert all((plain[name] == value).all() for name, value in found.items())
    dense = regressor([3, {"size": 7, "diagonal": 2}, 2]).find("hid1", "w")
    np.testing.assert_array_equal(dense.get_value(), 2 * np.eye(3, 7))


def test_radius_scales_each_square_to_that_norm_however_it_is_read():
    plain, net = (regressor([4, cell("gru", 5, radius=x), 2]) for x in (None, 0.9))
    hh = net.find("hid1", "hh")
    squares = (np.split(weights(x)["hid1.hh"], 3, 1) for x in (plain, net))
    for before, after in zip(*squares, strict=True):
        np.testing.assert_allclose(after, 0.9 * before / np.linalg.norm(before, 2), atol=1e-6)
    some = hh.values.read(slice(3, 12), torch.device("cpu"))
    np.testing.assert_array_equal(some, hh.get_value().T[3:12])
    np.testing.assert_array_equal(weights(plain)["hid1.xh"], weights(net)["hid1.xh"])


def test_input_noise_as_a_key_has_no_effect_and_says_so():
    with pytest.warns(UserWarning, match="input_noise has no effect"):
        net = regressor([{"size": 3, "input_noise": 0.1}, {"size": 4, "input_noise": 0.2}, 2])
    assert [x.spec for x in net.layers] == [x.spec for x in regressor([3, 4, 2]).layers]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (cell("clockwork"), "needs periods"),
        (cell("clockwork", periods=(1, 2, 3)), "4 units do not make 3 equal groups"),
        (cell("clockwork", periods=(1, 0)), "periods must be"),
        (cell("clockwork", periods=2), "periods must be a tuple"),
        (cell("scrn", rate="matrix"), "'vector', 'uniform' or 'log'"),
        (cell("rrnn", rate=0.5), "rate must be"),
        (cell("mrnn", radius=1), "takes no radius"),
        (cell("rnn", radius=-1), "radius must be"),
        (cell("rnn", leaves_reversed=True), "runs backward"),
        (cell("bidirectional", worker="gru", peepholes=True), "worker 'gru' takes no peepholes"),
    ],
)
def test_a_cell_that_does_not_fit_names_the_cause(layer, message):
    with pytest.raises(ConfigurationError, match=message):
        regressor([3, layer, 2])
