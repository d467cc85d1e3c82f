"""``layerwise.Optimizer`` in a loop of the caller's, beside ``torch.optim``."""

import copy
import gc
import io
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import layerwise
from layerwise.optim.rules import RULES

from ...helpers import (
    assert_same_weights,
    ignore_advice,
    regression,
    regressor,
    same_options_for_all_rules,
    suited,
)
from .own_loop import assert_as_torchs, assert_same, is_factored, loop, loss_of, twins


@pytest.fixture
def pair():
    return twins()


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


@pytest.mark.parametrize(("before", "offload"), [(False, False), ("disk", "disk"), (False, "disk")])
def test_state_dict_resumes_exactly(pair, before, offload):
    unbroken = layerwise.Optimizer(pair[0], "rmsprop", lr=0.01, momentum=0.9, offload=before)
    loop(pair[0], unbroken, range(3))
    torch.save([pair[0].state_dict(), unbroken.state_dict()], file := io.BytesIO())
    loop(pair[0], unbroken)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pair[1].load_state_dict(weights)
    resumed = layerwise.Optimizer(pair[1], "rmsprop", offload=offload)
    resumed.load_state_dict(state)
    loop(pair[1], resumed)
    assert_same(*pair, 0 if before == offload else 1e-12)  # Offloaded gradients turn dense sooner.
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


@pytest.mark.parametrize(
    "given", [lambda model: model, nn.Module.parameters], ids=["module", "params"]
)
def test_a_grad_scaler_unscales_clips_and_skips_as_with_torch(pair, given):
    def scaled(model, optimizer):
        scaler, norms = torch.amp.GradScaler("cpu", 1024), []
        for factor in 1, torch.inf, 1:
            optimizer.zero_grad()
            only_a_matrix = model.rare(torch.full((1, 24), float(factor))) - model.rare.bias
            scaler.scale(loss_of(model, 0) + only_a_matrix.sum()).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            assert is_factored(model.rare.weight) == (model is pair[0])
            scaler.step(optimizer)
            scaler.update()
        return norms[::2], scaler.get_scale()

    ours, theirs = (model.float() for model in pair)
    found = scaled(ours, layerwise.Optimizer(given(ours), "sgd", lr=0.1))
    torch.testing.assert_close(found, scaled(theirs, torch.optim.SGD(theirs.parameters(), 0.1)))
    assert found[1] == 512
    assert_same(ours, theirs, 1e-6)


