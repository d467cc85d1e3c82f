"""``layerwise.Optimizer`` in a loop of the caller's, beside ``torch.optim``."""

import copy
import gc
import io
import itertools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import layerwise
from layerwise.optim.rules import RULES

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    regression,
    regressor,
    same_options_for_all_rules,
    suited,
)


class Model(nn.Module):
    """It shares one weight, uses another outside its Linear, and has a layer that it may skip."""

    def __init__(self):
        super().__init__()
        self.table, self.decoder = nn.Embedding(20, 24), nn.Linear(24, 20)
        self.decoder.weight = self.table.weight
        self.block = nn.TransformerEncoderLayer(24, 2, 64, dropout=0.0, batch_first=True)
        self.twice, self.twin, self.rare = (nn.Linear(24, 24) for _ in range(3))
        self.twin.weight = self.twice.weight
        self.filters = nn.Conv2d(2, 2, 2, padding=1).to(memory_format=torch.channels_last)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, ids):
        x = self.twin(self.twice(self.block(self.table(ids))).relu_())
        x = x @ self.twice.weight + (self.rare(x) if len(ids) > 2 else 0)
        x = x + self.filters(x.view(-1, 2, 3, 4))[..., 1:, 1:].reshape(x.shape)
        return self.decoder(x) * self.gain / 10


@pytest.fixture
def pair():
    torch.manual_seed(0)
    model = Model().double()
    return model, copy.deepcopy(model)


def loss_of(model, number, rows=2):
    ids = torch.randint(20, (rows, 3), generator=torch.Generator().manual_seed(number))
    ids = ids.to(model.gain.device)
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten().roll(1))


def loop(model, optimizer, steps=range(6), scheduler=None, clip=None):
    """With one to three backward passes a step, so that factors do and do not become dense."""
    for step in steps:
        optimizer.zero_grad()
        for rows in [2, 1, 9][: step % 3 + 1]:
            loss_of(model, step + rows, rows).backward()
        if clip:
            clip()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same(first, second, tolerance=1e-9):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 6),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=7),
}


@pytest.mark.parametrize("offload", [False, "disk"])
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)
def test_adamw_matches_torch_with_a_scheduler_and_accumulation(pair, schedule, offload):
    ours = layerwise.Optimizer(pair[0], "adamw", lr=0.01, offload=offload)
    for model, optimizer in zip(
        pair, (ours, torch.optim.AdamW(pair[1].parameters(), 0.01)), strict=True
    ):
        loop(model, optimizer, scheduler=schedule(optimizer))
    assert_same(*pair)


def test_groups_have_their_own_options_and_more_can_be_added(pair):
    def groups(model):
        return [
            {"params": model.block.parameters(), "lr": 0.02, "weight_decay": 0.0, "name": "block"},
            {"params": [model.twice.weight], "betas": (0.5, 0.9), "eps": 1e-3},
        ]

    ours = layerwise.Optimizer(pair[0], "adamw", param_groups=groups(pair[0]), lr=0.01)
    for model, optimizer in zip(
        pair, (ours, torch.optim.AdamW(groups(pair[1]), 0.01)), strict=True
    ):
        loop(model, optimizer)
        model.zero_grad()
        optimizer.add_param_group({"params": model.rare.parameters(), "lr": 0.1})
        loop(model, optimizer)
    assert_same(*pair)
    assert ours.param_groups[0]["name"] == "block"


def test_a_new_group_takes_its_parameters_from_the_implicit_one(pair):
    optimizer = layerwise.Optimizer(pair[0], "sgd", learning_rate=0)
    optimizer.add_param_group({"params": pair[0].twice, "lr": 0.1})
    loop(pair[0], optimizer)
    assert not torch.equal(pair[0].twice.weight, pair[1].twice.weight)
    assert_same(pair[0].block, pair[1].block, 0)


@ignore_advice
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_every_rule_equals_the_one_loop(rule):
    options = {"learning_rate": 0.01, "momentum": 0.5, "max_global_norm": 0.1, "weight_l2": 0.1}
    options = suited(options | {"algo": rule})
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 3)).double()
    twin, data = copy.deepcopy(module), regression(4)
    regressor([6, twin]).finetune(data, epochs=3, keep_best=False, **options)
    x, y = (torch.tensor(part).double() for part in data)
    with layerwise.Optimizer(module, **options) as optimizer:
        for _ in range(3):
            optimizer.step(lambda: nn.functional.mse_loss(module(x), y).backward())
    assert_same_weights(module.state_dict(), twin.state_dict(), 1e-12)


