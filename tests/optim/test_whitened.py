"""The whitened rule, beside an oracle that takes whole gradients and covariances."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import layerwise
from layerwise import cli
from layerwise.sklearn import LayerwiseRegressor

from ..helpers import (
    EXACT,
    assert_same_weights,
    ignore_advice,
    randomized,
    regression,
    regressor,
    weights,
)
from ..zoo import ZOO

pytestmark = ignore_advice

X, Y = (part.astype(float) for part in regression(45))
WHITENED = {"algo": "whitened", "epochs": 2, "shuffle": False, "keep_best": False}
WHITENED["learning_rate"] = 0.05
BETAS = 2 ** (-1 / 7), 2 ** (-1 / 69)


class Oracle:
    """Plain autograd. Each use of a matrix has its own copy, and so its own whole gradient."""

    def __init__(self, net, learning_rate=0.05, damping=0.1, weight_decay=0.0, momentum=0.0):
        self.params = {k: torch.tensor(v, requires_grad=True) for k, v in weights(net).items()}
        self.rate, self.damping, self.decay = learning_rate, damping, weight_decay
        self.momentum, self.velocity = momentum, {}
        self.squares, self.updates, self.adam, self.uses = {}, 0, None, {}

    def affine(self, x, matrix, bias=None, is_tied=False):
        if (key := (matrix, bias, is_tied)) not in self.uses:
            w = self.params[matrix].T if is_tied else self.params[matrix]
            whole = torch.cat([w, self.params[bias][None]]) if bias else w
            self.uses[key] = whole.detach().requires_grad_(), [], []
        whole, inputs, outputs = self.uses[key]
        inputs.append(torch.cat([x, torch.ones_like(x[..., :1])], dim=-1) if bias else x)
        outputs.append(inputs[-1] @ whole)
        outputs[-1].retain_grad()
        return outputs[-1]

    def descend(self, loss, max_norm=None):
        loss.backward()
        self.updates += 1
        steps, gradients = {}, [x.grad for x, *_ in self.uses.values()]
        scale = (
            min(1, max_norm / torch.cat([g.flatten() for g in gradients]).norm()) if max_norm else 1
        )
        for (matrix, bias, is_tied), use in self.uses.items():
            step = scale * self._step((matrix, is_tied), bias, *use)
            if bias:
                step, steps[bias] = step[:-1], step[-1]
            steps[matrix] = steps.get(matrix, 0) + (step.T if is_tied else step)
        for name, step in steps.items():
            self.velocity[name] = self.momentum * self.velocity.get(name, 0) - self.rate * step
            self.params[name].data.mul_(1 - self.rate * self.decay).add_(self.velocity[name])
        if rest := [param for name, param in self.params.items() if name not in steps]:
            self.adam = self.adam or torch.optim.AdamW(rest, 1e-3, BETAS, weight_decay=self.decay)
            self.adam.step()
            self.adam.zero_grad()
        self.uses = {}

    def _step(self, key, bias, whole, inputs, outputs):
        x = torch.cat([each.detach().flatten(end_dim=-2) for each in inputs])
        deltas = torch.cat([each.grad.flatten(end_dim=-2) for each in outputs])
        rows, is_counted = len(x), deltas.any(dim=1)
        x, deltas = x[is_counted], rows * deltas[is_counted]
        square = deltas.square().mean() if len(x) else 0
        self.squares[key] = BETAS[1] * self.squares.get(key, 0) + (1 - BETAS[1]) * square
        if not len(x):
            return torch.zeros_like(whole)
        size = (self.squares[key] / (1 - BETAS[1] ** self.updates)).sqrt()
        damping = self.damping * (x.square().sum(dim=1).mean() + (not bias))
        covariance = x.T @ x + damping * torch.eye(x.shape[1], dtype=x.dtype)
        return torch.linalg.solve(covariance, rows * whole.grad / size)

    def train(self, forward, data, size, max_norm=None):
        for start in [*range(0, len(data[0]), size)] * 2:
            x, y, *w = (torch.tensor(part[start : start + size]) for part in data)
            errors = (forward(self, x) - y).square()
            self.descend((errors * w[0][:, None] if w else errors).mean(), max_norm)
        return {name: value.detach().numpy() for name, value in self.params.items()}


def dense(net, x):
    hidden = net.affine(net.affine(x, "hid1.w", "hid1.b").relu(), "hid2.w", "hid2.b").tanh()
    return net.affine(hidden, "out.w", "out.b")


DENSE = [6, 9, (8, "tanh"), 3]


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize("size", [1, 2, 7, 20, 45])
@pytest.mark.parametrize("start", [randomized, lambda net: net])
def test_it_agrees_with_the_oracle_for_any_batch(size, compile, start):
    net = start(regressor(DENSE))
    want = Oracle(net).train(dense, (X, Y), size)
    net.finetune((X, Y), batch_size=size, compile=compile, **WHITENED)
    assert_same_weights(net, want, 1e-10)


@pytest.mark.parametrize(
    "options",
    [{"learning_rate": 0.2, "damping": 0.003}, {"weight_decay": 0.5}, {"momentum": 0.5}],
)
def test_its_options_agree_with_the_oracle(options):
    net = randomized(regressor(DENSE))
    want = Oracle(net, **options).train(dense, (X, Y), 8)
    assert_same_weights(net.finetune((X, Y), batch_size=8, **WHITENED | options), want, 1e-10)


def test_clipping_by_a_norm_scales_the_step():
    net = randomized(regressor(DENSE))
    want = Oracle(net).train(dense, (X, Y), 8, max_norm=0.3)
    net.finetune((X, Y), batch_size=8, max_global_norm=0.3, **WHITENED)
    assert_same_weights(net, want, 1e-10)


def test_weights_scale_the_deltas_and_rows_without_any_are_left_out():
    weight = np.arange(45) % 3 * 1.0
    net = randomized(regressor(DENSE, weighted=True))
    want = Oracle(net).train(dense, (X, Y, weight), 9)
    hidden = np.where(weight[:, None], X, 9)
    assert_same_weights(net.finetune((hidden, Y, weight), batch_size=9, **WHITENED), want, 1e-10)


def test_each_side_of_a_tied_matrix_is_whitened_by_its_own_inputs():
    def tied(net, x):
        return net.affine(net.affine(x, "hid1.w", "hid1.b").tanh(), "hid1.w", "out.b", is_tied=True)

    net = layerwise.Autoencoder([6, (4, "tanh"), "tied"], **EXACT)
    want = Oracle(net).train(tied, (X, X), 6)
    assert_same_weights(net.finetune(X, batch_size=6, **WHITENED), want, 1e-10)


def test_a_recurrent_layer_is_whitened_over_all_steps():
    def recurrent(net, x):
        state, states = torch.zeros(len(x), 5, dtype=x.dtype), []
        for given in net.affine(x, "hid1.xh", "hid1.b").unbind(1):
            states.append(state := (given + net.affine(state, "hid1.hh")).tanh())
        return net.affine(torch.stack(states, dim=1), "out.w", "out.b")

    net, data = (
        randomized(regressor([6, (5, "rnn", "tanh"), 3])),
        (X.reshape(9, 5, 6), Y.reshape(9, 5, 3)),
    )
    want = Oracle(net).train(recurrent, data, 2)
    assert_same_weights(net.finetune(data, batch_size=2, **WHITENED), want, 1e-10)


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 3, bias=False)).double()


def of_block(net, x):
    hidden = net.affine(x, "out.0.weight", "out.0.bias")
    scale, shift = (net.params[f"out.1.{name}"] for name in ("weight", "bias"))
    return net.affine(nn.functional.layer_norm(hidden, [5], scale, shift), "out.2.weight")


def test_other_parameters_learn_by_adam():
    net = regressor([6, block()])
    want = Oracle(net, weight_decay=0.1).train(of_block, (X, Y), 8)
    assert_same_weights(
        net.finetune((X, Y), batch_size=8, weight_decay=0.1, **WHITENED), want, 1e-10
    )


def by_optimizer(module, optimizer, starts, size=8):
    for start in starts:
        x, y = (torch.tensor(part[start : start + size]) for part in (X, Y))
        for some in torch.arange(len(x)).split(3):
            ((module(x[some]) - y[some]).square().sum() / y.numel()).backward()
        optimizer.step()


@pytest.mark.parametrize("offload", [None, "disk"])
def test_optimizer_agrees_and_resumes(offload):
    def optimizer_of(module):  # The biases come first, as they may in a group of their own.
        kinds = ([p for p in module.parameters() if p.ndim == n] for n in (1, 2))
        groups = [{"params": params} for params in kinds]
        return layerwise.Optimizer(module, "whitened", param_groups=groups, offload=offload)

    want, starts = Oracle(regressor([6, block()])).train(of_block, (X, Y), 8), range(0, 45, 8)
    by_optimizer(first := block(), optimizer := optimizer_of(first), starts)
    module = copy.deepcopy(first)
    (resumed := optimizer_of(module)).load_state_dict(optimizer.state_dict())
    by_optimizer(module, resumed, starts)
    assert_same_weights(regressor([6, module]), want, 1e-10)
    assert set(resumed.state[module[0].weight]) == {"step", "delta_rms"}


def test_torchs_clipping_scales_the_step_as_optimizers_own_does():
    def clipped(clip):
        optimizer = layerwise.Optimizer(module := block(), "whitened")
        for rows in slice(8), slice(8, 20):
            (module(torch.tensor(X[rows])) - 1).square().mean().backward()
            assert clip(module, optimizer) > 0.1
            optimizer.step()
        return regressor([6, module])

    theirs = clipped(lambda module, _: nn.utils.clip_grad_norm_(module.parameters(), 0.01))
    assert_same_weights(theirs, clipped(lambda _, ours: ours.clip_grad_norm_(0.01)), 1e-8)


def test_optimizer_refuses_a_second_derivative():
    optimizer, x = (
        layerwise.Optimizer(module := block(), "whitened"),
        torch.tensor(X, requires_grad=True),
    )
    torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].square().sum().backward()
    with pytest.raises(layerwise.ConfigurationError, match="second derivative"):
        optimizer.step()


def test_optimizer_refuses_a_dense_gradient_by_name():
    optimizer = layerwise.Optimizer(module := block(), "whitened")
    (module(torch.tensor(X)).sum() + module[2].weight.square().sum()).backward()
    with pytest.raises(layerwise.ConfigurationError, match=r"2\.weight has a dense \.grad"):
        optimizer.step()
    assert_same_weights(regressor([6, module]), regressor([6, block()]))


@pytest.mark.parametrize("name", ["max_gradient_elem", "weight_l1", "weight_l2", "contractive"])
def test_what_has_no_factored_form_is_refused_by_name(name):
    with pytest.raises(layerwise.ConfigurationError, match=f"{name} has no factored form"):
        regressor().pretrain((X, Y), subalgo="whitened", **{name: 0.1})


@pytest.mark.parametrize("name", ZOO)
def test_every_form_learns_and_gives_one_result_however_it_is_split(name):
    def trained(**options):
        net, given = ZOO[name].new(), {"subalgo": "whitened", "epochs": 3, "batch_size": 8}
        return net.pretrain(ZOO[name].data(), max_global_norm=1, **given | options)

    whole = trained()
    assert (
        whole.evaluate(ZOO[name].data())["err"] < ZOO[name].new().evaluate(ZOO[name].data())["err"]
    )
    assert_same_weights(trained(micro_batch=3, recompute=True, compile=False), whole, 1e-8)
    assert_same_weights(trained(batch_size=4, accum_steps=2), whole, 1e-8)
    assert_same_weights(trained(offload="disk", offload_weights="disk"), whole)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.01)])
@pytest.mark.parametrize("name", ["conv1", "lstm", "tied"])
def test_half_precision_gives_nearly_the_same(name, precision, tolerance, casts):
    half, full = (
        ZOO[name].new(dtype="float32").finetune(ZOO[name].data(), precision=each, **WHITENED)
        for each in (precision, "full")
    )
    assert half.history[-1]["updates"] == 2
    assert_same_weights(half, full, tolerance)


AWKWARD = {
    "repeated rows": (np.tile(X[:1], (45, 1)), Y),
    "zero inputs": (0 * X, Y),
    "zero deltas": (X, 0 * Y),
    "tiny deltas": (X, 1e-25 * Y),
    "tiny inputs": (1e-30 * X, Y),
    "a huge column": (X * [1e9, 1, 1, 1, 1e-9, 1], Y),
    "many equal rows": (np.tile(1e3 + X[:2], (20_000, 1)), np.tile(Y[:2], (20_000, 1))),
}


@pytest.mark.filterwarnings("ignore:the inputs are badly scaled")
@pytest.mark.parametrize("damping", [0.1, 1e-6])
@pytest.mark.parametrize("size", [4, 0])
@pytest.mark.parametrize("name", [*AWKWARD, "a dead layer"])
def test_awkward_data_gives_finite_weights_and_no_worse_a_loss(name, size, damping):
    net, data = regressor(DENSE, dtype="float32"), AWKWARD.get(name, (X, Y))
    if name == "a dead layer":
        net.find("hid1", "b").set_value(np.full(9, -1e3))
    before = net.evaluate(data)["loss"]
    net.finetune(data, batch_size=size, train_batches=10, damping=damping, **WHITENED)
    assert all(np.isfinite(values).all() for values in weights(net).values())
    assert net.evaluate(data)["loss"] <= 1.2 * before + 0.01


def test_a_batch_that_is_not_finite_changes_nothing():
    module = block()
    by_optimizer(module, optimizer := layerwise.Optimizer(module, "whitened"), [0])
    (module(torch.tensor(X)).sum() * np.nan).backward()
    with pytest.raises(layerwise.DivergenceError):
        optimizer.step()
    by_optimizer(module, optimizer, [8])
    by_optimizer(want := block(), layerwise.Optimizer(want, "whitened"), [0, 8])
    assert_same_weights(regressor([6, module]), regressor([6, want]))


def test_an_estimator_takes_it():
    model = LayerwiseRegressor((32, 32), 0, algo="whitened", learning_rate=0.05, epochs=60)
    assert model.fit(X, Y).score(X, Y) > 0.95
    assert {row["algo"] for row in model.net_.history} == {"layerwise", "whitened"}


def test_the_command_takes_it(tmp_path):
    for name, values in ("x", X), ("y", Y):
        np.save(tmp_path / f"{name}.npy", values)
    files = [f"--{name}={tmp_path / name}.npy" for name in "xy"]
    flags = ["--layers=6,9,3", "--algo=whitened", "--damping=0.3", "--epochs=2", "--rng=0"]
    cli.main(["train", *files, *flags, f"--output={tmp_path / 'net.pkl'}"])
    want = layerwise.Regressor([6, 9, 3], rng=0).finetune(
        (X, Y), algo="whitened", damping=0.3, epochs=2
    )
    assert_same_weights(layerwise.load(tmp_path / "net.pkl"), want)
