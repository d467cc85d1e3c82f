"""A module meets a budget as our own layers do: by splitting its batch, and by recomputing."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import layerwise

from ..helpers import assert_same_weights, ignore_advice, regressor
from .test_modules import MODULES, SGD, Function, convolution, data_for, state, transformer

pytestmark = ignore_advice


def mlp(depth=8, width=7):
    layers = [(nn.Linear(width, width), nn.ReLU(inplace=True), nn.Dropout(0.3))] * depth
    return nn.Sequential(*(copy.deepcopy(x) for block in layers for x in block))


def encoder(depth=3):
    return nn.TransformerEncoder(transformer(0.3), depth, enable_nested_tensor=False)


def listed(*blocks):
    def forward(self, x):
        for block in self.blocks:
            x = x + block(x).tanh()
        return x

    return Function(forward, blocks=nn.ModuleList(blocks))


def noisy():
    def forward(self, x):
        return self.inner(x + torch.randn_like(x)).tanh() * np.random.rand()

    return Function(forward, inner=nn.Linear(6, 6))


def channels():
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.Dropout2d(0.3), nn.AlphaDropout(0.2))


def gpt2():
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_embd=8, n_head=2, n_layer=3, n_positions=8, vocab_size=4, use_cache=False)
    return Function(lambda self, x: self.inner(inputs_embeds=x)[0], inner=GPT2Model(config))


def spectral():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.Tanh())


DROPPING = {
    "mlp": (mlp, (7,)),
    "encoder": (encoder, (5, 8)),
    "channels": (channels, (2, 5, 5)),
    "gpt-2": (gpt2, (5, 8)),
}
OTHERS = {
    "batch norm": (lambda: nn.Sequential(*(convolution(4, 0.2) for _ in range(3))), (4, 5, 5)),
    "other draws": (lambda: listed(noisy(), noisy(), noisy()), (6,)),
    "one block thrice": (lambda: listed(*[noisy()] * 3, noisy(), noisy()), (6,)),
    "spectral norm": (lambda: listed(spectral(), spectral(), spectral()), (6,)),
    "a counter": (lambda: nn.Sequential(MODULES["a buffer replaced"][0](), mlp(2, 4)), (6,)),
}


def trained(make, shape, dtype="float64", **options):
    torch.manual_seed(0)
    net = regressor([shape, module := make(), "flat", {"size": 3, "std": 0.1}], dtype=dtype)
    net.finetune(data_for(shape), batch_size=16, **SGD | options)
    return state(module)


@pytest.mark.parametrize("name", DROPPING)
def test_a_modules_dropout_does_not_depend_on_how_the_batch_is_split(name):
    assert_same_weights(trained(*DROPPING[name], micro_batch=3), trained(*DROPPING[name]), 1e-12)


def test_the_masks_have_their_rate_and_differ_by_row_call_and_batch():
    masks = []

    def forward(self, x):
        both = [self.drop(torch.ones(len(x), 501)) > 0 for _ in range(2)]
        masks.extend(both if self.training and len(x) == 11 else [])
        return x

    net = regressor([6, Function(forward, drop=nn.Dropout(0.3)), 3])
    net.finetune(data_for((6,)), batch_size=11, **SGD)
    rows = torch.cat(masks).double().numpy()
    assert len(rows) == 88 and rows.mean() == pytest.approx(0.7, abs=0.01)
    assert abs(np.corrcoef(rows) - np.eye(88)).max() < 0.2


def test_a_budget_splits_the_batch_of_a_module_with_dropout():
    net = regressor([(32, 8), encoder(), "pool", 3])
    needed = net.plan(batch_size=2000, recompute=False).peak_bytes
    plan = net.plan(batch_size=2000, recompute=False, memory_budget=needed // 8)
    assert plan.stages[0].layout.choices.micro_batch < 250


@pytest.mark.parametrize("name", DROPPING | OTHERS)
def test_recomputing_a_modules_blocks_changes_no_bit(name):
    found = (trained(*(DROPPING | OTHERS)[name], recompute=x) for x in (True, False))
    assert_same_weights(*found)


def test_nor_does_it_in_half_precision(casts):
    options = {"dtype": "float32", "precision": "bf16"}
    assert_same_weights(*(trained(encoder, (5, 8), recompute=x, **options) for x in (True, False)))


def planned_and_measured(card, name, recompute):
    make, shape = {"mlp": (lambda: mlp(24, 32), (32,)), "encoder": (lambda: encoder(8), (16, 8))}[
        name
    ]
    net, data = regressor([shape, make()], device="card"), data_for(shape, 300)[0]
    planned = net.plan(batch_size=300, recompute=recompute).peak_bytes
    net.finetune((data, data), batch_size=300, epochs=1, recompute=recompute)
    return planned, card.max_memory_allocated()


@pytest.mark.parametrize("name", ["mlp", "encoder"])
def test_recomputing_saves_memory_inside_one_module(on_card, name):
    (planned, measured), (_, plain) = (
        on_card(planned_and_measured, name, x) for x in (True, False)
    )
    assert measured <= planned < 0.6 * plain


def test_a_block_that_overwrites_what_its_gradient_needs_is_refused_as_by_autograd():
    block = nn.Sequential(nn.Linear(6, 6), nn.Sigmoid(), nn.Hardtanh(0, 0.5, inplace=True))
    with pytest.raises(RuntimeError, match="inplace operation"):
        trained(lambda: listed(*(copy.deepcopy(block) for _ in "abc")), (6,), recompute=True)


def test_a_block_that_cannot_be_repeated_is_named():
    calls = []

    def fickle(self, x):
        calls.append((len(x), torch.is_grad_enabled()))
        return x.tanh().tanh() if calls.count((16, True)) > 1 else x.tanh()

    module = nn.Sequential(nn.Linear(6, 6), Function(fickle), nn.Linear(6, 6))
    with pytest.raises(layerwise.ConfigurationError, match="recompute=False"):
        trained(lambda: module, (6,), recompute=True)