def test_clipping_matches_torchs(pair):
    ours, norms = layerwise.Optimizer(pair[0], "sgd", lr=0.1), ([], [])
    loop(pair[0], ours, clip=lambda: norms[0].append(ours.clip_grad_norm_(0.1).item()))
    theirs, params = torch.optim.SGD(pair[1].parameters(), 0.1), list(pair[1].parameters())
    loop(
        pair[1], theirs, clip=lambda: norms[1].append(nn.utils.clip_grad_norm_(params, 0.1).item())
    )
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)
    assert min(norms[0]) > 0.1
    assert_same(*pair, 1e-6)


def test_only_backward_passes_for_the_weights_count(pair):
    def awkward(model, optimizer):
        x = torch.ones(2, 24, dtype=torch.float64, requires_grad=True)
        model.rare(x).sum().backward()
        model.zero_grad()
        torch.autograd.grad(model.rare(x).square().sum(), x)
        (slope,) = torch.autograd.grad(model.rare(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()
        refilled = torch.ones(1, 24, dtype=torch.float64)
        model.twice(refilled).sum().backward(inputs=list(model.twice.parameters()))
        refilled.zero_()
        optimizer.step()

    awkward(pair[0], layerwise.Optimizer(pair[0], "sgd", lr=0.1))
    awkward(pair[1], torch.optim.SGD(pair[1].parameters(), 0.1))
    assert_same(*pair)


@pytest.mark.parametrize("offload", [False, "disk"])
def test_state_dict_resumes_exactly(pair, offload):
    unbroken = layerwise.Optimizer(pair[0], "rmsprop", lr=0.01, momentum=0.9)
    loop(pair[0], unbroken, range(3))
    torch.save([pair[0].state_dict(), unbroken.state_dict()], file := io.BytesIO())
    loop(pair[0], unbroken)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pair[1].load_state_dict(weights)
    resumed = layerwise.Optimizer(pair[1], "rmsprop", offload=offload)
    resumed.load_state_dict(state)
    loop(pair[1], resumed)
    assert_same(*pair, 0)
    with pytest.raises(layerwise.CheckpointError, match="for 'rmsprop'"):
        layerwise.Optimizer(pair[1], "adam").load_state_dict(state)


def cast_loop(model, optimizer, half, scale=lambda loss: loss, step=None):
    for number in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", half):
            loss = loss_of(model, number, 4)
        scale(loss).backward()
        (step or optimizer.step)()


@pytest.mark.parametrize("how", ["bf16", "scale", "GradScaler"])
def test_autocast_and_loss_scaling_stay_close_to_full_precision(pair, how):
    ours, theirs = (model.float() for model in pair)
    start = copy.deepcopy(ours)
    optimizer, scaler = layerwise.Optimizer(ours, "sgd", lr=0.1), torch.amp.GradScaler("cpu", 1024)
    means = {
        "bf16": [torch.bfloat16],
        "scale": [torch.float16, optimizer.scale],
        "GradScaler": [
            torch.float16,
            scaler.scale,
            lambda: (scaler.step(optimizer), scaler.update()),
        ],
    }
    cast_loop(ours, optimizer, *means[how])
    cast_loop(theirs, torch.optim.SGD(theirs.parameters(), 0.1), torch.bfloat16)
    assert_same(ours, theirs, 2e-3)
    assert (ours.rare.weight - start.rare.weight).abs().max() > 5e-3


def test_an_overflow_is_skipped_under_a_scale_and_otherwise_raises(pair):
    optimizer = layerwise.Optimizer(pair[0], "adam", lr=0.1)
    optimizer.scale(loss_of(pair[0], 0) * torch.inf).backward()
    optimizer.step()
    assert optimizer.scale(torch.ones(())) == 2**15
    optimizer.zero_grad()
    (loss_of(pair[0], 0) * torch.nan).backward()
    with pytest.raises(layerwise.DivergenceError):
        optimizer.step()
    assert_same(*pair, 0)
    assert not optimizer.state


def test_a_grad_scaler_that_has_unscaled_is_refused(pair):
    optimizer, scaler = layerwise.Optimizer(pair[0]), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(pair[0], 0)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(layerwise.ConfigurationError, match="unscale_ cannot see"):
        scaler.step(optimizer)


@pytest.mark.parametrize("ending", ["close", "drop", "copy"])
def test_linears_get_no_grad_until_the_optimizer_is_gone(pair, ending):
    model, attributes = pair[0], [set(vars(part)) for part in pair[0].modules()]
    optimizer = layerwise.Optimizer(model)
    loss_of(model, 0, 3).backward()
    assert model.rare.weight.grad is None
    assert model.rare.bias.grad is not None
    if ending == "close":
        optimizer.close()
        with pytest.raises(layerwise.ConfigurationError, match="closed"):
            optimizer.step()
    elif ending == "drop":
        del optimizer
        gc.collect()
    if ending == "copy":
        model = copy.deepcopy(model)
    else:
        assert [set(vars(part)) for part in model.modules()] == attributes
    loss_of(model, 0, 3).backward()
    assert model.rare.weight.grad is not None


def test_a_newer_optimizer_takes_over(pair):
    old = layerwise.Optimizer(pair[0])
    new = layerwise.Optimizer(pair[0], "sgd", lr=0.1)
    with pytest.raises(layerwise.ConfigurationError, match="taken over"):
        old.step()
    old.close()
    loop(pair[0], new)
    loop(pair[1], torch.optim.SGD(pair[1].parameters(), 0.1))
    assert_same(*pair)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"module": []}, "takes the module"),
        ({"algo": "layerwise"}, "unknown algo"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"lr": -1}, "0 or more"),
        ({"schedule": "cosine"}, "lr_scheduler"),
        ({"param_groups": [{"params": [], "offload": "cpu"}]}, "holds for all groups"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(layerwise.ConfigurationError, match=words):
        layerwise.Optimizer(**{"module": nn.Linear(2, 2)} | arguments)


def peaks(card, rows):
    found = []
    for make in (
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda model: layerwise.Optimizer(model, "adamw", offload="cpu"),
    ):
        gc.collect()
        card.reset_peak_memory_stats()
        model = nn.Sequential(*[nn.Linear(*pair) for pair in itertools.pairwise([1024] * 4)])
        optimizer = make(model.to("card"))
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(rows, 1024, device="card")).square().mean().backward()
            optimizer.step()
        found.append(card.max_memory_allocated())
        del model, optimizer
    return found