def test_under_a_grad_scaler_a_loop_needs_no_zero_grad(pair):
    optimizer, scaler = layerwise.Optimizer(pair[0].float(), "sgd"), torch.amp.GradScaler("cpu")
    for factor in torch.inf, 1:
        scaler.scale(loss_of(pair[0], 0) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("ending", ["close", "drop", "copy"])
def test_gradients_are_factored_until_the_optimizer_is_gone(pair, ending):
    model, attributes = pair[0], [set(vars(part)) for part in pair[0].modules()]
    optimizer = layerwise.Optimizer(model)
    loss_of(model, 0, 3).backward()
    assert is_factored(model.rare.weight)
    model.zero_grad()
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
    assert type(model.rare.weight.grad) is torch.Tensor


def test_two_optimizers_take_turns_on_one_module(pair):
    old, new = (layerwise.Optimizer(pair[0], "sgd", lr=0.1) for _ in range(2))
    loop(pair[0], old, range(2))
    loop(pair[0], new, range(2, 4))
    old.close()
    loop(pair[0], new, range(4, 6))
    loop(pair[1], torch.optim.SGD(pair[1].parameters(), 0.1))
    assert_same(*pair)
    loss_of(pair[0], 0, 3).backward()
    assert is_factored(pair[0].rare.weight)


WAYS_TO_BUILD = {
    "parameters": lambda model: {"module": model.parameters()},
    "named": lambda model: {"module": model.named_parameters()},
    "keyword": lambda model: {"params": model.parameters()},
    "groups": lambda model: {"module": [{"params": [p]} for p in model.parameters()]},
    "empty group": lambda model: {"params": [{"params": []}, {"params": model.parameters()}]},
}


@pytest.mark.parametrize("way", WAYS_TO_BUILD.values(), ids=WAYS_TO_BUILD)
def test_it_is_built_as_torchs_are_and_is_then_adamw(pair, way):
    optimizer = layerwise.Optimizer(**way(pair[0]), lr=0.01)
    loss_of(pair[0], 0).backward()
    assert all(map(is_factored, [pair[0].table.weight, pair[0].block.linear1.weight]))
    assert "forward" not in vars(pair[1].rare)
    loop(pair[0], optimizer)
    assert all(param.grad is None for param in pair[0].parameters())
    loop(pair[1], torch.optim.AdamW(pair[1].parameters(), 0.01))
    assert_same(*pair)


def test_a_groups_eps_can_be_changed_under_torchs_name(pair):
    for model, kind in zip(pair, (layerwise.Optimizer, torch.optim.AdamW), strict=True):
        optimizer = kind(model.parameters(), lr=0.01)
        optimizer.param_groups[0]["eps"] = 0.1
        loop(model, optimizer)
    assert_same(*pair)


@pytest.mark.parametrize("offload", [False, "disk"])
@pytest.mark.parametrize("rows", [3, 50])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"max_norm": 1.0}, {"sparse": True}])
def test_an_embedding_learns_as_with_torch(options, rows, offload):
    def use(model, optimizer):
        for _ in range(2):
            model(torch.arange(rows).view(1, -1) % 7 * 2).square().sum().backward()
            model(torch.tensor([2, 499, 499], dtype=torch.int32)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    table = nn.Embedding(500, 70, **options).double()
    assert_as_torchs(use, (table, copy.deepcopy(table)), offload=offload)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"module": []}, "but got none"),
        ({"module": torch.ones(2)}, "but got a Tensor"),
        ({"module": [torch.ones(2)], "param_groups": [torch.ones(2)]}, "or else parameters"),
        ({"algo": "layerwise"}, "unknown algo"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"param_groups": [{"params": [], "maximize": True}]}, "maximize=True"),
        ({"lr": -1}, "0 or more"),
        ({"schedule": "cosine"}, "lr_scheduler"),
        ({"param_groups": [{"params": [], "offload": "cpu"}]}, "holds for all groups"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(layerwise.ConfigurationError, match=words):
        layerwise.Optimizer(**{"module": nn.Linear(2, 2)} | arguments)


def test_a_module_that_holds_its_optimizer_is_freed():
    module = nn.Sequential(nn.Linear(2, 2))
    module.optimizer, reference = layerwise.Optimizer(module), weakref.ref(module)
    del module
    gc.collect()
    assert reference() is None


def test_a_shallow_copy_and_a_changed_class_compute_for_themselves():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * x

    layer, x = nn.Linear(2, 2, bias=False), torch.ones(2)
    with layerwise.Optimizer(layer):
        twin = copy.copy(layer)
        twin._parameters = {"weight": nn.Parameter(torch.eye(2)), "bias": None}
        layer.__class__ = Doubling
        assert (twin(x).tolist(), layer(x).tolist()) == ([1, 1], [2, 2])


def test_a_resized_weight_is_named_before_anything_changes():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 2))
    optimizer, ids = layerwise.Optimizer(model, "adam", offload="disk"), torch.arange(4)
    model(ids).sum().backward()
    optimizer.step()
    model[0].weight.data, before = torch.ones(6, 2), model[1].weight.clone()
    model(ids + 2).sum().backward()
    with pytest.raises(layerwise.ConfigurationError, match=r"0\.weight has changed its shape"):
        optimizer.step()
    assert model[1].weight.equal(before)
    del optimizer.state[model[0].weight]
    optimizer.step()
    assert (model[0].weight != 1).any(dim=1).tolist() == [False] * 2 + [True] * 4


def test_what_padding_gets_is_no_overflow():
    table, scaler = nn.Embedding(500, 8, padding_idx=0), torch.amp.GradScaler("cpu", 8)
    optimizer = layerwise.Optimizer(table.parameters())
    scaler.scale((table(torch.arange(2)) * torch.tensor([[torch.nan], [1]])).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 8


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
