"""These need a real card, and skip without one."""

import copy
import os

import pytest
import torch

import layerwise
from layerwise.backend import device_memory, devices
from layerwise.distributed.rendezvous import groups
from layerwise.optim.rules import RULES

from ..helpers import (
    assert_same_weights,
    ignore_advice,
    regression,
    same_options_for_all_rules,
    suited,
    weight_bytes,
    weights,
)
from ..network import test_modules
from ..optim.dropin import test_optimizer
from ..worker_pool import WorkerPool
from ..zoo import ZOO

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"), ignore_advice]

LAYERS = [512, 1024, 512, 16]
DATA = regression(128, 512, 16)
OPTIONS = {"epochs": 2, "momentum": 0.9, "hidden_dropout": 0.1, "micro_batch": 10}


@pytest.mark.parametrize("compile", [False, True])
def test_cuda_agrees_with_the_cpu(compile):
    on_cpu = layerwise.Regressor(LAYERS, device="cpu", dtype="float64").pretrain(DATA, **OPTIONS)
    on_gpu = layerwise.Regressor(LAYERS, device="cuda", dtype="float64")
    assert_same_weights(on_gpu.pretrain(DATA, compile=compile, **OPTIONS), on_cpu, 1e-9)


@pytest.mark.parametrize("name", ZOO)
def test_every_form_agrees_with_the_cpu_and_repeats_exactly(name):
    on_cpu, first, second = (
        ZOO[name].new(device=device).pretrain(ZOO[name].data(), **OPTIONS)
        for device in ("cpu", "cuda", "cuda")
    )
    assert_same_weights(first, on_cpu, 1e-9)
    assert_same_weights(first, second)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", RULES)
@same_options_for_all_rules
def test_every_rule_has_a_native_kernel_that_agrees_with_the_eager_one(rule, dtype):
    options = suited(OPTIONS | {"algo": rule, "weight_l2": 0.1, "max_global_norm": 0.1})
    nets = [layerwise.Regressor(LAYERS, device="cuda", dtype=dtype) for _ in range(2)]
    assert repr(nets[0].plan(**options)).endswith("native")
    for net, compile in zip(nets, (True, False), strict=True):
        net.finetune(DATA, compile=compile, rms_regularizer=1e-4, **options)
    assert_same_weights(*nets, 1e-3 if dtype == "float32" else 1e-9)


def test_data_on_the_card_gives_the_same_bits():
    on_card = [torch.from_numpy(part).cuda() for part in DATA]
    nets = (
        layerwise.Regressor(LAYERS, device="cuda").finetune(x, **OPTIONS) for x in (DATA, on_card)
    )
    assert_same_weights(*nets)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("home", ["cpu", "disk"])
def test_overlapped_copies_change_no_bit(home, compile):
    layers, data = [4096, 4096, 2048, 16], regression(128, 4096, 16)
    resident, offloaded = (
        layerwise.Regressor(layers, device="cuda").finetune(
            data, compile=compile, **OPTIONS | where
        )
        for where in [{}, {"offload": home, "offload_weights": home}]
    )
    assert_same_weights(offloaded, resident)


def test_a_budget_covers_the_context_and_the_allocators_reserve():
    net = layerwise.Regressor([4096, 8192, 4096, 16], device="cuda")
    data = regression(128, 4096, 16)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    context = device_memory.context_bytes(net.device)
    net.finetune(data, memory_budget=context + 400 * 2**20, **OPTIONS)
    assert context > 0
    assert torch.cuda.max_memory_reserved() <= 400 * 2**20


def test_only_weights_remain_on_cuda():
    layerwise.Regressor(LAYERS, device="cuda").pretrain(DATA, **OPTIONS)  # cuBLAS keeps workspaces.
    before = torch.cuda.memory_allocated()
    net = layerwise.Regressor(LAYERS, device="cuda").pretrain(DATA, **OPTIONS)
    assert torch.cuda.memory_allocated(net.device) - before <= weight_bytes(LAYERS) + 2**20


def shared(rank, kinds, as_other_machines):
    if as_other_machines:  # NCCL refuses two processes on one card, unless they seem far apart.
        os.environ.update(NCCL_HOSTID=f"machine {rank}", NCCL_SOCKET_IFNAME="lo")
        devices.identity = lambda device: f"card {rank}"
    net = layerwise.Regressor(LAYERS, device=kinds[rank], dtype="float64")
    own = {"offload": "cpu", "offload_weights": "cpu"} if rank else {}
    net.pretrain(DATA, ratios=[3, 1], **OPTIONS | own)
    return weights(net), sorted(groups._made)


@pytest.mark.parametrize(
    ("kinds", "apart", "backends"),
    [
        (["auto", "auto"], True, ["gloo", "nccl"]),
        (["cuda", "cpu"], False, ["gloo"]),
    ],
)
def test_two_processes_agree_with_one(processes, kinds, apart, backends):
    alone = layerwise.Regressor(LAYERS, device="cpu", dtype="float64").pretrain(DATA, **OPTIONS)
    with WorkerPool(processes, 2) as pool:
        (first, used), (second, _) = pool.results(shared, kinds, apart)
    assert_same_weights(first, second)
    assert_same_weights(first, alone, 1e-9)
    assert used == backends


@pytest.mark.parametrize("options", [{}, {"offload": "cpu", "offload_weights": "cpu"}], ids=str)
@pytest.mark.parametrize("name", test_modules.MODULES)
def test_a_module_is_trained_as_on_the_cpu(name, options):
    assert_same_weights(*test_modules.trained_both_ways(name, "cuda", **options), 1e-9)


@pytest.mark.parametrize("precision", ["full", "bf16", "fp16"])
@pytest.mark.parametrize("name", test_modules.STACKS)
def test_a_modules_dropout_repeats_and_leaves_the_cards_generator_alone(name, precision):
    shape, make = test_modules.STACKS[name]
    blocks, data, nets = make(), test_modules.data_for(shape), []
    for seed in 1, 2:
        torch.cuda.manual_seed(seed)
        before = torch.cuda.get_rng_state()
        net = layerwise.Regressor([shape, *copy.deepcopy(blocks), 3], device="cuda")
        nets.append(
            net.pretrain(data, algo="local", epochs=3, keep_best=False, precision=precision)
        )
        assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_same_weights(*nets)


@pytest.mark.parametrize("options", [{"compile": True}, {"offload": "cpu"}], ids=str)
def test_the_optimizer_matches_torchs(options):
    torch.manual_seed(0)
    ours = test_optimizer.Model().double().cuda()
    theirs = copy.deepcopy(ours)
    test_optimizer.loop(ours, layerwise.Optimizer(ours, "adamw", lr=0.01, **options))
    test_optimizer.loop(theirs, torch.optim.AdamW(theirs.parameters(), 0.01))
    test_optimizer.assert_same(ours, theirs, 1e-8)
