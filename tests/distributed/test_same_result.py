"""Several processes give the weights and losses of one."""

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layerwise
from layerwise.data.loading import slabs
from layerwise.optim.updater import Updater
from layerwise.training import stage

from ..helpers import (
    Watched,
    assert_same_weights,
    ignore_advice,
    is_training,
    learned,
    regression,
    regressor,
    suited,
    weights,
)
from ..zoo import ZOO

pytestmark = ignore_advice

WIDE = [40, 70, (50, "tanh"), 4, 3]  # At batch 16, two gradients are factored and two are dense.
OPTIONS = {
    "epochs": 2,
    "batch_size": 16,
    "subalgo": "sgd",
    "learning_rate": 0.05,
    "momentum": 0.9,
    "hidden_dropout": 0.2,
    "input_noise": 0.1,
    "max_global_norm": 0.3,
    "max_gradient_elem": 0.02,
    "weight_l2": 0.1,
    "hidden_l1": 0.01,
    "monitors": {"hid1": 0.1},
    "monitor_gradients": True,
}


def weighted_data(rows=65):
    """The last batch has one row, and the second has no weight."""
    w = np.random.default_rng(3).exponential(size=rows) ** 3
    w[16:32] = 0
    return *regression(rows, 40), w


def trained(rank=0, own=({}, {}, {}), algo="layerwise", model=None, **options):
    net = regressor(WIDE, weighted=True, **model or {})
    net.pretrain(weighted_data(), weighted_data(37), algo, **suited(OPTIONS | options | own[rank]))
    return weights(net), learned(net)


def assert_as_one_process(results, alone, tolerance=1e-9):
    for found, history in results:
        assert_same_weights(found, results[0][0])
        assert_same_weights(found, alone[0], tolerance)
        assert history == results[0][1]
    for row, expected in zip(results[0][1], alone[1], strict=True):
        assert row == expected | {
            side: pytest.approx(expected[side], rel=1e3 * tolerance, abs=tolerance)
            for side in ("train", "valid", "before")
            if expected[side]
        }


@pytest.mark.parametrize("ratios", [[3, 1], [1, 3], [4, 3, 1], [0, 1, 2], None, "auto"], ids=str)
def test_unequal_shares_give_one_processs_weights(worker_pools, ratios):
    results = worker_pools[len(ratios) if isinstance(ratios, list) else 3].results(
        trained, ratios=ratios
    )
    assert_as_one_process(results, trained())


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": False},
        {"freeze": True},
        {"batch_size": 4, "accum_steps": 4},
        {"batch_size": 0},
        {"subalgo": "rmsprop", "learning_rate": 1e-3, "adaptive_clipping": 0.1},
        {"algo": "pretrain", "contractive": 0.1},
        {"algo": "sample"},
        {"subalgo": "whitened", "momentum": 0},
        {"subalgo": "whitened", "momentum": 0, "algo": "pretrain", "batch_size": 0},
        {"train_batches": 3, "valid_batches": 1},
        {"model": {"standardize": True}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.* has no effect with algo=.sample.")
def test_options_keep_their_meaning(worker_pools, options):
    assert_as_one_process(
        worker_pools[2].results(trained, ratios=[2, 5], **options), trained(**options)
    )


def test_each_process_has_its_own_memory_options(worker_pools):
    own = {"micro_batch": 2, "recompute": True}, {"offload": "disk", "offload_weights": "disk"}, {}
    assert_as_one_process(worker_pools[3].results(trained, own, ratios=[3, 2, 1]), trained())


def test_half_precision_agrees_to_its_rounding(worker_pools):
    options = {"precision": "fp16", "model": {"dtype": "float32"}, "monitors": None}
    results = worker_pools[2].results(trained, ratios=[3, 1], **options)
    assert_as_one_process(results, trained(**options), 1e-3)


def overflowing(rank=0, **options):
    x, y = regression(64, 40)
    x[29] = 1e6  # A row of the last process.
    net = regressor(WIDE, dtype="float32")
    net.finetune((x, y), regression(8, 40), precision="fp16", epochs=1, batch_size=16, **options)
    return weights(net), learned(net)


def test_an_overflow_in_one_process_skips_the_update_in_all(worker_pools):
    results = worker_pools[2].results(overflowing, shuffle=False)
    assert results[0][1][0]["updates"] == 3
    assert_as_one_process(results, overflowing(shuffle=False), 1e-3)


def specimen_trained(rank, name, **options):
    net = ZOO[name].new()
    net.finetune(
        ZOO[name].data(), algo="sgd", epochs=1, batch_size=11, learning_rate=0.05, **options
    )
    return weights(net), learned(net)


@pytest.mark.parametrize("name", ZOO)
def test_every_form_of_layer(worker_pools, name):
    results = worker_pools[2].results(specimen_trained, name, ratios=[3, 1])
    assert_as_one_process(results, specimen_trained(0, name))


def with_modules(rank, batch_norm=False):
    torch.manual_seed(rank)  # Process 0's starting weights count.
    block = nn.Sequential(
        nn.Linear(40, 70), *([nn.BatchNorm1d(70)] if batch_norm else []), nn.Tanh()
    )
    net = regressor([40, block, 50, 3], weighted=True)
    net.pretrain(
        weighted_data(), None, "local", head=lambda shape, size: nn.Linear(*shape, size), **OPTIONS
    )
    return weights(net) | {name: x.numpy() for name, x in block.named_buffers()}, learned(net)


def test_modules_and_local_training(worker_pools):
    assert_as_one_process(worker_pools[2].results(with_modules), with_modules(0))
    (first, _), (second, _) = worker_pools[2].results(with_modules, batch_norm=True)
    assert_same_weights(first, second)


def rows_handled(rank, ratios):
    read, computed, validated = [], [], []

    def loss(output, targets):
        (computed if is_training(output) else validated).append(len(output))
        return (output - targets) ** 2

    x, y = regression(65)
    net = regressor(loss=loss)
    data = Watched(x, read.append), y
    for_run = net.itertrain(data, regression(40), batch_size=16, epochs=1, ratios=ratios)
    read.clear()
    list(for_run)
    return np.concatenate(read[-len(computed) :]), computed, validated


def test_each_reads_computes_and_validates_only_its_share(worker_pools):
    (read, computed, validated), other = worker_pools[2].results(rows_handled, [3, 1])
    assert (computed, other[1]) == ([12, 12, 12, 12, 1], [4, 4, 4, 4])
    assert sorted([*read, *other[0]]) == list(range(65))
    # In the end, each calibrates its intervals on all 40 rows.
    assert validated[-7:] == [12, 12, 6, 12, 12, 12, 4]
    assert other[2][-13:] == [4, 4, 2] + [4] * 10


def from_source(rank, kind, path, **options):
    x, y = regression(65, 40)
    tensors = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    order = torch.Generator().manual_seed(0)
    with h5py.File(path) as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabs, "WINDOW_BYTES", 2**12)
        patch.setattr(slabs, "slab_rows", lambda *sizes: 1)
        patch.setattr(slabs, "MIN_SLABS", 2)
        data = {
            "loader": DataLoader(tensors, 9, shuffle=True, generator=order),
            "single rows": DataLoader(tensors, 1),
            "file": (x if rank else file["x"], y),
        }[kind]
        net = regressor(WIDE, standardize=True).finetune(
            data, (x, y), "sgd", epochs=2, accum_steps=3, **options
        )
    return weights(net), learned(net)


