"""These need a real card, and skip without one."""

import pytest
import torch

import layerwise

from .helpers import assert_same_weights, ignore_advice, regression, weight_bytes

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"), ignore_advice]

LAYERS = [512, 1024, 512, 16]
DATA = regression(128, 512, 16)
OPTIONS = {"epochs": 2, "momentum": 0.9, "hidden_dropout": 0.1, "micro_batch": 10}


@pytest.mark.parametrize("compile", [False, True])
def test_cuda_agrees_with_the_cpu(compile):
    on_cpu = layerwise.Regressor(LAYERS, device="cpu", dtype="float64").pretrain(DATA, **OPTIONS)
    on_gpu = layerwise.Regressor(LAYERS, device="cuda", dtype="float64")
    assert_same_weights(on_gpu.pretrain(DATA, compile=compile, **OPTIONS), on_cpu, 1e-9)


def test_only_weights_remain_on_cuda():
    layerwise.Regressor(LAYERS, device="cuda").pretrain(DATA, **OPTIONS)  # cuBLAS keeps workspaces.
    before = torch.cuda.memory_allocated()
    net = layerwise.Regressor(LAYERS, device="cuda").pretrain(DATA, **OPTIONS)
    assert torch.cuda.memory_allocated(net.device) - before <= weight_bytes(LAYERS) + 2**20
