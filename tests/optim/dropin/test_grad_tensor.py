"""Whatever is done through a matrix's ``.grad`` under ``Optimizer`` has its usual effect."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import layerwise

from .own_loop import assert_as_torchs, is_factored, loop, loss_of, twins

HALF = torch.tensor(0.5, dtype=torch.float64)
STAYS_FACTORED = {
    "norm": lambda p: [p.grad.norm(), p.grad.data.norm(1), p.grad.detach().norm(torch.inf)],
    "other norms": lambda p: [torch.linalg.norm(p.grad), torch.linalg.vector_norm(p.grad, 3)],
    "clip": lambda p: clip_grad_norm_(p, 0.01),
    "clip, foreach": lambda p: clip_grad_norm_([p], 0.01, "inf", foreach=True),
    "clip, not foreach": lambda p: clip_grad_norm_([p], 0.01, foreach=False),
    "scale": lambda p: p.grad.mul_(HALF).div_(3).neg_().data.mul_(2).norm(),
    "operators": lambda p: exec("p.grad *= 2; p.grad.data /= HALF", {"p": p, "HALF": HALF}),
    "foreach": lambda p: torch._foreach_div_([p.grad], [4]) and None,
    "inference": torch.inference_mode()(lambda p: p.grad.detach().norm().item()),
    "zero": lambda p: p.grad.zero_().norm(),
    "finite": lambda p: [torch.isfinite(p.grad), p.grad.isnan(), p.grad.isinf().any()],
    "describe": lambda p: [len(p.grad), p.grad.numel(), str(p.grad).count("[")],
}


def saved_and_loaded(param):
    torch.save(param.grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_an_earlier_alias(param):
    alias = param.grad.detach()
    view = param.grad.view(-1)
    alias.mul_(3)
    view[::2] = 0
    return alias.clone()


def as_anothers_data(param):
    other = torch.zeros(1, dtype=param.dtype)
    other.data = param.grad
    return other.mul_(2).clone()


TURNS_DENSE = {
    "as another's data": as_anothers_data,
    "an alias's shape": lambda p: [p.grad.detach().t_() + 0, p.grad.data.unsqueeze_(0).mul_(2) + 0],
    "an alias's memory": lambda p: p.grad.data.set_(torch.ones_like(p)).resize_(3).clone(),
    "read": lambda p: [p.grad.abs().max(), p.grad + 1, p.grad.clone(), p.grad.float(), p.grad[1]],
    "norm by row": lambda p: [p.grad.norm(dim=1), p.grad.norm(0), p.grad.norm(keepdim=True)],
    "clip by value": lambda p: clip_grad_value_([p], 0.01),
    "mask": lambda p: p.grad.mul_(torch.arange(p.shape[1]) % 2).sum(),
    "round": lambda p: p.grad.div_(0.01, rounding_mode="floor").mul_(0.01).sum(),
    "noise": lambda p: p.grad.add_(torch.ones_like(p), alpha=0.1).add_(0.5).sum(),
    "itself": lambda p: p.grad.add_(p.grad).mul_(p.grad).sum(),
    "rows": lambda p: p.grad.__setitem__(slice(3), 0),
    "aliases": through_an_earlier_alias,
    "out": lambda p: torch.mul(p.detach(), 2, out=p.grad).sum(),
    "copy": lambda p: p.grad.copy_(p.detach()).sum(),
    "replace": lambda p: setattr(p, "grad", p.grad.sign()),
    "replace data": lambda p: setattr(p.grad, "data", p.detach() * 2),
    "numpy": lambda p: [p.grad.numpy().__imul__(2).sum(), np.asarray(p.grad), p.grad.tolist()],
    "save": lambda p: [saved_and_loaded(p), pickle.loads(pickle.dumps(p.grad))],
    "deepcopy": lambda p: copy.deepcopy(p.grad).mul_(0),
    "by hand": lambda p: p.data.sub_(p.grad, alpha=0.1).clone(),
    "cat": lambda p: torch.cat([p.grad.flatten(), p.detach().flatten()]),
    "foreach add": lambda p: torch._foreach_add_([p.grad], 1.0) and None,
}
USES = STAYS_FACTORED | TURNS_DENSE


@pytest.mark.parametrize(("rows", "offload"), [(2, False), (40, False), (40, "disk")])
@pytest.mark.parametrize("name", USES)
def test_a_use_has_its_usual_effect(name, rows, offload):
    def use(model, optimizer):
        results = []
        for step in range(2):
            loss_of(model, step, rows).backward()
            params = model.table.weight, model.block.linear1.weight
            results += [USES[name](param) for param in params]
            if rows == 2 and isinstance(optimizer, layerwise.Optimizer):
                assert set(map(is_factored, params)) == {USES[name] in STAYS_FACTORED.values()}
            loss_of(model, 9, 1).backward()
            optimizer.step()
            optimizer.zero_grad()
        return results

    assert_as_torchs(use, offload=offload)


@pytest.mark.parametrize("offload", [False, "disk"])
def test_a_grad_that_is_kept_outlives_later_steps(offload):
    def use(model, optimizer):
        kept = []
        loop(model, optimizer, clip=lambda: kept.append(model.block.linear1.weight.grad.detach()))
        return [grad.clone() for grad in kept]

    assert_as_torchs(use, offload=offload)


def test_zeroed_gradients_still_take_a_step():
    pair = twins()
    for model, kind in zip(pair, (layerwise.Optimizer, torch.optim.AdamW), strict=True):
        optimizer = kind(model.parameters(), lr=0.1)
        loop(model, optimizer, range(2))
        loss_of(model, 0, 3).backward()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    torch.testing.assert_close(pair[0].state_dict(), pair[1].state_dict())


def test_a_module_is_cast_between_backward_and_step():
    def use(model, optimizer):
        loss_of(model, 0).backward()
        model.to("cpu").float()
        optimizer.step()

    assert_as_torchs(use, tolerance=1e-6)


def test_one_of_torchs_optimizers_can_step_these_gradients():
    def use(model, _):
        loop(model, torch.optim.Adam(model.parameters(), 0.01, eps=1e-4, foreach=True))
        loop(model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, fused=False))

    assert_as_torchs(use)


def test_autograd_returns_a_weights_gradient_and_its_derivatives():
    def use(model, optimizer):
        params = model.table.weight, model.twice.weight, model.rare.weight
        first = torch.autograd.grad(loss_of(model, 0, 3), params)
        assert all(param.grad is None for param in model.parameters())
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            slopes = torch.autograd.grad(loss_of(model, 1, 3), params, create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
        optimizer.step()
        return first

    assert_as_torchs(use)


def test_hooks_see_the_gradient_even_if_they_come_after_the_forward_pass():
    def use(model, optimizer):
        loss, seen = loss_of(model, 0, 3), []
        model.rare.weight.register_hook(torch.triu)
        model.table.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        loss.backward()
        optimizer.step()
        return seen

    assert_as_torchs(use)


def test_forward_mode_works():
    def use(model, _):
        with torch.autograd.forward_ad.dual_level():
            x = torch.autograd.forward_ad.make_dual(*torch.ones(2, 1, 24, dtype=torch.float64))
            return torch.autograd.forward_ad.unpack_dual(model.rare(x)).tangent

    assert_as_torchs(use)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [layerwise.Optimizer, torch.optim.AdamW])
def test_a_backward_pass_through_stepped_weights_raises(kind, dtype):
    layer, x = nn.Linear(8, 8, dtype=dtype), torch.ones(2, 8, dtype=dtype)
    optimizer = kind(layer.parameters())
    needs_weights, needs_none = layer(x.clone().requires_grad_()).sum(), layer(x).sum()
    layer(x).sum().backward()
    optimizer.step()
    needs_none.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        needs_weights.backward()