@pytest.mark.parametrize("kind", ["loader", "single rows", "file"])
def test_loaders_and_files_are_shared_out_too(worker_pools, kind, tmp_path):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file["x"] = regression(65, 40)[0]
    results = worker_pools[2].results(from_source, kind, path, ratios=[1, 2], prefetch=True)
    assert_as_one_process(results, from_source(0, kind, path, prefetch=True))


def from_unlike_loaders(rank):
    tensors = TensorDataset(*map(torch.from_numpy, regression(65)))
    loader = DataLoader(tensors, 9, shuffle=True, generator=torch.Generator().manual_seed(rank))
    with pytest.warns(layerwise.TrainingWarning, match="gives each process other batches"):
        return weights(regressor().finetune(loader, epochs=2, learning_rate=1e-2))


def test_loaders_that_shuffle_differently_warn_and_keep_one_set_of_weights(worker_pools):
    assert_same_weights(*worker_pools[2].results(from_unlike_loaders))


def rounding_differently(rank):
    """As on another kind of card. It notes the weights in the middle of a long epoch too."""
    net, apply, seen = regressor(WIDE), Updater._update_all, []

    def nudged(self, *update):
        apply(self, *update)
        for param in net.params:
            param.set_value(param.get_value() * (1 + rank * 2**-52))

    def schedule(updates):
        seen.append(net.find("hid1", "w").get_value().tobytes())
        return 1.0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "_update_all", nudged)
        patch.setattr(stage, "_BROADCAST_EVERY_BATCHES", 3)
        net.finetune(regression(80, 40), epochs=1, batch_size=16, schedule=schedule)
    return weights(net), seen


def test_weights_cannot_drift_apart(worker_pools):
    (first, seen), (second, seen_there) = worker_pools[2].results(rounding_differently)
    assert_same_weights(first, second)
    assert [a == b for a, b in zip(seen, seen_there, strict=True)] == [1, 0, 0, 1, 0]


def started_differently(rank, rng):
    net = regressor(rng=rng)
    net.find("hid2", "b").set_value(np.full(8, 0.1 + rank))
    return weights(net.finetune(regression(), 0.2, epochs=1, learning_rate=1e-2))


def test_all_start_from_the_weights_and_the_drawn_seed_of_process_0(worker_pools):
    assert_same_weights(
        worker_pools[2].results(started_differently, 13)[1], started_differently(0, 13), 1e-9
    )
    assert_same_weights(*worker_pools[2].results(started_differently, None))


def on_its_own(rank):
    net = regressor().pretrain(epochs=1)
    return weights(net.finetune(regression(seed=rank), epochs=1 + rank, distributed=False))


def test_a_process_can_train_a_model_of_its_own(worker_pools):
    for rank, found in enumerate(worker_pools[2].results(on_its_own)):
        assert_same_weights(found, on_its_own(rank))
