"""What loops do to losses, rates and weights has the same effect as with torch's optimizers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import layerwise
from layerwise.optim.rules import RULES

from .own_loop import assert_as_torchs, assert_same, loop, twins


def small(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 12), nn.LayerNorm(12), nn.Linear(12, 12)).to(dtype)


def loss(model, seed=0):
    x = torch.randn(3, 12, generator=torch.Generator().manual_seed(seed)).to(model[0].weight)
    return (model(x) - 1).square().mean()


def zeroed_after_scaling(model, optimizer, scale):
    scaled = scale(loss(model))
    optimizer.zero_grad()
    scaled.backward()


def scaled_but_not_used(model, optimizer, scale):
    scale(loss(model))
    loss(model).backward()


def begun_again_without_a_scale(model, optimizer, scale):
    scale(loss(model)).backward()
    optimizer.zero_grad()
    loss(model, 1).backward()


def taken_out_and_put_back(model, optimizer, scale):
    scale(loss(model)).backward()
    grads = [param.grad for param in model.parameters()]
    optimizer.zero_grad()
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = grad


def scaled_before_an_overflow(model, optimizer, scale):
    early = scale(loss(model))
    if isinstance(optimizer, layerwise.Optimizer):
        scale(loss(model) * torch.inf).backward()
        optimizer.step()
    scale(loss(model, 1)).backward()
    early.backward()


@pytest.mark.parametrize(
    "passes",
    [
        zeroed_after_scaling,
        scaled_but_not_used,
        begun_again_without_a_scale,
        taken_out_and_put_back,
        scaled_before_an_overflow,
    ],
)
def test_a_step_undoes_the_scale_that_its_gradients_hold(passes):
    def use(model, optimizer):
        for _ in range(2):
            passes(model, optimizer, getattr(optimizer, "scale", lambda loss: loss))
            optimizer.step()
            optimizer.zero_grad()

    assert_as_torchs(use, (small(), small()))


SHARING = {
    "transposed": lambda block: (block.view(18, 12)[:12], block.view(18, 12)[:12].T),
    "columns": lambda block: (block[:, :12], block[:, 6:]),
    "rows": lambda block: (block.view(18, 12)[:12], block.view(18, 12)[6:]),
    "transposed first": lambda block: (block.view(18, 12)[:12].T, block.view(18, 12)[:12]),
}


@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize("sharing", SHARING.values(), ids=SHARING)
def test_weights_that_share_memory_get_all_their_updates(sharing, native):
    def trained(kind, **options):
        model = small()
        model[0].weight.data, model[2].weight.data = sharing(torch.randn(12, 18).double())
        model[2].bias.data = model[0].weight.data[:, 0]
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-4, **options)
        for seed in range(3):
            optimizer.zero_grad()
            loss(model, seed).backward()
            optimizer.step()
        return model

    assert_same(trained(layerwise.Optimizer, compile=native), trained(torch.optim.AdamW))


def test_state_that_the_caller_lays_out_anew_is_still_updated():
    pair = small(), small()
    for model, kind in zip(pair, (layerwise.Optimizer, torch.optim.AdamW), strict=True):
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-4)
        for seed in range(3):
            optimizer.zero_grad()
            loss(model, seed).backward()
            optimizer.step()
            state = optimizer.state[model[0].weight]
            state |= {k: v.T.contiguous().T for k, v in state.items() if getattr(v, "ndim", 0)}
    assert_same(*pair)


def test_a_grad_of_another_shape_is_named_before_anything_changes():
    optimizer = layerwise.Optimizer(model := small())
    loss(model).backward()
    model[2].weight.grad.data = torch.empty(0).double()
    with pytest.raises(layerwise.ConfigurationError, match=r"2\.weight has the shape"):
        optimizer.step()
    assert_same(model, small(), 0)


def at_rates(rule, first, rates):
    model = small()
    optimizer = layerwise.Optimizer([{"params": model.parameters(), "lr": first}], rule)
    for seed, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"] = rate
        loss(model, seed).backward()
        optimizer.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return model


@pytest.mark.parametrize("first", [0.0, 1e-8])
@pytest.mark.parametrize("rule", RULES)
def test_a_first_rate_near_zero_is_only_a_placeholder(rule, first):
    rates = 0.01, 0.005, 0.001
    assert_same(at_rates(rule, first, rates), at_rates(rule, 0.01, rates), 0)


@pytest.mark.parametrize("rule", RULES)
def test_a_warm_up_from_zero_trains_every_parameter(rule):
    trained = at_rates(rule, 0.0, [0.0, 0.0, 0.005, 0.01, 0.01])
    for found, start in zip(trained.parameters(), small().parameters(), strict=True):
        assert 1e-5 < (found - start).abs().max() < 0.2


@pytest.mark.parametrize("native", [None, False])
@pytest.mark.parametrize(("rule", "kind"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_weight_decay_is_torchs(rule, kind, native):
    def groups(model):
        rest = [param for param in model.parameters() if param.ndim != 1]
        vectors = [param for param in model.parameters() if param.ndim == 1]
        return [{"params": rest}, {"params": vectors, "weight_decay": 0.02}]

    (first, second), adams = twins(), {"eps": 1e-4, "betas": (0.9, 0.999)}
    options = {"lr": 0.01, "weight_decay": 0.3} | (adams if rule == "adam" else {})
    ours = layerwise.Optimizer(groups(first), rule, compile=native, **options)
    theirs = kind(groups(second), **options)
    loop(first, ours, clip=lambda: ours.clip_grad_norm_(0.1))
    loop(second, theirs, clip=lambda: clip_grad_norm_(second.parameters(), 0.1))
    assert_same(first, second, 1e-5)
    if rule == "adam":
        (ours := layerwise.Optimizer(groups(first), rule)).load_state_dict(theirs.state_dict())
        loop(first, ours)
        loop(second, theirs)
        assert_same(first, second, 1e-5)


def whitened(use, factor=1.0, clips=False):
    """Train with the loss times ``factor``, and call ``use`` on the gradients after each pass."""
    optimizer = layerwise.Optimizer(model := small(), "whitened")
    for seed in range(3):
        (loss(model, seed) * factor).backward()
        use([param.grad for param in model.parameters()])
        if clips:
            clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return model


DIVISIONS = {
    "by a number": lambda grads: [grad.div_(50) for grad in grads],
    "by a tensor": lambda grads: [grad.mul_(torch.tensor(50.0).double() ** -1) for grad in grads],
    "foreach": lambda grads: torch._foreach_div_(grads, 50),
    "after a norm": lambda grads: [(grad.norm(), grad.data.mul_(0.02)) for grad in grads],
    "after a look": lambda grads: [(grad.abs().max(), grad.div_(50)) for grad in grads],
    "before a look": lambda grads: [grad.div_(50).view(-1).numpy().std() for grad in grads],
}


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_under_whitened_dividing_the_gradient_is_dividing_the_loss(divide, clips):
    assert_same(whitened(divide, clips=clips), whitened(list, 0.02, clips))


def test_under_whitened_a_view_follows_the_gradient_and_a_change_through_it_is_refused():
    optimizer, twin = layerwise.Optimizer(model := small(), "whitened"), small()
    views = []
    for each in model, twin:
        loss(each).backward()
        views.append([each[0].weight.grad.view(-1), each[0].bias.grad])
        each.zero_grad(set_to_none=False)
        loss(each, 1).backward()
        each[0].weight.grad.mul_(3)
    optimizer.step()
    torch.testing.assert_close(*views)
    loss(model).backward()
    model[0].weight.grad[0] = 0
    clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(layerwise.ConfigurationError, match=r"0\.weight has a dense"):
        optimizer.step()