@pytest.mark.parametrize("rows", [32, 200])
def test_with_offload_a_wide_model_takes_under_two_fifths_of_adamws_peak(on_card, rows):
    theirs, ours = on_card(peaks, rows)
    assert ours <= 0.4 * theirs


def test_a_parents_zero_grad_hooks_and_transforms_work_as_with_torch(pair):
    def awkward(model, optimizer):
        model.rare.weight.register_hook(lambda gradient: gradient.triu())
        for number in range(2):
            loss = loss_of(model, number, 3)
            nn.Sequential(model).zero_grad()
            loss.backward()
        torch.vmap(model.twice)(torch.ones(2, 24, dtype=torch.float64)).sum().backward()
        optimizer.step()
        loss_of(model, 3).backward()
        nn.Sequential(model).zero_grad()
        optimizer.step()

    awkward(pair[0], layerwise.Optimizer(pair[0], "sgd", lr=0.1))
    awkward(pair[1], torch.optim.SGD(pair[1].parameters(), 0.1))
    assert_same(*pair)


def test_another_optimizer_may_clear_its_own_gradients_first():
    torch.manual_seed(0)
    model = nn.Linear(24, 24).double()
    plain, x = copy.deepcopy(model), torch.randn(2, 24, dtype=torch.float64)
    matrices = [{"params": [model.weight]}]
    ours = layerwise.Optimizer(model, "sgd", learning_rate=0.1, momentum=0, param_groups=matrices)
    for linear, last in [(model, ours), (plain, torch.optim.SGD([plain.weight], lr=0.1))]:
        optimizers = [torch.optim.SGD([linear.bias], lr=0.1), last]
        for _ in range(2):
            linear(x).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert_same(model, plain)
