import math
import weakref

import pytest
import torch

from layerwise.backend import devices, matmul
from layerwise.storage.gradient import DenseGradient, FactoredGradient
from layerwise.storage.product import Matrix, product
from layerwise.storage.store import Store
from layerwise.storage.tiles import tiles

SHAPE = 37, 11


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def new_gradient(form, tile_elements):
    if form == "factored":
        return FactoredGradient(SHAPE, torch.float64, devices.HOST)
    return DenseGradient(Store(randn(*SHAPE)), devices.HOST, tile_elements)


@pytest.mark.parametrize("form", ["factored", "dense"])
@pytest.mark.parametrize("tile_elements", [1, 60, 200, 10**6])
def test_a_matrix_used_both_ways_gets_autograds_gradient(form, tile_elements):
    w, x = randn(*SHAPE).requires_grad_(), randn(5, SHAPE[1])
    ((x @ w.T).tanh() @ w).square().sum().backward()
    gradient = new_gradient(form, tile_elements)
    matrix = Matrix(Store(w.detach()), tile_elements, gradient)
    for part in x.split(2):
        product(product(part, matrix).tanh(), matrix, transposed=True).square().sum().backward()
    found = torch.cat([gradient.tile(rows) for rows in tiles(SHAPE, tile_elements)])
    torch.testing.assert_close(found, w.grad, rtol=0, atol=1e-10)
    bound = math.prod(tensor.norm() for tensor in gradient.bounds())
    assert bound >= found.abs().max() == gradient.largest(SHAPE, tile_elements)


def test_a_loss_on_the_nets_own_derivative_gets_autograds_gradient():
    def penalize(apply):
        x = randn(5, SHAPE[1]).requires_grad_()
        (slope,) = torch.autograd.grad(apply(x).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()

    w, gradient = (
        randn(*SHAPE).requires_grad_(),
        FactoredGradient(SHAPE, torch.float64, devices.HOST),
    )
    penalize(lambda x: x @ w.T)
    penalize(lambda x: product(x, Matrix(Store(w.detach()), 200, gradient)))
    torch.testing.assert_close(gradient.tile(slice(None)), w.grad, rtol=0, atol=1e-10)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512", "DEFAULT"])
@pytest.mark.parametrize("rows", [1, 32, 80])
def test_every_route_of_a_large_product_agrees_with_float64(monkeypatch, capability, rows):
    monkeypatch.setattr(matmul, "_CPU_CAPABILITY", capability)
    monkeypatch.setattr(matmul, "_ONEDNN_FROM_MULTIPLICATIONS", 1)
    w, x = randn(300, 211).requires_grad_(), randn(rows, 211).requires_grad_()
    (x @ w.T).square().sum().backward()
    gradient, ours = (
        FactoredGradient(w.shape, torch.float32, devices.HOST),
        x.detach().float().requires_grad_(),
    )
    product(ours, Matrix(Store(w.detach().float()), 2**14, gradient)).square().sum().backward()
    torch.testing.assert_close(ours.grad.double(), x.grad, rtol=1e-4, atol=1e-2)
    found = torch.cat([gradient.tile(rows) for rows in tiles(w.shape, 2**14)])
    torch.testing.assert_close(found.double(), w.grad, rtol=1e-4, atol=1e-2)


def test_a_packed_factor_is_made_once_a_pass_and_gone_after_it(monkeypatch):
    def packing(left, right):
        made.append(weakref.ref(multiplier := matmul.with_fixed_right(left, right)))
        return multiplier

    made, gradient = [], new_gradient("factored", 60)
    monkeypatch.setattr("layerwise.storage.gradient.with_fixed_right", packing)
    gradient.add(randn(5, SHAPE[0]), randn(5, SHAPE[1]))
    for rows in tiles(SHAPE, 60):
        gradient.tile(rows)
    assert [multiplier() for multiplier in made] == [None]
