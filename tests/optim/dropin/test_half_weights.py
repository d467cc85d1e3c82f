"""``Optimizer`` on weights in bfloat16 and float16."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import layerwise
from layerwise.optim.rules import RULES
from layerwise.storage.store import IN_MEMORY, Store
from layerwise.storage.tiles import ALL_ROWS
from layerwise.storage.widened import SLOT_DTYPE, WidenedStore

from .own_loop import assert_same, loop, twins


def finetuned(kind, dtype, steps=300):
    """The loss of a net that is to follow a changed copy of itself."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 8))
    teacher, x = copy.deepcopy(net.bfloat16().float()), torch.randn(128, 32).bfloat16().float()
    with torch.no_grad():
        for param in teacher.parameters():
            param += 0.01 * torch.randn_like(param)
        y = teacher(x)
    optimizer = kind(net.to(dtype).parameters(), lr=2e-5)
    for step in range(steps):
        rows = slice(step % 16 * 8, step % 16 * 8 + 8)
        optimizer.zero_grad()
        (net(x[rows].to(dtype)) - y[rows]).square().mean().backward()
        optimizer.step()
    return (net(x.to(dtype)) - y).square().mean().item()


def test_bfloat16_learns_at_a_rate_that_rounding_would_lose():
    wanted = finetuned(torch.optim.AdamW, torch.float32)
    assert finetuned(torch.optim.AdamW, torch.bfloat16) > 2 * wanted
    assert finetuned(layerwise.Optimizer, torch.bfloat16) == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_widened_store_keeps_22_bits(dtype):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    values = torch.cat([values[values.abs() > 1e-3], torch.tensor([0.0, 1.0, 1 + 2**-8])])
    store = WidenedStore(weights := torch.empty_like(values, dtype=dtype))
    store.remainders = Store.zeros(store.shape, SLOT_DTYPE, IN_MEMORY)
    store.write_back(ALL_ROWS, values.clone())
    assert torch.equal(weights, values.to(dtype))
    torch.testing.assert_close(store.read(ALL_ROWS, store.device), values, rtol=2**-22, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_follows_float32_and_keeps_the_dtypes(rule, dtype):
    def moved(dtype):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 30), nn.Tanh(), nn.Linear(30, 4))
        net.bfloat16().to(dtype).append(nn.LayerNorm(4))  # Norms often stay in float32.
        start = nn.utils.parameters_to_vector(net.parameters())
        optimizer = layerwise.Optimizer(
            net, rule, max_global_norm=1, **{"lr": 0.01} if rule != "adadelta" else {}
        )
        for rows in [2, 9] * 4:
            net[4](net[:4](torch.arange(rows)).float())[:, 0].mean().backward()
            optimizer.step()
        assert {param.dtype for param in net[:4].parameters()} == {dtype}
        return nn.utils.parameters_to_vector(net.parameters()) - start

    found, wanted = moved(dtype), moved(torch.float32)
    assert (found - wanted).norm() < 0.5 * wanted.norm()


def test_a_float16_weight_leaves_zero_by_the_smallest_steps():
    weight = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    optimizer = layerwise.Optimizer([weight], "sgd", lr=1e-8)
    for _ in range(100):
        weight.sum().backward()
        optimizer.step()
    assert weight.tolist() == pytest.approx([-1e-6] * 2, rel=0.05)


@pytest.mark.parametrize("offload", [False, "disk"])
def test_half_weights_resume_exactly(offload):
    first, second = (model.bfloat16() for model in twins())
    optimizer = layerwise.Optimizer(first.parameters(), lr=1e-4, offload=offload)
    loop(first, optimizer, range(3))
    second.load_state_dict(first.state_dict())
    resumed = layerwise.Optimizer(second.parameters(), offload=offload)
    resumed.load_state_dict(optimizer.state_dict())
    loop(first, optimizer)
    loop(second, resumed)
    assert_same(first, second, 0)


class ProductDtypes(TorchDispatchMode):
    dtypes = frozenset()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "linear"):
            self.dtypes |= {args[0].dtype}
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_without_instructions_for_halves_fixed_layers_multiply_in_float32(dtype, mode, monkeypatch):
    """Torch's own product would make a language model's step twelve times as long."""
    monkeypatch.setattr("layerwise.backend.matmul._cpu_multiplies", lambda dtype: False)
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(24, 24) for _ in range(3))).to(dtype)
    net[2].requires_grad_(False)
    plain, x = copy.deepcopy(net).double(), torch.randn(2, 5, 24).to(dtype)
    optimizer = layerwise.Optimizer(net, blocks=[net[0], net[1]], block_order="ascending")
    with mode(), ProductDtypes() as products:
        y = net(x)
        if y.requires_grad:
            y.sum().backward()
    assert products.dtypes == {torch.float32}
    (wanted := plain(x.double())).sum().backward()
    torch.testing.assert_close(y, wanted.to(dtype), rtol=0.02, atol=0.01)
    if y.requires_grad:
        found = net[0].weight.grad.double()
        torch.testing.assert_close(found, plain[0].weight.grad, rtol=0.02, atol=0.03)
        assert net[1].weight.grad is net[2].weight.grad is None
    optimizer.close()
