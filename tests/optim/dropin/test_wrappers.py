"""``Optimizer`` under torch's wrappers: checkpoints, the compiler, and several devices."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import offload_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

import layerwise

from ...worker_pool import WorkerPool
from .own_loop import assert_as_torchs, is_factored, loop, loss_of, twins


def selective(*operators):
    saving = functools.partial(checkpoint.create_selective_checkpoint_contexts, list(operators))
    return functools.partial(checkpoint.checkpoint, use_reentrant=False, context_fn=saving)


def saved_on_cpu(block, x):
    with torch.autograd.graph.save_on_cpu():
        return block(x)


def nested(block, x):
    inner = functools.partial(checkpoint.checkpoint, block, use_reentrant=False)
    return checkpoint.checkpoint(inner, x, use_reentrant=True)


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=True),
    "not reentrant": functools.partial(checkpoint.checkpoint, use_reentrant=False),
    "selective": selective(torch.ops.aten.mm.default, torch.ops.aten.addmm.default),
    "nested": nested,
    "sequential": lambda block, x: checkpoint.checkpoint_sequential(block, 2, x, False),
    "saved on the CPU": saved_on_cpu,
    "offload wrapper": lambda block, x: offload_wrapper(block)(x),
}


def sandwich():
    """Its second matrix takes several tiles under offload, and its ends are tied."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(40, 600), nn.Tanh(), nn.Linear(600, 40, False), nn.Tanh())
    model = nn.Sequential(nn.Embedding(300, 40), block, nn.Linear(40, 300)).double()
    model[2].weight = model[0].weight
    return model, copy.deepcopy(model)


def train(model, optimizer, forward=None, step=None, ids=(1, 5, 5, 7)):
    ids, norms = torch.tensor(ids), []
    for _ in range(3):
        optimizer.zero_grad()
        for part in ids, ids + 1:
            nn.functional.cross_entropy((forward or model)(part), part + 2).backward()
        if forward and isinstance(optimizer, layerwise.Optimizer):
            assert all(is_factored(param) for param in model.parameters() if param.ndim == 2)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        (step or optimizer.step)()
    return norms


@pytest.mark.parametrize("offload", [False, "disk"])
@pytest.mark.parametrize("run", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_every_kind_of_checkpoint_keeps_the_factors_and_the_result(run, offload):
    def use(model, optimizer):
        return train(model, optimizer, lambda x: model[2](run(model[1], model[0](x))), ids=[1, 5])

    assert_as_torchs(use, sandwich(), offload=offload)


@pytest.fixture
def compiled():
    yield functools.partial(torch.compile, backend="aot_eager")
    torch.compiler.reset()


# The compiler itself reads the .grad of each tensor that crosses a break in its graph.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize("what", ["module", "step", "clipping and step"])
def test_compiling_changes_nothing(compiled, what):
    def use(model, optimizer):
        def both():
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()

        ways = {"module": (model, None), "step": (None, optimizer.step)}
        is_ours = isinstance(optimizer, layerwise.Optimizer)
        parts = (compiled(x) if x and is_ours else x for x in ways.get(what, (None, both)))
        return train(model, optimizer, *parts)

    assert_as_torchs(use, sandwich())
    assert torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_a_compiled_function_may_call_backward(compiled):
    def use(model, optimizer):
        def whole(ids):
            model(ids).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = compiled(whole) if isinstance(optimizer, layerwise.Optimizer) else whole
        for rows in 2, 3, 4:
            step(torch.arange(rows))

    assert_as_torchs(use, sandwich())


def test_a_full_graph_is_refused_by_name(compiled):
    model, _ = sandwich()
    with layerwise.Optimizer(model), pytest.raises(Exception, match=r"layerwise\.Optimizer runs"):
        compiled(model, fullgraph=True)(torch.tensor([1]))


def test_data_parallels_replicas_use_their_own_weights():
    layer = nn.Linear(2, 2, bias=False)
    with layerwise.Optimizer(layer.parameters()):
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.eye(2), None
        assert replica(torch.ones(2)).tolist() == [1, 1]


@pytest.fixture(scope="module")
def two(processes):
    with WorkerPool(processes, 2, functools.partial(dist.init_process_group, "gloo")) as pool:
        yield pool


def under_ddp(rank, options, offload):
    def use(model, optimizer):
        shared = DistributedDataParallel(model, **options)
        shared.gain = model.gain
        for step in range(3):
            optimizer.zero_grad()
            if "static_graph" not in options:
                with shared.no_sync():
                    loss_of(shared, step + 5 * rank, 3).backward()
            loss_of(
                shared, step + 10 * rank, 2 if "find_unused_parameters" in options else 3
            ).backward()
            nn.utils.clip_grad_norm_(shared.parameters(), 0.1)
            optimizer.step()

    pair = twins()
    assert_as_torchs(
        use, [x.to(memory_format=torch.contiguous_format) for x in pair], offload=offload
    )
    return nn.utils.parameters_to_vector(pair[0].parameters()).tolist()


@pytest.mark.parametrize("offload", [False, "disk"])
@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_distributed_data_parallel_gives_torchs_result(two, option, offload):
    first, second = two.results(under_ddp, {option: True} if option else {}, offload)
    assert first == second


def reduced_by_hand(rank):
    def use(model, optimizer):
        def share():
            for param in (param for param in model.parameters() if param.grad is not None):
                dist.all_reduce(param.grad.mul_(1 + rank))

        loop(model, optimizer, clip=share)

    assert_as_torchs(use, [x.to(memory_format=torch.contiguous_format) for x in twins()])


def test_all_reduce_by_hand_gives_torchs_result(two):
    assert two.errors(reduced_by_hand) == [None, None]


def sharded(rank):
    model = fully_shard(nn.Sequential(nn.Linear(4, 4)))
    train_once(model, layerwise.Optimizer(model.parameters()))


def whitened_under_ddp(rank):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4)))
    train_once(model, layerwise.Optimizer(model, "whitened"))


def train_once(model, optimizer):
    """Each process has its own row. With one row for all, the mean would still fit the factors."""
    model(torch.ones(1, 4) + dist.get_rank()).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("job", "words"), [(sharded, "FSDP"), (whitened_under_ddp, "DataParallel")]
)
def test_what_cannot_be_shared_is_refused_by_name(two, job, words):
    for error in two.errors(job):
        assert isinstance(error, layerwise.ConfigurationError)
        assert words in str(error) and "0.weight" in str(error)
