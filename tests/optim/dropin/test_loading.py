"""``Optimizer.load_state_dict``: a change-over from torch's Adam, and states that do not fit."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RAdam

import layerwise

from .own_loop import assert_same, loop, twins

Ours = layerwise.Optimizer


def groups(model):
    vectors, rest = ([p for p in model.parameters() if (p.ndim == 1) == is_1d] for is_1d in (1, 0))
    return [{"params": vectors, "weight_decay": 0.0, "betas": (0.5, 0.9)}, {"params": rest}]


@pytest.mark.parametrize("offload", [False, "disk"])
@pytest.mark.parametrize(("kind", "algo"), [(AdamW, "adamw"), (Adam, "adam"), (Adam, "adamw")])
def test_a_run_changes_over_from_torch(kind, algo, offload):
    model, twin = twins()
    theirs = kind(groups(twin), lr=0.01, eps=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 12)
    loop(twin, theirs, scheduler=schedule)
    model.load_state_dict(twin.state_dict())
    ours = Ours(groups(model), algo, offload=offload)
    (our_schedule := type(schedule)(ours, 12)).load_state_dict(schedule.state_dict())
    ours.load_state_dict(theirs.state_dict())
    loop(model, ours, scheduler=our_schedule)
    loop(twin, theirs, scheduler=schedule)
    assert_same(model, twin)


def net(width=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Linear(3, width)))


def stepped(make, model):
    optimizer = make(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer


def without(slot):
    state = stepped(Ours, net()).state_dict()
    del state["state"][3][slot]
    return state


MISFITS = {
    r"fit 1\.0\.weight: its 'mean' has shape \(4, 3\)": lambda: stepped(AdamW, net(4)),
    r"fit 1\.0\.weight: .* not \(3, 3\)": lambda: stepped(Ours, net(4)),
    r"of 0\.weight is for 'sgd'": lambda: stepped(partial(Ours, algo="sgd"), net()),
    r"of 0\.weight is not layerwise's": lambda: stepped(partial(SGD, momentum=0.9), net()),
    "nor for torch's Adam": lambda: stepped(RAdam, net()),
    "AdamW with amsgrad": lambda: stepped(partial(AdamW, amsgrad=True), net()),
    "AdamW with maximize": lambda: stepped(partial(AdamW, maximize=True), net()),
    "Adam with weight_decay": lambda: stepped(partial(Adam, weight_decay=0.1), net()),
    r"nothing for 1\.0\.weight": lambda: stepped(AdamW, net()[0]),
    r"1\.0\.bias: it lacks 'square'": partial(without, "square"),
    r"1\.0\.bias: it lacks 'step'": partial(without, "step"),
    "no optimizer's state_dict": net,
}


@pytest.mark.parametrize("words", MISFITS)
def test_a_state_that_does_not_fit_is_refused_by_name_and_changes_nothing(words):
    optimizer, other = stepped(Ours, _model := net()), MISFITS[words]()
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(layerwise.CheckpointError, match=words):
        optimizer.load_state_dict(other if isinstance(other, dict) else other.state_dict())
    after = optimizer.state_dict()
    torch.testing.assert_close(after.pop("state"), before.pop("state"), rtol=0, atol=0)
    assert after == before


def test_decoupled_decay_is_refused_by_plain_adam():
    with pytest.raises(
        layerwise.CheckpointError, match="torch's AdamW, and this optimizer is 'adam'"
    ):
        Ours(net(), "adam").load_state_dict(stepped(AdamW, net()).state_dict())


def growth_while_loading(card):
    state = stepped(AdamW, net(2**16)).state_dict()
    optimizer = Ours((_model := net(2**16).to("card")).parameters(), offload="cpu")
    card.reset_peak_memory_stats()
    before = card.memory_allocated()
    optimizer.load_state_dict(state)
    return card.max_memory_allocated() - before, len(optimizer.state)


def test_loading_offloaded_state_stays_off_the_card(on_card):
    assert on_card(growth_while_loading) == (0, 4)
